"""From a correct kernel's timings to its reward."""

from math import log
from typing import NamedTuple

LEAST_HEADROOM = 1.5
"""Full reward takes this speed over the expert's, or near the roofline it would hang on noise."""


class Timings(NamedTuple):
    kernel_s: float
    expert_s: float
    roofline_s: float
    """The longer of moving its arrays once, and doing its arithmetic at the peak rate."""


def reward_of(timings: Timings) -> float:
    """Up to the expert it is half the ratio of speeds. From there it rises with the logarithm."""
    speed = timings.expert_s / timings.kernel_s
    if speed <= 1:
        return speed / 2
    headroom = max(LEAST_HEADROOM, timings.expert_s / timings.roofline_s)
    return min(1.0, (1 + log(speed) / log(headroom)) / 2)
