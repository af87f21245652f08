"""A coordinator that is opened again knows what the last one had committed, and nothing more."""

import msgspec
import pytest

from rollouts.agent.reports import PieceAdded
from rollouts.analysis.replay.decisions import replay
from rollouts.driver import coordinator
from rollouts.driver.coordinator import Coordinator
from rollouts.scheduler import commands, events
from rollouts.scheduler.core import Scheduler
from rollouts.scheduler.policies import Rollover
from rollouts.store.reader import read_run
from rollouts.store.records import RunState, SchedulerSnapshot
from rollouts.store.recovery import restore_scheduler
from rollouts.store.run_dir import RunDir
from rollouts.store.writer import write_run
from rollouts.types.pieces import Prompted, Sampled
from tests.scheduler.test_follower import essentials
from tests.store.feeding import CONFIG, METRICS, Feeder, new_store


def state(scheduler):
    return msgspec.msgpack.decode(scheduler.snapshot())


@pytest.mark.parametrize("events_between_snapshots", [0, 10_000])
def test_after_any_commit_the_restored_scheduler_is_the_running_one(
    tmp_path, monkeypatch, events_between_snapshots
):
    monkeypatch.setattr(coordinator, "SNAPSHOT_EVENTS", events_between_snapshots)
    with new_store(tmp_path) as store:
        feeder = Feeder(store)
        for trajectory in (2, 3, 0, 4, 5, 1, 6):
            for act in (feeder.sample, lambda number: feeder.finish(number, number % 2)):
                act(trajectory)
                restored = Coordinator(CONFIG, store).scheduler
                assert state(restored) == state(feeder.coordinator.scheduler)
        assert restored.version == 3


def test_a_resumed_run_has_the_same_capacity_and_each_episode_from_where_it_was(feeder, run_dir):
    with write_run(run_dir) as store:
        again = Coordinator(CONFIG, store)
        again.submit([PieceAdded(6, 2, 2, Sampled((7,), (-1.0,), 3), env_snapshot=b"state")])
        assert again.resume(CONFIG) == []
        assert again.start([events.EngineJoined(1)]) == [
            commands.LoadWeights(1, 3, "it is the newest version")
        ]
        decided = again.submit([events.WeightsLoaded(1, 3)])
        assert {type(each) for each in decided} == {commands.MoveTrajectory}
        assert again.scheduler.concurrency == feeder.coordinator.scheduler.concurrency
        [start] = again.episodes([6, 7])
    assert (start.trajectory, start.attempt, start.engine, start.env_snapshot) == (
        6,
        2,
        1,
        b"state",
    )
    assert [piece.token_ids for piece in start.pieces] == [(5, 6), (13,), (7,)]
    assert replay(run_dir).decisions


def test_tasks_and_an_update_that_were_on_their_way_are_asked_for_again_once(tmp_path):
    with new_store(tmp_path) as store:
        feeder, lost = Feeder(store), []
        feeder.obey = lost.extend
        for trajectory in (2, 0, 1):
            feeder.finish(trajectory, trajectory)
        again = Coordinator(CONFIG, store)
        *draws, update = again.resume(CONFIG)
        assert [(each.group, each.index) for each in draws] == [(2, 2)]
        assert [update.members] == [each.members for each in lost if hasattr(each, "members")]
        again.update_finished(update, METRICS, 0.0, 1)
        assert again.status.ledger.trained == 2
        assert {type(each) for each in again.resume(CONFIG)} == {commands.DrawTask}


def test_after_a_commit_fails_nothing_more_is_committed(feeder, run_dir):
    with write_run(run_dir) as store:
        again, before = Coordinator(CONFIG, store), state(feeder.coordinator.scheduler)
        unstorable = PieceAdded(6, 2, 9, Prompted("", (2**70,)))
        with pytest.raises(OverflowError):
            again.submit([events.EngineLost(0), unstorable])
        with pytest.raises(OverflowError):
            again.submit([events.EngineJoined(5)])
        again.end(RunState.FAILED, "why")
        assert state(Coordinator(CONFIG, store).scheduler) == before


def test_files_that_were_never_committed_go_and_no_others(tmp_path):
    run_dir = RunDir(tmp_path)
    with new_store(tmp_path) as store:
        feeder = Feeder(store)
        for version in (0, 1, 2):
            for folder in (run_dir.checkpoint(version), run_dir.optimizer(version)):
                folder.mkdir(parents=True)
                (folder / "file").touch()
        feeder.coordinator.checkpoint_saved(0)
        feeder.finish(0, 0.0)
        feeder.finish(1, 1.0)
        feeder.coordinator.checkpoint_saved(1)
        feeder.finish(2, 0.0)
        feeder.finish(3, 1.0)
        assert feeder.coordinator.status.version == 2
    for name in ("part-000002.parquet", ".part-000003.parquet.ab.partial", "mine.parquet"):
        (run_dir.trajectories / name).touch()
    with write_run(run_dir):
        left = {str(path.relative_to(tmp_path)) for path in tmp_path.glob("[cot]*/*")}
    assert left == {
        *("checkpoints/v0", "checkpoints/v1", "optimizer/v0", "optimizer/v1"),
        *(
            "trajectories/part-000000.parquet",
            "trajectories/part-000001.parquet",
            "trajectories/mine.parquet",
        ),
    }


def test_a_killed_run_goes_on_from_its_stored_decisions_under_another_scheduler(
    tmp_path, monkeypatch
):
    with new_store(tmp_path) as store:
        feeder = Feeder(store)
        for trajectory in (0, 1, 2):
            feeder.finish(trajectory, trajectory)
        feeder.sample(3)
        killed = feeder.coordinator.scheduler
        assert Coordinator(CONFIG, store, lambda standing: (42,)).scheduler.version == 1
        monkeypatch.setattr(Rollover, "groups_to_admit", lambda _, work, version: work.active < 2)
        again = feeder.coordinator = Coordinator(CONFIG, store)
        assert (again.scheduler.ledger, again.scheduler.running().keys()) == (
            killed.ledger,
            killed.running().keys(),
        )
        feeder.obey([*again.resume(CONFIG), *again.start([events.EngineJoined(1)])])
        feeder.finish(3, 7.0)
        assert (again.status.version, [each.advantage for each in feeder.examples]) == (2, [-5, 5])


def test_the_run_of_an_earlier_release_is_followed_to_the_state_that_it_had(stored, monkeypatch):
    with read_run(RunDir(stored.run_dir)) as view:
        replayed = restore_scheduler(view, None)
        monkeypatch.setattr(Scheduler, "handle", lambda *_: [commands.EndRun(False, "otherwise")])
        assert essentials(restore_scheduler(view, None)) == essentials(replayed)
        assert view.count("journal") > view.meta("snapshot", SchedulerSnapshot).events
