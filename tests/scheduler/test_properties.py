"""The public property kit, on the scheduler as it is, and on rankings that users might write."""

from itertools import count

import pytest
from hypothesis import settings

from rollouts.base.errors import InputError
from rollouts.testing import SchedulerMachine, check_ranking

TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = settings(max_examples=3 * settings().max_examples, stateful_step_count=30)


def test_a_sound_ranking_passes():
    def shortest_context_first(standing):
        since = 1e18 if standing.carried_from is None else standing.carried_from
        return (since, standing.context_tokens)

    check_ranking(shortest_context_first, examples=30)


def test_a_ranking_that_lets_fresh_work_pass_carried_work_fails():
    with pytest.raises(AssertionError, match="carried work ranks ahead"):
        check_ranking(lambda standing: (standing.sampled_tokens,))


def test_a_ranking_that_starves_old_work_fails():
    with pytest.raises(AssertionError, match="all admitted work ends"):
        check_ranking(lambda standing: (-standing.group,), carried_first=False)


def test_a_ranking_with_a_memory_of_its_own_fails():
    calls = count()
    with pytest.raises(AssertionError, match="decides as the original does"):
        check_ranking(lambda standing: (next(calls),))


@pytest.mark.parametrize("rank", [3, ("a",), (None,), (float("nan"),)])
def test_a_rank_that_cannot_be_ordered_fails(rank):
    with pytest.raises(InputError, match="tuple of finite numbers"):
        check_ranking(lambda standing: rank)
