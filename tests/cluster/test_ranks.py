"""A trainer of two ranks, in whole runs."""

import re

import psutil
import pytest

from tests import tiny
from tests.cluster.nodes import actor_process, addresses_off_loopback

pytestmark = pytest.mark.slow


def test_two_ranks_outlive_the_death_of_one_and_a_single_rank_goes_on_from_them(
    project, address, background
):
    project.use_chains()
    settings = [
        "train.ranks=2",
        "train.free_memory=true",
        "kv.across_updates=recompute",
        "updates=1000",
    ]
    driver = background(project.run_command(*settings, address=address))
    before = project.until(driver, lambda status: status["version"] >= 2)
    assert not addresses_off_loopback(psutil.Process().children(recursive=True))
    actor_process("TrainerActor").kill()
    project.until(driver, lambda e: e["replaced"] and e["version"] >= before["version"] + 4)
    driver.terminate()
    driver.wait()
    version = project.status()["version"]
    assert len([*project.run_dir.glob(f"optimizer/v{version}/adamw-*")]) == 2

    project.resume("train.ranks=1", f"updates={version + 2}", address=address)
    assert max(tiny.logprob_gaps(project.run_dir, project.rows(), 1.0)) < 1e-3
    again = project.output("replay", project.run_dir, "--train", "--run-dir", project.folder / "x")
    losses = re.findall(r"loss (\S+) \((\S+) in the run", again)
    assert [float(now) - float(then) for now, then in losses] == pytest.approx(
        [0] * (version + 2), abs=1e-3
    )
