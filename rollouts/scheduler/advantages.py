"""The RLOO (leave-one-out) baseline, over a set of rewards that was frozen beforehand."""

from collections.abc import Mapping
from statistics import fmean

MIN_ADVANTAGE = 1e-9
"""A smaller absolute advantage is rounding error. It counts as zero, and is not trained on."""


def baseline(member: int, frozen: Mapping[int, float], prior: float) -> float:
    """The mean of the frozen rewards other than `member`'s, or `prior` where there is none.

    `member` need not be in `frozen`: a straggler is compared with those that finished in time.
    """
    others = [reward for other, reward in frozen.items() if other != member]
    return fmean(others) if others else prior
