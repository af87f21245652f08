"""Policies to measure against. None of them can be chosen for a real run.

Five are our models of other systems' scheduling rules, not measurements of their code. They get
Rollover's engines, KV tiers and placement, and train the oldest finished work first. The other four
are `rollover` itself, with each value of `overdue`, at a fixed concurrency.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from rollouts.scheduler.admission import Admission
from rollouts.scheduler.batches import PendingBatch
from rollouts.scheduler.commands import Emit, Rank
from rollouts.scheduler.config import ScheduleConfig
from rollouts.scheduler.events import EngineReported
from rollouts.scheduler.fleet import EngineState
from rollouts.scheduler.ledger import Outcome
from rollouts.scheduler.policies import Barrier, Rollover
from rollouts.scheduler.ranking import Ranking, Standing, by_admission
from rollouts.scheduler.work import Work
from rollouts.simulator.simulation import SimulatedPolicy

DEFAULT_DROP_AGE = 8
"""The age past which verl and prime-rl drop work, unless the config sets an age bound."""
_FOR_EVER = 10**9


def _drop_age(config: ScheduleConfig) -> int:
    unset = config.release_age is None and config.max_staleness is None
    return DEFAULT_DROP_AGE if unset else config.overdue_age


@dataclass
class Slime:
    """Keeps a fixed number of groups in flight, and trains on complete groups of any age."""

    config: ScheduleConfig
    limit: int

    def samples_while_training(self) -> bool:
        return False

    def ranking(self) -> Ranking:
        return by_admission

    def concurrency(self) -> int:
        return self.limit

    def observe(self, engine: EngineState, report: EngineReported) -> None:
        pass

    def groups_to_admit(self, work: Work, version: int) -> int:
        drawing = work.active - len(work.running)
        return (self.limit - drawing) // self.config.group_size - len(work.groups)

    def awaited(self, work: Work) -> int:
        return max(0, self.config.batch_size - len(work.ready))

    def next_batch(self, work: Work, version: int, emit: Emit) -> PendingBatch | None:
        if len(work.ready) < self.config.batch_size:
            return None
        return PendingBatch(
            version, work.take(self.config.batch_size), "a batch of groups is whole"
        )


@dataclass
class _Asynchronous(Slime):
    def samples_while_training(self) -> bool:
        return self.config.placement == "disaggregated"

    def _drop_stale(self, work: Work, version: int, emit: Emit) -> None:
        for stale in work.take(0, version - _drop_age(self.config) - 1):
            work.settle(stale, Outcome.DROPPED, "it is past the bound", emit)


@dataclass
class Areal(_Asynchronous):
    """Limits admission by the staleness bound, though a straggler can still exceed the bound."""

    def groups_to_admit(self, work: Work, version: int) -> int:
        config = self.config
        ahead = (config.overdue_age + version + 1) * config.batch_size - work.active - work.ended
        return min(ahead // config.group_size, super().groups_to_admit(work, version))


@dataclass
class Verl(_Asynchronous):
    """Allows `limit` trajectories per weight sync, leftovers included, and drops stale ones."""

    sync_every: int = 1
    _synced: int = -1
    _budget: int = 0

    def groups_to_admit(self, work: Work, version: int) -> int:
        idle = not work.active and len(work.ready) < self.config.batch_size
        if version // self.sync_every != self._synced or idle:  # idle if too much was dropped
            self._synced = version // self.sync_every
            left_over = work.ledger.pending + work.active - len(work.running)
            self._budget = max(self.limit - left_over, self.config.group_size if idle else 0)
        groups = self._budget // self.config.group_size
        self._budget -= groups * self.config.group_size
        return groups

    def next_batch(self, work: Work, version: int, emit: Emit) -> PendingBatch | None:
        self._drop_stale(work, version, emit)
        return super().next_batch(work, version, emit)


@dataclass
class PrimeRl(_Asynchronous):
    """Adapts a cap on running episodes to KV use, up to `limit`, and cancels stale groups."""

    cap: float = field(init=False)
    _growing: bool = True
    _ended: int = 0
    _calm_until_s: float = 0.0

    def __post_init__(self) -> None:
        self.cap = self.limit

    def observe(self, engine: EngineState, report: EngineReported) -> None:
        if report.uptime_s < self._calm_until_s:
            return
        self._growing = report.kv_used < 0.6
        preempted = report.preemptions > engine.report.preemptions
        if preempted or report.kv_used > 0.8:
            self.cap = max(self.config.batch_size, self.cap * (0.8 if preempted else 0.7 / 0.8))
            self._calm_until_s = report.uptime_s + 6 * (report.uptime_s - engine.report.uptime_s)

    def groups_to_admit(self, work: Work, version: int) -> int:
        if self._growing:
            self.cap = min(self.limit, self.cap * 1.25 ** ((work.ended - self._ended) / self.cap))
        self._ended = work.ended
        backlog = max(0, len(work.ready) - self.config.batch_size)
        return (int(self.cap) - work.active - backlog) // self.config.group_size

    def next_batch(self, work: Work, version: int, emit: Emit) -> PendingBatch | None:
        self._drop_stale(work, version, emit)
        if batch := super().next_batch(work, version, emit):
            for group in work.overdue(version - _drop_age(self.config)):
                work.drop(group, emit)
        return batch


def probe_then_longest(standing: Standing) -> Rank:
    """Seer's ranking: first members, then longer groups. A group with none finished is longest."""
    if standing.place == 0:
        return (0, standing.sampled_tokens)
    return (1, -(standing.longest_sibling_tokens or _FOR_EVER))


