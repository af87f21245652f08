"""Whole runs on real vLLM servers, and on the stand-in for SGLang."""

import json
import subprocess
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from tests import tiny
from tests.project import Project
from tests.servers.launcher import OPTIONS, VARIABLES

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
EXACT = "kv.across_updates=recompute"
SHARED = Path("/dev/shm")


@pytest.fixture
def project(tmp_path, servers):
    return Project(tmp_path, servers.models[0])


def attach(kind, *servers):
    return f"engine.kind={kind}", f"engine.urls={json.dumps([each.url for each in servers])}"


def check_exact(project, temperature):
    rows = project.rows()
    assert max(tiny.logprob_gaps(project.run_dir, rows, temperature)) < 1e-3
    assert any(len(set(row["versions"]) - {None}) > 1 for row in rows if row["trained_at"])


@pytest.mark.parametrize(
    ("kind", "placement"), [("vllm", "colocated"), ("sglang", "disaggregated")]
)
def test_a_run_starts_a_server_matches_its_checkpoints_and_leaves_nothing(
    project, servers, monkeypatch, kind, placement
):
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)
    mark = ["--served-model-name", str(project.folder)]
    project.run(
        f"engine.kind={kind}",
        f"engine.python={servers.python(kind)}",
        f"engine.options={json.dumps(OPTIONS[kind].split() + mark)}",
        f"schedule.placement={placement}",
        "sampling.temperature=0.7",
        "updates=6",
        EXACT,
    )
    check_exact(project, 0.7)
    assert not [e for e in psutil.process_iter(["cmdline"]) if mark[1] in (e.info["cmdline"] or ())]


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_server_samples_with_each_version_s_adapter(project, servers, monkeypatch, kind):
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)
    project.run(
        *(f"engine.kind={kind}", f"engine.python={servers.python(kind)}"),
        f"engine.options={json.dumps(OPTIONS[kind].split())}",
        *(
            "train.lora_rank=4",
            "train.lora_alpha=8",
            "train.learning_rate=0.02",
            "updates=6",
            EXACT,
        ),
    )
    check_exact(project, 1.0)


def test_an_attached_server_gets_the_run_s_own_base_before_its_adapter(project, servers, address):
    settings = ["train.lora_rank=4", "train.learning_rate=0.02", "sampling.max_context=1000", EXACT]
    project.run(*settings, f"model.name={servers.models[1]}", "updates=2", address=address)
    with ExitStack() as stack:
        flags = ["--enable-lora", "--max-lora-rank=8", "--lora-target-modules=all"]
        server = servers.start(stack, "sglang", *flags, hidden=SHARED)
        project.resume(*attach("sglang", server), "updates=6", address=address)
    check_exact(project, 1.0)


@pytest.mark.exhaustive
def test_one_of_two_vllm_servers_dies_and_no_trajectory_is_lost(
    project, servers, address, background
):
    project.use_chains()
    with ExitStack() as stack:
        raw = servers.start(stack, "vllm", "--logprobs-mode=raw_logprobs")
        settings = [*attach("vllm", raw, servers.shared("vllm")), EXACT, "updates=12"]
        refused = project.run(*settings, "sampling.temperature=0.7", address=address, code=2)
        assert "Start it with --logprobs-mode processed_logprobs" in refused.stderr

        command = project.run_command(*settings, address=address)
        driver = background(command, stdout=subprocess.PIPE, text=True)
        project.until(
            driver,
            lambda s: s["version"] and sum(e["sampled_tokens"] > 0 for e in s["engines"]) == 2,
        )
        raw.kill()
        assert f"{raw.url} is lost" in driver.communicate()[0]
    assert (driver.returncode, project.status()["version"]) == (0, 12)
    project.check_whole()
    check_exact(project, 1.0)


@pytest.mark.parametrize("hidden", ["the run", "shared memory"])
def test_an_attached_server_needs_only_shared_memory_or_only_the_run_s_folder(
    project, servers, address, hidden
):
    (disk := project.folder / "disk").mkdir()
    project.run_dir, before = disk / "run", {*SHARED.glob("rollover-*")}
    with ExitStack() as stack:
        server = servers.start(stack, "vllm", hidden=disk if hidden == "the run" else SHARED)
        done = project.run(*attach("vllm", server), EXACT, "updates=6", address=address)
    assert ("each version is written" in done.stdout) == (hidden == "shared memory")
    assert {*SHARED.glob("rollover-*")} <= before
    check_exact(project, 1.0)


def test_a_run_waits_for_its_only_server_to_come_back(project, servers, address, background):
    project.use_chains()
    with ExitStack() as stack:
        first = servers.start(stack, "sglang")
        settings = [*attach("sglang", first), EXACT, "updates=8"]
        driver = background(project.run_command(*settings, address=address))
        project.until(driver, lambda status: status["version"])
        first.kill()
        servers.start(stack, "sglang", port=first.port)
        assert driver.wait() == 0
    project.check_whole()
    check_exact(project, 1.0)
    assert first.url in project.resume("updates=9", address=address, code=2).stderr
