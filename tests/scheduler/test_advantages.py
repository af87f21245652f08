"""One early choice among three actions, of which the best is always late: every group of four."""

from itertools import product
from math import prod
from statistics import fmean, stdev

import pytest

from rollouts.scheduler import commands as do
from rollouts.scheduler.advantages import ESTIMATORS, grpo, others_of, rloo
from tests.scheduler.driving import Run, only

CHANCES, REWARDS, LATE = (0.5, 0.3, 0.2), (0.0, 1.0, 0.6), 1
MEAN = 0.42


def expected_gradient(weights_for):
    """On the three logits. `weights_for` gives the weight of each member's choice in the loss."""
    gradient = [0.0] * 3
    for actions in product(range(3), repeat=4):
        rng = prod(CHANCES[action] for action in actions)
        for member, weight in weights_for(actions).items():
            for logit in range(3):
                gradient[logit] += rng * weight * ((logit == actions[member]) - CHANCES[logit]) / 4
    return pytest.approx(gradient, abs=5e-4)


def scheduled(advantage="rloo", **schedule):
    """The real scheduler's weights. Group 2 chooses at version 1, and is overdue at version 2."""

    def others_finish(run, *groups):
        for group in groups:  # with the mean reward, and just enough signal for an update
            run.finish(dict(enumerate(2 * [MEAN + 1e-6, MEAN - 1e-6], 4 * group)))
            while len(only(do.StartUpdate, run.log)) > run.core.version:
                run.train()

    def weights_for(actions):
        run = Run(spec={"advantage": advantage}, release_age=1, **schedule)
        others_finish(run, 0)
        rewards = dict(enumerate((REWARDS[action] for action in actions), 8))
        for member in rewards:
            run.sample(member)
        run.finish({member: rewards[member] for member in rewards if actions[member - 8] != LATE})
        others_finish(run, 1, 3)
        run.finish(rewards)
        others_finish(run, 4, 5)
        return {
            member.trajectory - 8: member.advantage
            for update in only(do.StartUpdate, run.log)
            for member in update.members
            if member.trajectory in rewards and member.in_loss and update.oldest_version <= 1
        }

    return weights_for


def stragglers_see_all(actions):
    everyone = {member: REWARDS[action] for member, action in enumerate(actions)}
    in_time = {member: everyone[member] for member in everyone if actions[member] != LATE}
    return {
        member: rloo(reward, others_of(member, in_time if member in in_time else everyone, MEAN))
        for member, reward in everyone.items()
    }


@pytest.mark.parametrize(
    ("weights_for", "gradient"),
    [
        pytest.param(scheduled(), [-0.210, 0.174, 0.036], id="split release is the truth"),
        pytest.param(scheduled(overdue="hold"), [-0.210, 0.174, 0.036], id="and so is hold"),
        pytest.param(stragglers_see_all, [-0.174, 0.123, 0.051], id="a set that grew"),
        pytest.param(scheduled(max_staleness=1), [-0.087, 0.001, 0.085], id="a masked choice"),
        pytest.param(scheduled(overdue="drop"), [-0.029, 0.000, 0.029], id="dropped groups"),
    ],
)
def test_the_expected_gradient(weights_for, gradient):
    assert gradient == expected_gradient(weights_for)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_an_estimator_weighs_a_straggler_as_it_would_the_same_member_in_time(name):
    """So it gives the gradient of groups whose size is that of the siblings in time, plus one."""

    def in_time(actions):
        on_time = {n: REWARDS[each] for n, each in enumerate(actions) if each != LATE}
        groups = {
            n: [REWARDS[each], *([e for m, e in on_time.items() if m != n] or [MEAN])]
            for n, each in enumerate(actions)
        }
        centred = {n: own[0] - fmean(own) for n, own in groups.items()}
        return {
            "rloo": {n: own[0] - fmean(own[1:]) for n, own in groups.items()},
            "dr_grpo": centred,
            "grpo": {n: centred[n] / (stdev(own) + 1e-4) for n, own in groups.items()},
        }[name]

    assert expected_gradient(in_time).expected == expected_gradient(scheduled(name))


def test_dr_grpo_points_where_the_true_gradient_does():
    gradient = expected_gradient(scheduled("dr_grpo")).expected
    assert [each / gradient[1] * 0.174 for each in gradient] == pytest.approx(
        [-0.210, 0.174, 0.036], abs=0.01
    )


@pytest.mark.parametrize("others", [[0.0], [0.0] * 3, [0.0] * 63])
def test_a_late_winner_is_neither_silenced_nor_huge_where_the_set_has_no_deviation(others):
    assert 0.7 < grpo(1.0, others) < (len(others) + 1) ** 0.5
    assert grpo(0.0, others) == 0 == grpo(0.1 + 0.2, [each + 0.3 for each in others])
