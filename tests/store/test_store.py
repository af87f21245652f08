"""The coordinator and the store, fed by hand."""

import json
import os
import subprocess
import sys

import msgspec
import pyarrow.parquet as pq
import pytest
from msgspec import msgpack
from msgspec.structs import replace

from rollouts.analysis.replay.decisions import replay
from rollouts.analysis.replay.story import story
from rollouts.analysis.status import status_json, status_text
from rollouts.base.errors import InputError, RunError
from rollouts.scheduler import commands
from rollouts.simulator.recorded import read_recording
from rollouts.store.batch import scores_by_trajectory
from rollouts.store.claims import claim_new, has_driver
from rollouts.store.database import open_database
from rollouts.store.export import export
from rollouts.store.records import JournalEntry, RunState, Timings
from rollouts.store.rows import stored_row
from rollouts.store.run_dir import RunDir
from rollouts.store.tables import key
from rollouts.store.writer import create_store
from rollouts.types.examples import Example
from rollouts.types.pieces import Prompted
from rollouts.types.step_times import StepTimes, StepWork
from tests.store.feeding import CONFIG, Feeder, new_store, tampering


def exported(run_dir):
    export(run_dir, run_dir.path / "out.parquet")
    rows = pq.read_table(run_dir.path / "out.parquet").to_pylist()
    assert len({row["trajectory_id"] for row in rows}) == len(rows)
    return {row["trajectory_id"]: row for row in rows}


def test_a_token_past_max_staleness_is_context_in_the_trainer_and_in_the_export(feeder, run_dir):
    expected = Example(
        token_ids=[5, 6, 10, 12],
        targets=[3],
        logprobs=[-0.5],
        advantage=-1.0,
        ages=[0],
        trajectory=0,
    )
    assert feeder.examples[0] == expected
    assert json.loads(status_json(run_dir))["masked_tokens"] == 1
    assert (
        exported(run_dir)["t0"].items()
        >= {
            "outcome": "trained",
            "trained_at": 2,
            "in_baseline": False,
            "token_ids": [5, 6, 10, 12],
            "versions": [None, None, 0, 2],
            "logprobs": [None, None, -0.5, -0.5],
            "loss_mask": [False, False, False, True],
        }.items()
    )


def test_a_row_holds_its_last_attempt_alone_and_a_failure_has_no_reward(run_dir):
    rows = exported(run_dir)
    retried, failed = rows["t6"], rows["t7"]
    assert (retried["outcome"], retried["attempts"], retried["reward"]) == ("pending", 2, None)
    assert (retried["token_ids"], retried["loss_mask"]) == ([5, 6, 13], [False] * 3)
    assert (failed["outcome"], failed["reward"], failed["token_ids"]) == ("failed", None, [])


def test_both_export_formats_hold_every_admitted_trajectory(run_dir, tmp_path):
    count = export(run_dir, tmp_path / "out.jsonl")
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert rows == list(exported(run_dir).values())
    assert count == len(rows) == json.loads(status_json(run_dir))["ledger"]["admitted"]
    assert pq.read_table(run_dir.trajectories).num_rows == 6


def test_status_tells_of_a_driver_that_has_gone_and_prints_failures_as_text(run_dir):
    assert json.loads(status_json(run_dir))["state"] == RunState.KILLED
    assert "for good\\x1b[2J" in status_text(run_dir)


def test_status_warns_of_siblings_that_got_different_prompts(tmp_path):
    with new_store(tmp_path) as store:
        feeder = Feeder(store)
        for trajectory, text in enumerate("aabc"):
            feeder.add(trajectory, Prompted(text, ()))
    assert "different prompts in 1 groups" in status_text(RunDir(tmp_path))


def test_status_imports_neither_torch_nor_ray(run_dir):
    code = "import launch, sys; launch.main(); assert not {'torch', 'ray'} & {*sys.modules}"
    output = subprocess.check_output([sys.executable, "-c", code, "status", run_dir.path, "--json"])
    assert json.loads(output)["version"] == 3


def test_replay_names_the_first_decision_that_differs(run_dir):
    assert replay(run_dir).decisions > 0
    with tampering(run_dir) as edit:
        entry = dict(edit.journal())[1]
        other = msgspec.Raw(msgspec.msgpack.encode([commands.LoadWeights(0, 9, "")]))
        edit.put("journal", key(1), JournalEntry(entry.time, entry.event, other))
    with pytest.raises(RunError, match=r"event 1, RunStarted.*version=9.*version=0"):
        replay(run_dir)


def test_a_story_gives_each_decision_about_one_trajectory_with_its_reason(run_dir):
    lines = [line.partition(" s  ")[2] for line in story(run_dir, "t0").splitlines()]
    assert [line for line in lines[4:] if not line.startswith("ranked")] == [
        "sampling with version 0, at 1 tokens",
        *["paused, though a tool call goes on: an update starts"] * 2,
        "sampling with version 2, at 2 tokens",
        "turn 1: 'act' got 'bye' after 0.0 s, and reward -1",
        "attempt 1 ended with reward -1: terminated",
        "released with baseline 0 and advantage -1: it finished after its group was split",
        "in the update from version 2: a batch is ready",
        "trained: it was in the loss",
    ]
    assert "it is retried, because boom\\x1b[2J" in story(run_dir, "6")
    with pytest.raises(InputError, match="no such trajectory"):
        story(run_dir, "t999")


