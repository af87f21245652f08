"""Runs on several real Ray nodes, none of which can see the driver's files."""

import os
import socket
import subprocess
from contextlib import ExitStack
from functools import partial

import psutil
import pytest
from msgspec.msgpack import decode
from ray._private import parameter, utils, worker
from ray.util import placement_group_table
from safetensors.numpy import load_file

from cluster.connection import private_ray
from rollouts.scheduler.commands import Command, LoadWeights, StartTrajectory, StartUpdate
from rollouts.store.reader import read_run
from rollouts.store.run_dir import RunDir
from tests import tiny
from tests.cluster.nodes import RAY, actor_process, addresses_off_loopback, extra_node

pytestmark = pytest.mark.slow

NEIGHBOURLY = """
from pathlib import Path

import chain_env

assert (Path(__file__).parent / "data/words.txt").read_text() == "beside the code"


class Neighbourly(chain_env.SavedChain):
    pass
"""


@pytest.fixture
def project(project):
    """Its environment needs a module and a data file that lie beside it."""
    project.use_chains()
    (project.folder / "data").mkdir()
    (project.folder / "data/words.txt").write_text("beside the code")
    (project.folder / "mine.py").write_text(NEIGHBOURLY)
    text = project.config.read_text()
    project.config.write_text(text.replace("chain_env.py:Chain", "mine.py:Neighbourly"))
    return project


def sampling_on(status):
    return {each["node"] for each in status["engines"] if each["sampled_tokens"]}


def samples_during_an_update(project):
    """Whether new work has started between an update's start and its end."""
    is_training = False
    with read_run(RunDir(project.run_dir)) as view:
        for _, entry in view.journal():
            for each in decode(entry.commands, type=list[Command]):
                if is_training and isinstance(each, StartTrajectory):
                    return True
                if isinstance(each, StartUpdate | LoadWeights):
                    is_training = isinstance(each, StartUpdate)
    return False


def reserved():
    groups = [each for each in placement_group_table().values() if each["state"] == "CREATED"]
    return {each["bundles_to_node_id"][0]: each["bundles"][0] for each in groups}


def test_a_node_that_joins_gets_work_and_one_that_dies_loses_none(
    project, background, tmp_path_factory
):
    hidden = tmp_path_factory.getbasetemp()
    with private_ray(num_cpus=0) as address, ExitStack() as doomed:
        first = doomed.enter_context(extra_node(address, hidden, cpus=256, gpus=1))
        settings = ["updates=100000", "engine.threads=1", "train.threads=1"]
        driver = background(project.run_command(*settings, address=address))
        project.until(driver, lambda status: status["version"])
        assert actor_process("EngineActor").num_threads() < 100, "threads follow the host"
        assert actor_process("TrainerActor").environ()["CUDA_VISIBLE_DEVICES"] == "0"
        with extra_node(address, hidden, cpus=2, gpus=1) as second:
            project.until(driver, lambda status: sampling_on(status) == {first, second})
            assert reserved() == {node: {"CPU": 1, "GPU": 1} for node in (first, second)}
            project.until(driver, lambda _: samples_during_an_update(project))
            assert not addresses_off_loopback(psutil.Process().children(recursive=True))
            doomed.close()  # it has the trainer, an engine and most episodes
            status = project.until(driver, lambda status: sampling_on(status) == {second})
            project.until(driver, lambda now: now["version"] > status["version"] + 3)
            driver.terminate()
            assert driver.wait(60) == 1
            assert not reserved()
    project.check_whole()


def test_a_node_gets_each_version_once_and_has_its_own_pool_and_its_frozen_actors_are_replaced(
    project, background, tmp_path_factory
):
    settings = [
        "updates=100000",
        "engine={count=2, threads=1, dtype='bfloat16'}",
        "train.threads=1",
    ]
    settings += ["cluster.silence_s=5", "train.keep_checkpoints=2", "train.checkpoint_every=7"]
    hidden = tmp_path_factory.getbasetemp()
    with private_ray(num_cpus=0) as address, extra_node(address, hidden, cpus=2):
        driver = background(project.run_command(*settings, address=address))
        first = project.until(driver, lambda status: status["version"] >= 2)
        last = project.until(driver, lambda status: status["version"] >= first["version"] + 8)
        weights = load_file(project.run_dir / "checkpoints/v0/model.safetensors").values()
        version_bytes = sum(each.size * (2 if each.ndim > 1 else 4) for each in weights)
        copies = (last["staged_bytes"] - first["staged_bytes"]) / version_bytes
        assert copies == pytest.approx(last["version"] - first["version"], abs=1, rel=0.25)
        pool = actor_process("PoolActor")
        assert pool.environ()["TMPDIR"] == actor_process("EngineActor").environ()["TMPDIR"]
        for title in ("PoolActor", "WeightsActor", "EpisodeActor", "EngineActor"):
            actor_process(title).suspend()
        kinds = {"KV pool", "weights holder", "episode worker", "engine"}
        status = project.until(driver, lambda status: status["replaced"].keys() >= kinds)
        project.until(driver, lambda now: now["version"] > status["version"] + 2)
        driver.terminate()
        assert driver.wait(60) == 1
    project.check_whole(on_one_cpu=False)


