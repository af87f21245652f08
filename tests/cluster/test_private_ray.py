"""A run on its own Ray stays on loopback, and takes all its processes with it."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from cluster.connection import private_ray
from tests.cluster.nodes import addresses_off_loopback

pytestmark = pytest.mark.slow


def until(condition, process):
    for _ in range(3000):
        if condition():
            return
        assert process.poll() is None, "the run ended by itself"
        time.sleep(0.1)
    pytest.fail("the run made no progress")


def named(name, processes):
    """Any of them may end while it is looked at."""
    found = []
    for each in processes:
        with suppress(psutil.NoSuchProcess):
            found += [each] * (each.name() == name)
    return found


def survivors(family):
    psutil.wait_procs(family, timeout=1)
    return [each for each in family if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture
def driver(project):
    project.write_tasks([{"id": "a", "turns": 2}, {"id": "b", "turns": 50, "wait_s": 0.1}])
    command = project.run_command("updates=10000", "train.keep_checkpoints=1")
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, a run would ignore it
    process = psutil.Popen(command, start_new_session=True)
    signal.signal(signal.SIGHUP, inherited)
    yield process
    if process.poll() is None:
        process.terminate()
        process.wait(60)


@pytest.mark.parametrize(
    "stop",
    [
        signal.SIGINT,
        *(pytest.param(e, marks=pytest.mark.exhaustive) for e in (signal.SIGTERM, signal.SIGHUP)),
    ],
)
def test_a_run_that_is_cut_short_keeps_its_work_and_leaves_no_process(project, driver, stop):
    until(lambda: (project.status() or {}).get("version"), driver)
    assert project.status()["state"] == "running"
    family = [driver, *driver.children(recursive=True)]
    assert not addresses_off_loopback(family)

    os.killpg(driver.pid, stop)  # as a terminal does, to Ray's processes too

    assert driver.wait(60) == 1
    assert not survivors(family)
    assert project.status()["state"] == "stopped"
    assert any(row["outcome"] == "pending" and row["turns"] for row in project.rows())
    assert (project.run_dir / f"checkpoints/v{project.status()['version']}").is_dir()


@pytest.mark.exhaustive
def test_a_run_whose_own_node_dies_stops_and_says_so(project, driver):
    until(lambda: (project.status() or {}).get("version"), driver)
    family = driver.children(recursive=True)
    named("raylet", family)[0].kill()
    assert driver.wait(120) == 1
    assert not survivors(family)
    assert "Ray has died on this node" in project.status()["reason"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_while_ray_starts_leaves_nothing(project, driver, number):
    until(lambda: named("gcs_server", driver.children()), driver)
    family = driver.children(recursive=True)
    driver.send_signal(number)
    assert driver.wait(60) == 1
    assert not survivors(family)
    assert not project.run_dir.exists()


def test_its_end_spares_a_process_that_ray_did_not_start(background):
    with private_ray():
        bystander = background(["sleep", "60"])
        [raylet] = named("raylet", psutil.Process().children())
    assert survivors([raylet, bystander]) == [bystander]


def test_a_private_ray_is_on_loopback_even_if_ray_was_imported_first():
    """It stops short of starting Ray, which would listen elsewhere if this failed."""
    program = """
import ray
from unittest.mock import patch
from cluster.connection import private_ray

with patch("ray.init", lambda **_: exit(print(ray.util.get_node_ip_address()))), private_ray():
    pass
"""
    variables = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
    done = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True)
    assert done.stdout.split() == [b"127.0.0.1"]
