"""Groups whose rewards come from a judge."""

from math import nan

import pytest

from rollouts.scheduler import commands as do
from rollouts.scheduler import events as saw
from rollouts.scheduler.config import SourceSpec
from rollouts.scheduler.ledger import Outcome
from tests.scheduler.driving import Run, only

JUDGED = {"sources": (SourceSpec(judged=True),)}


def advantages(decided):
    return {each.trajectory: each.advantage for each in only(do.ReleaseTrajectory, decided)}


def test_a_group_is_released_with_the_judge_s_rewards_and_without_its_failures():
    run = Run(spec=JUDGED)
    assert not only(do.JudgeGroup, run.finish({3: 9, 0: 9, 2: 9}))
    [asked] = only(do.JudgeGroup, run.tell(saw.AttemptFailed(1, 1, "lost", retryable=False)))
    assert (asked.group, asked.members, advantages(run.log)) == (0, (0, 2, 3), {})
    assert advantages(run.tell(saw.GroupJudged(0, (1, 0.5, 0)))) == {0: 0.75, 2: 0, 3: -0.75}
    assert run.tell(saw.GroupJudged(0, (0, 0, 0))) == []


@pytest.mark.parametrize("rewards", [(), (1, nan), (1,)])
def test_a_judge_s_failure_is_no_zero(rewards):
    run = Run(spec=JUDGED, group_size=2)
    run.finish({0: 0, 1: 0})
    decided = run.tell(saw.GroupJudged(0, rewards))
    assert [each.outcome for each in only(do.SettleTrajectory, decided)] == [Outcome.FAILED] * 2
    assert not advantages(decided)


@pytest.mark.parametrize("overdue", ["split", "drop", "wait"])
def test_a_judged_group_is_held_however_old(overdue):
    run = Run(spec=JUDGED, group_size=2, release_age=0, overdue=overdue)
    run.finish({0: 0, 2: 0, 3: 0})
    assert only(do.StartUpdate, run.tell(saw.GroupJudged(1, (0, 1))))
    assert (advantages(run.log).keys(), run.core.ledger.dropped) == ({2, 3}, 0)


def test_sync_waits_for_the_judge_and_a_resumed_run_asks_again():
    run = Run(spec=JUDGED, policy="sync", group_size=2, groups_per_update=2)
    run.finish(dict.fromkeys(range(4), 0))
    run.tell(saw.GroupJudged(0, (0, 1)))
    assert not only(do.StartUpdate, run.log) and run.core.ledger.admitted == 4
    [again] = only(do.JudgeGroup, run.tell(saw.RunResumed(1, run.spec)))
    assert (again.group, again.members) == (1, (2, 3))
