import random

import pytest

from rollouts.scheduler import commands as do
from rollouts.scheduler import events as saw
from rollouts.scheduler.config import SourceSpec
from rollouts.scheduler.core import Scheduler
from tests.scheduler.driving import Run, batch, only


def with_an_overdue_group(**schedule):
    """Group 0 has two members left as an update from version 1 comes due."""
    run = Run(release_age=1, **schedule)
    run.finish({0: 1.0, 1: 0.0})
    run.sample(2)
    run.finish_group(1)
    run.train()
    return run, run.finish_group(2)


def test_a_complete_group_gets_leave_one_out_advantages():
    decided = Run().finish({0: 1.0, 1: 0.0, 2: 0.0, 3: 0.5})
    assert batch(decided) == pytest.approx({0: 5 / 6, 1: -0.5, 2: -0.5, 3: 1 / 6})


def test_the_engine_pauses_before_a_colocated_update_and_not_for_a_disaggregated_one():
    decided = Run().finish_group(0)
    assert decided.index(
        do.PauseEngines(True, "an update starts", only_shared=True)
    ) < decided.index(only(do.StartUpdate, decided)[0])
    assert not only(do.PauseEngines, Run(placement="disaggregated").finish_group(0))


def test_split_trains_the_finished_members_and_later_the_stragglers_on_the_frozen_set():
    run, decided = with_an_overdue_group()
    assert batch(decided).items() >= {0: 1.0, 1: -1.0}.items()
    late = only(do.ReleaseTrajectory, run.finish({2: 8.0, 3: 2.0}))
    assert [(each.baseline, each.in_baseline) for each in late] == [(0.5, False), (0.5, False)]


def test_a_set_frozen_empty_leaves_the_mean_reward_as_it_was_at_admission():
    run = Run(release_age=1)
    run.finish_group(0)  # a mean of 0.25
    run.train()  # admits group 2
    run.sample(8)
    run.finish({4: 9.0, 5: 7.0, 6: 7.0, 7: 7.0})
    run.train()
    run.finish_group(3)  # the update that finds group 2 overdue
    late = only(do.ReleaseTrajectory, run.finish({8: 1.0, 9: 3.0}))
    assert [(each.baseline, each.in_baseline) for each in late] == [(0.25, False), (0.25, False)]


def test_hold_trains_an_overdue_group_whole_and_late():
    run, decided = with_an_overdue_group(overdue="hold")
    assert set(batch(decided)) == {8, 9, 10, 11}
    run.train()
    assert batch(run.finish({2: 1.0, 3: 1.0}))[1] == -1.0


def test_wait_stalls_the_update_until_an_overdue_group_is_complete():
    run, decided = with_an_overdue_group(overdue="wait")
    assert not only(do.StartUpdate, decided)
    assert set(batch(run.finish({2: 1.0, 3: 1.0}))) == {0, 1, 2, 3}


def test_drop_cancels_an_overdue_group_and_accounts_for_it():
    run, decided = with_an_overdue_group(overdue="drop")
    assert [each.trajectory for each in only(do.CancelTrajectory, decided)] == [2, 3]
    assert run.core.ledger.dropped == 4
    assert run.finish({2: 1.0}) == []


def test_a_trajectory_with_no_token_within_max_staleness_has_no_signal():
    run = Run(max_staleness=1, release_age=3)
    run.finish({0: 1.0})
    for group in (1, 2):
        run.finish_group(group)
        run.train()
    run.finish({1: 0.0, 2: 0.0, 3: 0.0})
    outcomes = {each.trajectory: each.outcome for each in only(do.SettleTrajectory, run.train())}
    assert outcomes == {0: "no_signal", 1: "trained", 2: "trained", 3: "trained"}


@pytest.mark.parametrize("schedule", [{"policy": "sync"}, {"max_staleness": 0}])
def test_sync_waits_for_every_trajectory_and_carries_none(schedule):
    run = Run(groups_per_update=2, **schedule)
    assert not only(do.StartUpdate, run.finish_group(0))
    assert len(batch(run.finish_group(1))) == 8
    assert (run.core.carried, run.core.ledger.admitted) == (0, 8)


def test_k3_pauses_at_its_fraction_trains_whole_groups_and_fills_up_again():
    run = Run(policy="k3", groups_per_update=3, pause_fraction=0.5)
    assert not only(do.StartUpdate, run.finish_group(0) + run.finish({4: 1.0}))
    assert set(batch(run.finish({8: 1.0}))) == {0, 1, 2, 3}
    fresh = only(do.StartTrajectory, run.train())
    assert [each.trajectory for each in fresh] == [12, 13, 14, 15]
    assert run.core.carried == 6


def test_k3_samples_on_until_a_group_is_whole():
    run = Run(policy="k3", groups_per_update=2, pause_fraction=0.25)
    assert not only(do.StartUpdate, run.finish({0: 1.0, 1: 0.0, 2: 0.0, 4: 0.0}))
    assert set(batch(run.finish({3: 0.0}))) == {0, 1, 2, 3}


def test_ready_work_beyond_a_batch_is_trained_later():
    run = Run(placement="disaggregated", groups_per_update=4)
    for group in range(14):  # four start an update, and ten are ready when it ends
        run.finish_group(group)
    assert set(batch(run.train())) == set(range(16, 32))
    assert set(batch(run.train())) == set(range(32, 48))
    run.train()
    assert set(batch(run.finish_group(14) + run.finish_group(15))) == set(range(48, 64))


def test_admission_stops_while_the_trainer_stalls():
    run = Run(placement="disaggregated")
    for group in range(50):
        run.finish_group(group)
    assert run.core.ledger.admitted == 4 + 4 + 12  # in training, the next batch, and the limit
    assert run.core.concurrency == 11


