"""Which engine a trajectory is on."""

import pytest
from msgspec.structs import replace

from rollouts.scheduler import commands as do
from rollouts.scheduler import events as saw
from rollouts.scheduler.config import SourceSpec
from tests.scheduler.driving import Run, batch, only


def engines_of(commands):
    return {each.trajectory: each.engine for each in only(do.StartTrajectory, commands)}


def moves(commands):
    return {each.trajectory: each.engine for each in only(do.MoveTrajectory, commands)}


def test_siblings_share_an_engine_and_groups_spread_over_all():
    assert list(engines_of(Run(engines=2).log).values()) == [0] * 4 + [1] * 4


def test_carried_work_stays_with_its_prefix():
    run = Run(engines=2)
    run.finish_group(0)
    assert set(engines_of(run.train()).items()) >= {(8, 0), (9, 0)}
    assert not moves(run.log)


def test_only_a_lasting_wait_moves_work_and_only_to_room_for_it():
    run = Run(engines=2)
    for trajectory, context in ((2, 100), (3, 900)):
        run.tell(saw.TokensSampled(trajectory, 1, 0, 1, context))
    run.tell(saw.EngineReported(engine=1, uptime_s=1, free_tokens=500))
    assert not moves(run.tell(saw.EngineReported(engine=0, uptime_s=1, queued=(2, 3))))
    assert moves(run.tell(saw.EngineReported(engine=0, uptime_s=2, queued=(1, 3, 2)))) == {2: 1}


def test_work_of_unknown_size_moves_only_to_a_half_empty_engine_and_one_at_a_time():
    run, decided = Run(engines=2), []
    for now, used in enumerate((0.9, 0.9, 0.4), 1):
        run.tell(saw.EngineReported(engine=1, uptime_s=now, free_tokens=500, kv_used=used))
        decided.append(moves(run.tell(saw.EngineReported(engine=0, uptime_s=now, queued=(2, 3)))))
    assert decided == [{}, {}, {2: 1}]


def test_engines_join_in_any_order_and_a_lost_one_never_again():
    run = Run(engines=0)
    run.tell(saw.EngineLost(2))
    assert [len(run.tell(saw.EngineJoined(engine))) for engine in (1, 0, 1, 2)] == [1, 1, 0, 0]


def test_a_lost_engine_s_work_goes_on_as_the_same_attempt_once_another_is_ready():
    run = Run()
    assert run.tell(saw.EngineLost(0)) == []
    joined = run.tell(saw.EngineJoined(1))
    assert not moves(joined)
    assert moves(run.load(joined)) == dict.fromkeys(range(8), 1)
    assert only(do.StartUpdate, run.finish_group(0))


def test_max_staleness_0_goes_on_on_policy_however_slowly_weights_load():
    run = Run(engines=2, max_staleness=0, placement="disaggregated")
    for version in range(3):
        [update] = only(do.StartUpdate, run.finish_group(version))
        assert update.oldest_version == version
        assert update.timely_tokens == update.sampled_tokens
        run.tell(saw.UpdateFinished(version + 1))
        assert run.tell(saw.WeightsLoaded(1, version + 1)) == []
        assert len(engines_of(run.tell(saw.WeightsLoaded(0, version + 1)))) == 4


def test_a_resumed_run_spreads_its_work_over_all_its_engines_however_they_load():
    run = Run(placement="disaggregated")
    run.finish_group(0)
    assert batch(run.tell(saw.RunResumed(1, run.spec))).keys() == {0, 1, 2, 3}
    loads = run.tell(saw.EngineJoined(1)) + run.tell(saw.EngineJoined(2))
    assert sorted(moves(run.load(loads)).values()) == [1] * 4 + [2] * 4


def test_an_extended_run_goes_on_and_does_not_evaluate_its_last_version_again():
    sources = (SourceSpec(), SourceSpec(tasks=1, eval=True))
    run = Run(spec={"updates": 0, "sources": sources})
    assert only(do.EndRun, run.finish({0: 1.0}))
    run.tell(saw.RunResumed(1, replace(run.spec, updates=5)))
    run.tell(saw.EngineJoined(1))
    assert {each.source for each in only(do.DrawTask, run.load(run.tell(saw.RunStarted())))} == {0}


@pytest.mark.parametrize(
    ("policy", "goes_on"), [("rollover", True), ("k3", False), ("sync", False)]
)
def test_an_engine_that_the_trainer_leaves_be_gets_work_during_an_update(policy, goes_on):
    run = Run(policy=policy)
    run.load(run.tell(saw.EngineJoined(1, takes_turns=False)))
    decided = run.finish_group(0)
    [pause] = only(do.PauseEngines, decided)
    assert pause.only_shared == goes_on and run.core.outlook().is_paused != goes_on
    started = engines_of(decided[decided.index(pause) :] + (run.finish_group(1) if goes_on else []))
    assert set(started.values()) == ({1} if goes_on else set())
    joins = [saw.EngineJoined(2), saw.EngineJoined(3, takes_turns=False)]
    loads = [each.engine for join in joins for each in only(do.LoadWeights, run.tell(join))]
    assert loads == [3] * goes_on
