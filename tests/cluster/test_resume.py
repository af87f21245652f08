"""Stopping, crashing and going on, through the command line and real Ray."""

import json
import shlex
import subprocess
import sys

import pytest

from tests.project import ROOT, contents

pytestmark = pytest.mark.slow


def test_a_killed_run_goes_on_mid_episode_and_a_finished_one_can_be_extended(
    project, address, background
):
    project.use_chains()
    driver = background(project.run_command("updates=1000", address=address))
    project.until(driver, lambda status: status["version"] >= 2)
    assert "another driver" in project.resume(code=2).stderr
    assert "its driver is running" in project.run(code=2).stderr
    driver.kill()
    driver.wait()

    before, killed = project.rows(), project.status()
    assert killed["state"] == "killed"
    (project.folder / "tasks.jsonl").write_text('{"id": "new", "turns": 1}')
    last = killed["version"] + 6
    done = project.resume(f"updates={last}", "train.learning_rate=1e-4", address=address)
    assert "tasks.jsonl has changed" in done.stdout
    after = {row["trajectory_id"]: row for row in project.rows()}
    carried = [row for row in before if row["turns"] and not row["stop_reason"]]
    for row in before:
        assert after[row["trajectory_id"]]["token_ids"][: len(row["token_ids"])] == row["token_ids"]
    assert any(after[row["trajectory_id"]]["turns"] > row["turns"] for row in carried)
    assert "is resumed" in project.output(
        "replay", project.run_dir, "--show", carried[0]["trajectory_id"]
    )

    stored = contents(project.run_dir)
    assert "--set updates=N" in project.resume().stdout
    assert "seed cannot change" in project.resume("seed=1", "updates=99", code=2).stderr
    assert "updates cannot be under" in project.resume("updates=1", code=2).stderr
    del stored[project.run_dir / "journal/lock.mdb"]  # which readers write to
    assert contents(project.run_dir).items() >= stored.items()

    refused = project.resume("updates=99", "kv.device_bytes=25000", address=address, code=2)
    assert "kv.device_bytes" in refused.stderr and project.status()["state"] == "finished"
    project.resume(f"updates={last + 2}", address=address)
    assert (project.status()["state"], project.status()["version"]) == ("finished", last + 2)
    assert "new" not in {row["task_id"] for row in project.rows()}
    project.check_whole()


def test_a_run_that_an_earlier_release_stored_opens_exports_and_resumes(stored, address):
    expected = list(map(json.loads, (stored.folder / "expected.jsonl").read_bytes().splitlines()))
    for row, then in zip(stored.rows(), expected, strict=True):
        assert row.items() >= then.items()
    stored.resume(f"updates={stored.status()['version'] + 4}", address=address)
    turns = {row["trajectory_id"]: row["turns"] for row in stored.rows()}
    assert any(0 < row["turns"] < turns[row["trajectory_id"]] for row in expected)
    stored.check_whole(on_one_cpu=False)


@pytest.mark.exhaustive
def test_a_signal_stops_a_run_which_says_how_to_go_on(project, address, background):
    project.use_chains("SavedChain")
    local = project.folder / "local"
    command = project.run_command("updates=1000", f"store.journal_dir={local}", address=address)
    driver = background(command, stdout=subprocess.PIPE, text=True)
    project.until(driver, lambda status: status["version"])
    assert list(local.glob("*/data.mdb"))
    driver.terminate()
    advice = shlex.split(driver.communicate(timeout=60)[0].splitlines()[-1])
    assert not list(local.iterdir())
    project.finish([*advice, "--set", f"updates={project.status()['version'] + 5}"])
    project.check_whole()


def test_a_full_disk_stops_the_run_which_then_resumes_whole(project):
    """The disk is a small tmpfs, which only these commands can see."""
    project.use_chains()
    disk = project.run_dir
    disk.mkdir()
    run, resume = project.run_command("updates=20"), project.resume_command()
    script = f"""
        mount -t tmpfs -o size=3m none {disk}
        {shlex.join(run)} 2> errors
        {shlex.join(project.command("status", disk, "--json"))} > full.json
        mount -o remount,size=100m {disk}
        {shlex.join(resume)} && cp -r {disk} copy
    """
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script]
    subprocess.run(command, cwd=project.folder, check=True)
    errors, full = ((project.folder / name).read_text() for name in ("errors", "full.json"))
    assert "the disk is full" in errors and "Traceback" not in errors
    assert json.loads(full)["state"] == "failed" and 0 < json.loads(full)["version"] < 20
    project.run_dir = project.folder / "copy"
    assert project.status()["version"] == 20
    project.check_whole()


@pytest.mark.timeout(1200)
def test_random_kills_lose_nothing_train_nothing_twice_and_leave_no_orphan(tmp_path):
    command = [sys.executable, "-m", "tests.benchmarks.chaos", tmp_path / "chaos", "--kills=9"]
    subprocess.run([*command, "--seed=1"], cwd=ROOT, check=True)