def test_a_stored_run_becomes_a_workload_without_the_groups_that_its_end_cut_off(run_dir):
    with pytest.raises(InputError, match="no update to calibrate on"):
        read_recording(run_dir)
    steps = StepTimes()
    for size in (1, 2, 5):
        steps.add(StepWork(1, size, 0, 0, 0, 0), 0.1 + 0.02 * size)
    with tampering(run_dir) as edit:
        edit.put("meta", b"timings", Timings(token_bytes=8, steps={0: steps}, loads=2, load_s=3))
    [(workload, _)], costs, _, _ = read_recording(run_dir)
    lengths = [[(each.prompt_tokens, each.sampled_tokens) for each in g] for g in workload.groups]
    assert lengths == [[(2, 2), (2, 1)], [(2, 1), (2, 1)], [(2, 1), (2, 1)]]
    assert (costs.step_s, costs.step_sequence_s, costs.load_s) == pytest.approx((0.1, 0.02, 1.5))


def test_replay_of_another_revision_checks_the_ledger_alone(run_dir):
    with tampering(run_dir) as edit:
        edit.put("meta", b"scheduler_revision", 0)
    assert replay(run_dir).decisions is None
    with tampering(run_dir) as edit:
        edit.delete("trajectories", key(6))
    with pytest.raises(RunError, match="its trajectories are"):
        replay(run_dir)


def test_a_newer_store_is_refused(run_dir):
    with tampering(run_dir) as edit:
        edit.put("meta", b"format", 99)
    with pytest.raises(InputError, match="format 99"):
        status_json(run_dir)


@pytest.mark.parametrize("name", ["journal/data.mdb", "trajectories/part-000000.parquet"])
@pytest.mark.parametrize("share", [0, 0.25])
def test_a_damaged_store_is_named_and_leaves_no_export(run_dir, tmp_path, name, share):
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(data[: int(share * len(data))])
    with pytest.raises(InputError, match=name):
        export(run_dir, tmp_path / "out.parquet")
    assert not list(tmp_path.glob("*out.parquet*"))


def test_a_journal_whose_last_pages_were_never_written_opens_and_one_cut_at_a_page_does_not(
    run_dir,
):
    rows, data = exported(run_dir), run_dir.journal / "data.mdb"
    with tampering(run_dir) as edit:
        edit.put(
            "pieces", key(98), Prompted("", ())
        )  # so that LMDB has read its list of free pages
        edit.put("pieces", key(99), "x" * 10**6)
        edit.delete_attempt(99)
    with open_database(run_dir.journal, writable=False) as database:
        page_bytes = database.page_bytes
        assert data.stat().st_size < database.used_bytes
    assert exported(run_dir) == rows
    os.truncate(data, 4 * page_bytes)
    with pytest.raises(InputError, match="cut short"):
        exported(run_dir)


def test_a_directory_in_use_is_refused_and_left_alone(tmp_path):
    with claim_new(tmp_path) as run_dir:
        assert has_driver(run_dir)
        with pytest.raises(InputError, match="another driver"), claim_new(tmp_path):
            pass
        assert run_dir.lock.exists()
    assert not has_driver(run_dir)


def test_a_directory_whose_driver_was_killed_before_it_stored_anything_can_be_used_again(tmp_path):
    with claim_new(tmp_path):
        (tmp_path / ".journal.0a.partial").mkdir()
    with pytest.raises(InputError, match="give the command that began it again"):
        status_json(RunDir(tmp_path))
    with claim_new(tmp_path) as run_dir:
        assert has_driver(run_dir)


def test_a_start_that_fails_takes_back_its_own_files_and_no_others(tmp_path):
    with pytest.raises(RunError), claim_new(tmp_path) as run_dir:
        create_store(run_dir, CONFIG, tmp_path, {})
        (tmp_path / "log").touch()
        raise RunError
    assert [path.name for path in tmp_path.iterdir()] == ["log"]


def test_pruning_keeps_the_first_checkpoint_and_the_newest_committed_ones(tmp_path):
    run_dir = RunDir(tmp_path)
    for version in range(7):
        run_dir.checkpoint(version).mkdir(parents=True)
    run_dir.prune(5, keep=2)
    run_dir.remove_uncommitted(5, parts=0)
    assert sorted(path.name for path in run_dir.checkpoints.iterdir()) == ["v0", "v4", "v5"]


@pytest.mark.parametrize("stored_as", [[-0.25], scores_by_trajectory({(0, 0): [-0.25]})[0]])
def test_a_teacher_s_scores_are_read_from_either_form(tmp_path, stored_as):
    with new_store(tmp_path) as store:
        Feeder(store).sample(0)
        with store.view() as view:
            record = replace(view.trajectory(0), oldest_in_loss=0, teacher_logprobs=stored_as)
            record = msgpack.decode(msgpack.encode(record), type=type(record))
            assert stored_row(view, 0, record)["teacher_logprobs"] == [None, None, -0.25]
