"""With `schedule.refill`, groups with no signal do not count toward a batch."""

import pytest

from rollouts.scheduler import commands as do
from tests.scheduler.driving import Run, only


def finish_flat(run, group):
    return run.finish(dict.fromkeys(range(4 * group, 4 * group + 4), 1.0))


@pytest.mark.parametrize("policy", ["rollover", "sync"])
def test_a_batch_is_made_only_of_groups_with_a_signal(policy):
    run = Run(policy=policy, refill=True, groups_per_update=2)
    run.finish_group(0)
    for group in (1, 2):
        settled = only(do.SettleTrajectory, finish_flat(run, group))
        assert [each.outcome for each in settled] == ["no_signal"] * 4
    assert not only(do.StartUpdate, run.log)
    [update] = only(do.StartUpdate, run.finish_group(3))
    assert [each.trajectory // 4 for each in update.members] == [0] * 4 + [3] * 4
    assert policy != "sync" or not run.core.running()


def test_a_member_with_the_mean_reward_stays_with_its_group():
    [update] = only(do.StartUpdate, Run(refill=True).finish({0: 0.0, 1: 0.5, 2: 0.5, 3: 1.0}))
    assert [each.in_loss for each in update.members] == [True, False, False, True]


@pytest.mark.parametrize("policy", ["rollover", "k3", "sync"])
def test_a_run_that_never_has_a_signal_ends(policy):
    run = Run(policy=policy, refill=True)
    for group in range(20):
        assert not only(do.EndRun, run.log)
        finish_flat(run, group)
    [end] = only(do.EndRun, run.log)
    assert not end.complete and "20 groups in a row had no signal" in end.reason