@pytest.mark.parametrize("others", [0, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_nodes_with_ranks_get_each_version_from_them_and_the_others_along_a_chain(
    project, tmp_path_factory, others
):
    with private_ray(num_cpus=0) as address, ExitStack() as stack:
        for _ in range(2 + others):
            stack.enter_context(extra_node(address, tmp_path_factory.getbasetemp()))
        project.run("train.ranks=2", "kv.across_updates=recompute", "updates=6", address=address)
    status = project.status()
    assert len(sampling_on(status)) == 2 + others
    assert max(tiny.logprob_gaps(project.run_dir, project.rows(), 1.0)) < 1e-3
    files = [*(project.run_dir / "checkpoints/v0").glob("*")]
    first, weights = (
        sum(e.stat().st_size for e in files if kind in e.name) for kind in ("", ".safe")
    )
    # Version 0 goes to every node. Then a copy goes to the driver's, and to each with no rank.
    copies = (status["staged_bytes"] - (2 + others) * first) / weights
    assert copies == pytest.approx(6 + 5 * others, abs=0.5)


def test_a_job_runs_and_another_resumes_it_on_a_cluster_that_wants_its_token(
    project, tmp_path_factory, monkeypatch
):
    # Ray's job agent has a fixed port, which the Ray of another test may hold.
    any_port = partial(parameter.RayParams, dashboard_agent_listen_port=0)
    monkeypatch.setattr(parameter, "RayParams", any_port)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    project.run_dir = tmp_path_factory.mktemp("kept") / "run"

    def submit(*words):
        options = ["--address", f"http://127.0.0.1:{port}", "--working-dir", project.folder]
        command = [RAY, "job", "submit", *options, "--", *project.command(*words)]
        for _ in range(6):  # Ray gives its job agent ten seconds to start, and then answers 500
            done = subprocess.run(command, capture_output=True, text=True)
            if "status code 500" not in done.stderr:
                break
        return done

    with (
        private_ray(num_cpus=0, include_dashboard=True, dashboard_port=port) as address,
        extra_node(address, tmp_path_factory.getbasetemp()),
    ):
        # As `ray start` does. Or a job is given the address of any Ray on this machine.
        utils.write_ray_address(address, worker._global_node.get_temp_dir_path())
        assert (
            "deletes a job's working directory" in submit("run", "run.toml", "--run-dir=r").stdout
        )
        done = submit("run", "run.toml", "--run-dir", project.run_dir)
        assert done.returncode == 0, done.stdout + done.stderr
        (project.folder / "mine.py").write_text(NEIGHBOURLY + "print('the edited class')")
        done = submit("resume", project.run_dir, "--set", "updates=8")
        assert "the edited class" in done.stdout, done.stdout + done.stderr
        assert not addresses_off_loopback(psutil.Process().children(recursive=True))

        command = project.resume_command("updates=9", address=address)
        variables = os.environ | {"RAY_AUTH_TOKEN": "0" * 64}
        refused = subprocess.run(
            command, env=variables, cwd=project.folder, capture_output=True, text=True
        )
        assert (refused.returncode, "RAY_AUTH_TOKEN" in refused.stderr) == (2, True)
    assert project.status()["version"] == 8
    project.check_whole()


def test_a_run_says_that_it_has_no_node_or_that_a_node_cannot_load_its_environment(project):
    (project.folder / "mine.py").write_text(f"open({str(project.config)!r})\n{NEIGHBOURLY}")
    with private_ray(num_cpus=0) as address:
        assert "no node" in project.run("cluster.wait_s=1", address=address, code=1).stderr
        with extra_node(address, project.folder) as node:
            assert f"on node {node[:8]}: importing" in project.run(address=address, code=2).stderr
