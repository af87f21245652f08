"""Updates that are committed by their batches, with checkpoints written behind them."""

import re
import subprocess
import sys

import psutil
import pytest

from tests.project import ROOT

pytestmark = pytest.mark.slow


def stored_versions(project):
    return sorted(int(each.name[1:]) for each in (project.run_dir / "checkpoints").glob("v*"))


def trainers():
    children = psutil.Process().children(recursive=True)
    return [
        e for e in children if e.status() != "zombie" and "TrainerActor" in "".join(e.cmdline())
    ]


def test_updates_since_the_last_checkpoint_are_made_again_after_any_death(
    project, address, background
):
    project.use_chains()
    settings = ["updates=1000", "train.keep_checkpoints=2", "train.checkpoint_every=1000"]
    command = project.run_command(*settings, "train.micro_batch_tokens=64", address=address)
    driver = background(command, stdout=subprocess.PIPE, text=True)
    version = project.until(driver, lambda status: status["version"] >= 2)["version"]
    [trainer] = trainers()
    trainer.kill()
    project.until(driver, lambda status: status["version"] >= version + 3)
    driver.kill()
    assert "making update 2 again" in driver.communicate()[0]
    assert stored_versions(project) == [0]

    killed = project.status()["version"]
    later = ["train.checkpoint_every=3", "train.learning_rate=1e-4", "train.micro_batch_tokens=999"]
    last = killed // 3 * 3 + 7
    done = project.resume(f"updates={last}", *later, address=address)
    assert re.findall(r"making update (\d+) again", done.stdout) == [
        *map(str, range(1, killed + 1))
    ]
    assert stored_versions(project) == [0, last - 1, last]
    assert [each.name for each in (project.run_dir / "optimizer").iterdir()] == [f"v{last}"]
    project.check_whole()


@pytest.mark.exhaustive
def test_the_last_version_is_written_though_the_trainer_dies_over_it(project, address):
    command = [sys.executable, "-m", "tests.cluster.slow_disk", project.config, project.run_dir]
    subprocess.run([*command, address, "dies"], cwd=ROOT, check=True)
    assert project.status()["replaced"] == {"trainer": 1}
    assert stored_versions(project) == [0, 2]


@pytest.mark.exhaustive
def test_sampling_and_updates_go_on_while_a_checkpoint_is_written(project, address):
    command = [sys.executable, "-m", "tests.cluster.slow_disk", project.config, project.run_dir]
    done = subprocess.run([*command, address], cwd=ROOT, check=True, capture_output=True, text=True)
    assert "kv.device_bytes" in done.stdout and "train.micro_batch_tokens" in done.stdout
    first, early, last = stored_versions(project)
    again = project.output(
        "replay", project.run_dir, "--train", "--run-dir", project.folder / "new"
    )
    assert (first, last, again.count("the same weights")) == (0, 12, 2) and early < 9


def test_a_resumed_run_may_have_shorter_contexts_and_says_what_it_trains(
    project, address, background
):
    project.write_tasks([{"id": f"task-{n}", "turns": n, "wait_s": 0.05} for n in (2, 9)])
    driver = background(project.run_command("updates=1000", address=address))
    project.until(driver, lambda status: status["version"] >= 3)
    driver.kill()
    driver.wait()
    version = project.status()["version"]
    lower = ["sampling.max_context=70", "sampling.max_turn_tokens=8", "sampling.max_tokens=30"]
    done = project.resume(f"updates={version + 5}", *lower, address=address)
    assert "tokens past the first 70 of a context are not trained" in done.stdout
    rows = [row for row in project.rows() if (row["trained_at"] or 0) >= version]
    assert any(len(row["token_ids"]) > 71 for row in rows)
    assert not any(any(row["loss_mask"][70:]) for row in rows)
    history = project.status()["history"][version:]
    assert sum(e["metrics"]["loss_tokens"] for e in history) == sum(
        sum(e["loss_mask"]) for e in rows
    )
    assert not project.status()["ledger"]["failed"]
    again = project.output(
        "replay", project.run_dir, "--train", "--run-dir", project.folder / "new"
    )
    assert "the same weights" in again.splitlines()[-2]