def _fixed_rollover(overdue: str) -> Callable[[ScheduleConfig, int], SimulatedPolicy]:
    def make_policy(config: ScheduleConfig, limit: int) -> SimulatedPolicy:
        policy = Rollover(replace(config, overdue=overdue), Admission(limit, fixed=True))
        return SimulatedPolicy(name=overdue, policy=policy)

    return make_policy


def _verl(interval: int) -> Callable[[ScheduleConfig, int], SimulatedPolicy]:
    def make_policy(config: ScheduleConfig, limit: int) -> SimulatedPolicy:
        sync_every = min(interval, _drop_age(config) + 1)  # or all would be dropped between syncs
        policy = Verl(config, max(limit, config.batch_size) * sync_every, sync_every)
        return SimulatedPolicy(name="verl", policy=policy, kv_lifetime=1, sync_every=sync_every)

    return make_policy


def _slime(config: ScheduleConfig, limit: int) -> SimulatedPolicy:
    return SimulatedPolicy(name="slime", policy=Slime(config, limit), kv_lifetime=1)


def _areal(config: ScheduleConfig, limit: int) -> SimulatedPolicy:
    return SimulatedPolicy(name="areal", policy=Areal(config, limit), kv_lifetime=1)


def _prime_rl(config: ScheduleConfig, limit: int) -> SimulatedPolicy:
    return SimulatedPolicy(name="prime-rl", policy=PrimeRl(config, limit), kv_lifetime=_FOR_EVER)


def seer(config: ScheduleConfig) -> SimulatedPolicy:
    """Seer is synchronous, so it has no concurrency to tune."""
    return SimulatedPolicy(name="seer", policy=Barrier(config, 1.0), ranking=probe_then_longest)


TUNED: dict[str, list[Callable[[ScheduleConfig, int], SimulatedPolicy]]] = {
    "slime": [_slime],
    "verl": [_verl(interval=1), _verl(interval=4)],
    "areal": [_areal],
    "prime-rl": [_prime_rl],
    **{overdue: [_fixed_rollover(overdue)] for overdue in ("split", "hold", "wait", "drop")},
}
"""The variants of each tuned baseline, as functions from a schedule and a concurrency."""
