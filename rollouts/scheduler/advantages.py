"""Advantage estimators, over a set of rewards that was frozen beforehand.

Each compares one reward with the others in that set. So a member of the set and a straggler are
treated alike, and how a trajectory is scaled does not depend on whether it was late.
"""

from collections.abc import Callable, Mapping
from statistics import fmean, stdev

Estimator = Callable[[float, list[float]], float]
"""Takes a trajectory's reward, and at least one other. Returns its advantage."""

MIN_ADVANTAGE = 1e-9
"""A smaller absolute advantage is rounding error. It counts as zero, and is not trained on."""
MIN_DEVIATION = 1e-4
"""Added to GRPO's standard deviation, so that rounding error is not scaled up to a signal."""


def others_of(member: int, frozen: Mapping[int, float], prior: float) -> list[float]:
    """The frozen rewards other than `member`'s, or `prior` where there is none.

    `member` need not be in `frozen`: a straggler is compared with those that finished in time.
    """
    return [reward for other, reward in frozen.items() if other != member] or [prior]


def rloo(reward: float, others: list[float]) -> float:
    return reward - fmean(others)


def dr_grpo(reward: float, others: list[float]) -> float:
    """The reward less the mean of them all."""
    return rloo(reward, others) * len(others) / (len(others) + 1)


def grpo(reward: float, others: list[float]) -> float:
    """That, over their sample standard deviation. Its size is under the root of their count."""
    if abs(centred := dr_grpo(reward, others)) < MIN_ADVANTAGE:
        return 0.0
    return centred / (stdev([reward, *others]) + MIN_DEVIATION)


ESTIMATORS: dict[str, Estimator] = {"rloo": rloo, "grpo": grpo, "dr_grpo": dr_grpo}
