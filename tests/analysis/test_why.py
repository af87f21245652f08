"""What `status` says of a run that is slow or waits, and the timelines that the run stores."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollouts.analysis.diagnosis import diagnose
from rollouts.analysis.status import status_json, status_text
from rollouts.driver.coordinator import Coordinator
from rollouts.driver.pace_tracker import MAX_PERIODS
from rollouts.runs import read_trajectories
from rollouts.scheduler import commands, events
from rollouts.simulator.setup import load_scenario
from rollouts.store.claims import claim_existing
from rollouts.store.pace import Activity, Period, Stage
from rollouts.store.records import RunState
from rollouts.store.run_dir import RunDir
from rollouts.store.timeline import turn_to
from rollouts.types.pieces import Prompted, Sampled, Stepped
from rollouts.types.tasks import Task
from tests.benchmarks.limit import estimated_and_true
from tests.simulator.workloads import long_tailed
from tests.store.feeding import CONFIG, METRICS, Feeder, new_store


@pytest.fixture
def store(tmp_path, clock):
    with new_store(tmp_path) as store, claim_existing(tmp_path):
        yield store


@pytest.fixture
def feeder(store):
    """Four trajectories have just started, and an update takes two."""
    return Feeder(store)


@pytest.fixture
def why(tmp_path, clock):
    def why(coordinator, at_s, **kv_shares):
        clock.now = at_s
        coordinator.record_status("loading the model", kv_shares)
        return json.loads(status_json(RunDir(tmp_path)))["why"]

    return why


def call_tool(feeder, trajectory):
    feeder.sample(trajectory)
    feeder.add(
        trajectory, Sampled((7,), (-1.0,), feeder.coordinator.status.version, ends_turn=True)
    )


def test_slow_tools_are_named_with_the_oldest_who_wait_on_them(feeder, why, clock):
    for trajectory in (0, 1, 3):
        call_tool(feeder, trajectory)
    clock.now = 30
    feeder.add(1, Stepped("act", "more", 0.0, (9,)))
    feeder.add(2, Prompted("hi", (5,)))
    assert why(feeder.coordinator, 100) == {
        "limit": "Environments and tools limit the run, with 65% of the time (sampling 35%).",
        "waiting": "for at least 2 more to finish before the next update: "
        "2 in a tool call, 2 at an engine",
        "oldest": "t0 on 'task': in a tool call for 1:40; tokens 1, age 0\n"
        "t1 on 'task': waiting for tokens from engine 0 for 1:10; tokens 1, age 0\n"
        "t2 on 'task': waiting for tokens from engine 0 for 1:10; tokens 0, age 0",
    }


def test_a_slow_trainer_is_named_while_it_works_and_after_the_run(feeder, why, clock, tmp_path):
    coordinator = feeder.coordinator
    for trajectory in range(4):
        feeder.sample(trajectory)
    clock.now = 10
    ends = [events.TrajectoryFinished(each, 1, float(each), "terminated") for each in (0, 1)]
    [update] = (e for e in coordinator.submit(ends) if isinstance(e, commands.StartUpdate))
    said = why(coordinator, 100)
    assert said["limit"] == "Training limits the run, with 90% of the time (sampling 10%)."
    assert said["waiting"] == "for the trainer, which has worked for 1:30; the engines are paused"
    assert said["oldest"].startswith("t2 on 'task': paused for the update")

    coordinator.update_finished(update, METRICS, 90.0, 1)
    assert "load the weights, which has taken 0:25" in why(coordinator, 125)["waiting"]
    coordinator.end(RunState.STOPPED, "interrupted")
    text = status_text(RunDir(tmp_path))
    assert "with 72% of the time (loading 20%, sampling 8%)" in text and "Waiting" not in text
    assert "t2 on 'task': was " in text
    assert "The pending ones are stored: `rollover resume DIR` takes them up." in text


def test_the_limit_follows_the_last_updates_and_outlasts_a_resume(feeder, store, why, clock):
    why(feeder.coordinator, 1000)  # all in reset
    for update in range(6):
        for trajectory in feeder.coordinator.scheduler.running():
            feeder.sample(trajectory)
        said = why(feeder.coordinator, 1100 + 100 * update)
        for trajectory in list(feeder.coordinator.scheduler.running())[:2]:
            feeder.finish(trajectory, float(trajectory))
    assert said["limit"] == "Sampling limits the run, with 100% of the time."
    assert sum(feeder.coordinator.status.pace.recent.stage_s.values()) == 500

    again = Coordinator(CONFIG, store)
    again.resume(CONFIG)
    assert why(again, 2000) == {"waiting": "for the set-up: loading the model"}
    again.start([events.EngineJoined(1)])
    why(again, 2000)
    assert again.status.pace.whole.shares == {"environments": 1000 / 1600, "sampling": 600 / 1600}


def test_missing_tasks_and_lost_engines_are_named(store, why):
    coordinator = Coordinator(CONFIG, store)
    coordinator.start([events.EngineJoined(0)])
    first, _ = coordinator.submit([events.WeightsLoaded(0, 0)])
    said = why(coordinator, 5)
    assert said["limit"].startswith("Writing tasks limits the run")
    assert said["waiting"].endswith(": 4 without a task yet")
    coordinator.tasks_drawn([(first, Task("a\n\x1b[2JRun finished", "{}"))])
    coordinator.submit([events.EngineLost(0)])
    said = why(coordinator, 6)
    assert said["waiting"] == "for an engine, as all are lost"
    assert why(coordinator, 20)["limit"].startswith("Waiting for a lost engine limits the run")
    assert r"t0 on 'a\n\x1b[2JRun finished': being set up for 0:01" in said["oldest"]


@pytest.mark.parametrize(
    ("figures", "pool", "expected"),
    [
        ({"kv_used": 0.3}, {"host": 1.0, "disk": 0.1}, "low (at the fullest: device 30%, host"),
        (
            {"kv_used": 0.99, "preemptions": 7},
            {},
            "high: running turns fill an engine's KV, with 7",
        ),
        ({"preemptions": 2}, {}, "moderate: 2 turns"),
        ({}, {"host": 0.99}, "high: the pool is full, so idle KV is lost; see kv.host_bytes"),
    ],
)
def test_kv_pressure(feeder, why, figures, pool, expected):
    feeder.tell(events.EngineReported(engine=0, uptime_s=1.0, **figures))
    assert why(feeder.coordinator, 1, **pool)["kv_pressure"].startswith(expected)


def test_a_queue_at_the_engines_is_mentioned(feeder, why):
    why(feeder.coordinator, 0)
    pace = feeder.coordinator.status.pace
    pace.recent.stage_s, pace.recent.request_s, pace.recent.queued_s = {Stage.SAMPLING: 99}, 10, 4
    assert "spends 40% of its time waiting for room" in diagnose(pace, is_running=True)["Limit"]


def test_a_long_run_keeps_few_periods_and_all_its_time(feeder, clock):
    for step in range(1, 700):
        clock.now = 1.02**step
        feeder.coordinator.record_status("", {})
    periods: list[Period] = feeder.coordinator.timings.periods
    assert len(periods) == MAX_PERIODS
    assert sum(sum(each.stage_s.values()) for each in periods) == pytest.approx(clock.now)


@pytest.mark.parametrize(
    ("policy", "setting", "expected"),
    [
        ("sync", "engine.count=2", "environments"),
        ("rollover", "costs.step_sequence_s=0.02", "sampling"),
        ("rollover", "costs.train_s=300", "training"),
    ],
)
def test_the_limit_is_the_stage_whose_speed_matters_most(tmp_path, policy, setting, expected):
    settings = ["schedule.groups_per_update=4", "engine.count=2", "updates=20", setting]
    scenario = load_scenario(long_tailed(tmp_path / "w.jsonl"), None, settings)
    estimated, true = estimated_and_true(scenario, policy)
    assert max(estimated, key=estimated.get) == max(true, key=true.get) == expected


def test_a_timeline_tells_set_up_queue_sampling_and_tool_calls_apart(feeder, clock, tmp_path):
    for clock.now, piece in [
        (1, Prompted("hi", (5,))),
        (4, Sampled((6,), (-1.0,), 0, sampling_s=1.0)),
        (5, Sampled((7,), (-1.0,), 0, sampling_s=2.0, ends_turn=True)),
        (9, Stepped("a", "b", 0.0, (8,))),
        (12, Sampled((9,), (-1.0,), 0, sampling_s=2.0, ends_turn=True)),
    ]:
        feeder.add(0, piece)

    def timeline():
        [row] = (each for each in read_trajectories(tmp_path) if each.trajectory_id == "t0")
        return [tuple(span.values()) for span in row.timeline]

    spans = [("reset", 0, 1), ("queued", 1, 3), ("sampling", 3, 5), ("tool_call", 5, 9)]
    spans += [("queued", 9, 10), ("sampling", 10, 12)]
    assert timeline() == [*spans, ("tool_call", 12, None)]
    clock.now = 20
    feeder.add(0, Stepped("a", "b", 0.0, ()))
    clock.now = 20.01  # its result may come in another commit
    feeder.tell(events.TrajectoryFinished(0, 1, 0.0, "terminated"))
    assert timeline() == [*spans, ("tool_call", 12, 20)]


@given(st.lists(st.tuples(st.sampled_from(Activity), st.integers(0, 9)), min_size=1))
def test_spans_never_overlap_or_leave_a_gap_whatever_the_clock_says(turns):
    spans = []
    for doing, at_s in [*turns, (None, 5)]:
        turn_to(spans, doing, at_s)
    assert all(each.start_s <= each.end_s for each in spans)
    assert all(a.end_s == b.start_s and a.doing != b.doing for a, b in pairwise(spans))
