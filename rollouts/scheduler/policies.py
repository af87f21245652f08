"""The policies: how much to admit, when an update is due, and what it takes.

A policy is a struct, so that a snapshot holds its state.
"""

from math import ceil
from typing import Protocol

from msgspec import Struct

from rollouts.scheduler.admission import Admission
from rollouts.scheduler.batches import PendingBatch
from rollouts.scheduler.commands import Emit
from rollouts.scheduler.config import ScheduleConfig
from rollouts.scheduler.events import EngineReported
from rollouts.scheduler.fleet import EngineState
from rollouts.scheduler.ranking import Ranking, by_admission
from rollouts.scheduler.work import Work


class Policy(Protocol):
    def samples_while_training(self) -> bool: ...

    def ranking(self) -> Ranking: ...

    def concurrency(self) -> int:
        """The target number of running trajectories."""

    def observe(self, engine: EngineState, report: EngineReported) -> None:
        """Takes in an engine's report. `engine.report` is still the previous one."""

    def groups_to_admit(self, work: Work, version: int) -> int: ...

    def awaited(self, work: Work) -> int:
        """The fewest trajectories that must still end, or be released, before an update."""

    def next_batch(self, work: Work, version: int, emit: Emit) -> PendingBatch | None:
        """What to train now, if an update is due."""


def choose_policy(config: ScheduleConfig) -> Policy:
    if config.policy == "sync" or config.max_staleness == 0:
        return Barrier(config, fraction=1.0)
    if config.policy == "k3":
        return Barrier(config, config.pause_fraction)
    return Rollover(config, Admission.of(config))


class Barrier(Struct):
    """`k3` and `sync`: fill up to a batch, and pause once a fraction of that work has ended.

    Only whole groups are trained. `sync` uses the fraction 1, so it has no partial rollouts.
    """

    config: ScheduleConfig
    fraction: float
    pause_at: int | None = None
    """The value of `_ended` at which to pause. None between iterations."""
    refilled: int = 0
    """How many of `Work.flat_groups` have had another admitted in their place."""

    def samples_while_training(self) -> bool:
        return False

    def ranking(self) -> Ranking:
        return by_admission

    def concurrency(self) -> int:
        return self.config.batch_size

    def observe(self, engine: EngineState, report: EngineReported) -> None:
        pass

    def groups_to_admit(self, work: Work, version: int) -> int:
        groups = max(0, self.config.batch_size - work.active) // self.config.group_size
        owed = work.flat_groups - self.refilled
        if self.pause_at is not None and (work.active or work.ready or owed):
            self.refilled += min(owed, groups)
            return min(owed, groups)
        self.refilled = work.flat_groups
        active = work.active + groups * self.config.group_size
        # Rounded first, because 0.28 * 25 is a little over 7 in floating point.
        self.pause_at = self._ended(work) + ceil(round(self.fraction * active, 9))
        return groups

    def awaited(self, work: Work) -> int:
        return max(1, (self.pause_at or 0) - self._ended(work))

    def next_batch(self, work: Work, version: int, emit: Emit) -> PendingBatch | None:
        if self.pause_at is None or self._ended(work) < self.pause_at or not work.ready:
            return None
        self.pause_at = None
        reason = f"{self.fraction:.0%} of the iteration's trajectories have ended"
        return PendingBatch(version, work.take(len(work.ready)), reason)

    def _ended(self, work: Work) -> int:
        return work.ended - self.config.group_size * work.flat_groups


class Rollover(Struct):
    """Update as soon as a batch is ready, and deal with overdue groups as it starts."""

    config: ScheduleConfig
    admission: Admission

    def samples_while_training(self) -> bool:
        return self.config.placement == "disaggregated"

    def ranking(self) -> Ranking:
        return by_admission

    def concurrency(self) -> int:
        return round(self.admission.limit)

    def observe(self, engine: EngineState, report: EngineReported) -> None:
        self.admission.observe(engine, report)

    def groups_to_admit(self, work: Work, version: int) -> int:
        return self.admission.places(work, self.config) // self.config.group_size

    def awaited(self, work: Work) -> int:
        return max(0, self.config.batch_size - len(work.ready))

    def next_batch(self, work: Work, version: int, emit: Emit) -> PendingBatch | None:
        config = self.config
        cutoff = version - config.overdue_age
        if len(work.ready) < config.batch_size:
            return None
        if config.overdue == "wait" and work.has_overdue(cutoff):
            return None
        backlog = len(work.ready) - config.batch_size
        if config.overdue == "split":
            for group in work.overdue(cutoff):
                work.split(group, emit)
        elif config.overdue == "drop":
            for group in work.overdue(cutoff):
                members = group.held + work.running_in(group)
                self.admission.count_dropped(sum(member.tokens for member in members))
                work.drop(group, emit)
        batch = PendingBatch(version, work.take(config.batch_size, cutoff), "a batch is ready")
        self.admission.adjust(batch, backlog, config, emit)
        return batch