def test_a_failure_is_retried_then_fails_and_stays_out_of_the_baseline():
    run = Run(spec={"retries": 1})
    [retry] = run.tell(saw.AttemptFailed(0, 1, "boom"))
    assert (retry.trajectory, retry.attempt) == (0, 2)
    assert run.tell(saw.TrajectoryFinished(0, 1, 9.0, "terminated")) == []
    assert do.SettleTrajectory(0, "failed", "boom") in run.tell(saw.AttemptFailed(0, 2, "boom"))
    released = only(do.ReleaseTrajectory, run.finish({1: 1.0, 2: 0.0, 3: 0.0}))
    assert [each.advantage for each in released] == [1.0, -0.5, -0.5]


def test_the_tokens_of_a_failed_attempt_make_no_group_overdue():
    run = Run(release_age=1, overdue="drop")
    run.sample(0)
    run.tell(saw.AttemptFailed(0, 1, "boom"))
    for group in (1, 2):
        assert batch(run.finish_group(group))
        run.train()
    assert run.core.ledger.dropped == 0


def test_a_group_whose_task_comes_late_ranks_behind_those_that_started_before_it():
    core = Scheduler(Run().spec)
    for event in (saw.EngineJoined(0), saw.RunStarted(), saw.WeightsLoaded(0, 0)):
        core.handle(event)
    first, late = (core.handle(saw.TaskDrawn(group, group, "task"))[0] for group in (1, 0))
    assert first.rank < late.rank


def test_a_reply_that_comes_twice_or_after_a_lost_one_is_recorded_once():
    run = Run()
    for total in (3, 3, 10, 7):
        run.sample(0, total)
    run.finish({0: 1.0})
    assert run.finish({0: 9.0}) == []
    [update] = only(do.StartUpdate, run.finish({1: 0.0, 2: 0.0, 3: 0.0}))
    assert (update.sampled_tokens, update.members[0].reward) == (40, 1.0)


@pytest.mark.parametrize("seed", range(5))
def test_shuffled_groups_of_4_3_and_1_valid_members_are_each_compared_within_themselves(seed):
    run = Run(policy="sync", groups_per_update=3)
    rewards = {0: 3.0, 1: 0.0, 2: 0.0, 3: 0.0, 4: 10.0, 5: 12.0, 6: 14.0, 8: 0.5}
    for number in random.Random(seed).sample(range(12), 12):
        if number not in rewards:
            run.tell(saw.AttemptFailed(number, 1, "boom", retryable=False))
        run.finish({number: rewards.get(number, 99.0)})
    assert batch(run.log) == {0: 3, 1: -1, 2: -1, 3: -1, 4: -3, 5: 0, 6: 3, 8: 0.5}


@pytest.mark.parametrize("reward", [float("nan"), float("inf")])
def test_a_reward_that_is_not_finite_is_a_failure_and_not_a_zero(reward):
    run = Run(spec={"retries": 0})
    run.finish({0: reward})
    assert run.core.ledger.failed == 1


@pytest.mark.parametrize("policy", ["rollover", "k3", "sync"])
def test_equal_rewards_make_no_version_and_end_the_run_with_the_reason(policy):
    run = Run(policy=policy)
    assert not only(do.EndRun, run.finish(dict.fromkeys(range(79), 0.1)))
    [end] = only(do.EndRun, run.finish({79: 0.1}))
    assert not end.complete and "same reward" in end.reason
    assert (run.core.version, run.core.ledger.no_signal) == (0, 80)


@pytest.mark.parametrize("policy", ["rollover", "k3", "sync"])
def test_a_run_in_which_everything_fails_ends_with_the_last_reason(policy):
    run = Run(policy=policy, spec={"retries": 0})
    for trajectory in range(200):
        run.tell(saw.AttemptFailed(trajectory, 1, "no database"))
    [end] = only(do.EndRun, run.log)
    assert not end.complete and "no database" in end.reason
    assert run.core.ledger.pending == 0


def test_sources_are_drawn_by_their_weights():
    run = Run(groups_per_update=8, spec={"sources": (SourceSpec(weight=3), SourceSpec())})
    sources = [draw.source for draw in only(do.DrawTask, run.log)]
    assert sources.count(0) == 3 * sources.count(1) > 0


def test_the_run_ends_at_its_last_update():
    run = Run(spec={"updates": 1})
    run.finish_group(0)
    assert run.train()[-1] == do.EndRun(True, "reached version 1")


def test_a_distilled_trajectory_waits_for_no_sibling_and_needs_no_reward():
    run = Run(spec={"sources": (SourceSpec(distilled=True),)})
    [released] = only(do.ReleaseTrajectory, run.finish({0: 0.0}))
    assert (released.trajectory, released.baseline, released.advantage) == (0, None, None)
    [update] = only(do.StartUpdate, run.finish({1: 0.0, 4: 0.0, 5: 0.0}))
    assert [each.trajectory for each in update.members if each.in_loss] == [0, 1, 4, 5]


def test_a_skipped_step_trains_nothing_and_only_five_in_a_row_end_the_run():
    run = Run(policy="sync")
    for group, skipped in enumerate([*[True] * 4, False, *[True] * 5]):
        assert not only(do.EndRun, run.log)
        run.finish_group(group)
        run.load(run.tell(saw.UpdateFinished(group + 1, skipped)))
    assert (run.core.ledger.trained, run.core.ledger.no_signal) == (4, 36)
    assert "not finite in 5 updates in a row" in only(do.EndRun, run.log)[0].reason
