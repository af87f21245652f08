"""Which source the next task comes from, so that the trainer gets the stated mix.

A slow source always has more work in flight than a fast one. Admitting by weight alone would
leave it that far behind at the trainer for good, so each source is admitted ahead by as much as it
usually has in flight.
"""

from collections.abc import Mapping

from msgspec import Struct

from rollouts.scheduler.curriculum import TaskRecord

LEAD_SMOOTHING = 0.3
"""The smoothing of `lead` per update. Without it, sources would be admitted one at a time."""


class Source(Struct):
    weight: float
    is_distilled: bool = False
    cursor: int = 0
    """The number of its next task."""
    admitted: int = 0
    """How many trajectories were admitted, counted when their task is requested."""
    lead: float = 0.0
    rewarded: int = 0
    mean_reward: float = 0.0
    has_new_reward: bool = False
    """Whether the reward code has changed. `rewarded` and `mean_reward` restart at a change."""
    tasks: dict[str, TaskRecord] | None = None
    """The curriculum's record of each task. None without a curriculum."""

    def record(self, reward: float) -> None:
        self.rewarded += 1
        self.mean_reward += (reward - self.mean_reward) / self.rewarded

    def update_lead(self, in_flight: int) -> None:
        self.lead += LEAD_SMOOTHING * (in_flight - self.lead)


def next_source(sources: Mapping[int, Source], group_size: int) -> int:
    """The source furthest behind its weight, so that even a short run has the stated mix."""

    def progress(number: int) -> float:
        source = sources[number]
        return (source.admitted - source.lead + group_size / 2) / source.weight

    return min(sources, key=progress)
