"""From a correct kernel's timings to its reward."""

from math import log
from typing import NamedTuple

LEAST_HEADROOM = 1.5
"""The least speedup over the expert for full reward. Near the roofline, less would be noise."""


class Timings(NamedTuple):
    kernel_s: float
    expert_s: float
    roofline_s: float
    """The longer of moving its arrays once, and doing its arithmetic at the peak rate."""


def reward_of(timings: Timings) -> float:
    """Half the speed ratio up to the expert's speed, then rising logarithmically from 0.5 to 1."""
    speed = timings.expert_s / timings.kernel_s
    if speed <= 1:
        return speed / 2
    headroom = max(LEAST_HEADROOM, timings.expert_s / timings.roofline_s)
    return min(1.0, (1 + log(speed) / log(headroom)) / 2)
