"""Everything that the scheduler's decisions depend on, besides its events."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Positive = Annotated[int, Meta(ge=1)]
Count = Annotated[int, Meta(ge=0)]


class ScheduleConfig(Struct, frozen=True, kw_only=True):
    policy: Literal["rollover", "k3", "sync"] = "rollover"
    groups_per_update: Positive = 4
    group_size: Positive = 4
    release_age: Count | None = None
    overdue: Literal["split", "hold", "wait", "drop"] = "split"
    max_staleness: Count | None = None
    placement: Literal["colocated", "disaggregated"] = "colocated"
    pause_fraction: Annotated[float, Meta(gt=0, le=1)] = 0.5
    ranking: str | None = None
    refill: bool = False

    @property
    def batch_size(self) -> int:
        return self.groups_per_update * self.group_size

    @property
    def overdue_age(self) -> int:
        """`release_age`, with its default filled in."""
        if self.release_age is not None:
            return self.release_age
        return 4 if self.max_staleness is None else self.max_staleness

    def kv_lifetime(self, across_updates: str, max_age: int | None) -> int:
        """For how many versions KV is used, counting the one that computed it."""
        if across_updates == "recompute":
            return 1
        return max(1, self.overdue_age if max_age is None else max_age)

    def oldest_trainable(self, version: int) -> int:
        """The oldest version whose tokens are in the loss of an update from `version`."""
        return 0 if self.max_staleness is None else version - self.max_staleness


class CurriculumConfig(Struct, frozen=True, kw_only=True):
    enabled: bool = False
    pass_reward: Annotated[float, Meta(ge=-1e18, le=1e18)] = 0.5


class EvalConfig(Struct, frozen=True, kw_only=True):
    every: Positive = 10
    samples: Positive = 1
    max_wait_s: Annotated[float, Meta(ge=0, le=1e9)] = 3600.0
    temperature: Annotated[float, Meta(ge=0, le=1e18)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None


class SourceSpec(Struct, frozen=True, kw_only=True):
    weight: float = 1.0
    tasks: int | None = None
    """How many tasks the source has before it repeats. None if it never repeats."""
    eval: bool = False
    distilled: bool = False
    """Whether a teacher gives per-token advantages, so that no trajectory waits for siblings."""
    judged: bool = False
    """Whether rewards come from comparing a whole group, which is then held and never overdue."""


class SchedulerSpec(Struct, frozen=True, kw_only=True):
    schedule: ScheduleConfig
    updates: int
    retries: int = 2
    sources: tuple[SourceSpec, ...] = (SourceSpec(),)
    curriculum: CurriculumConfig = CurriculumConfig()
    eval: EvalConfig = EvalConfig()
    advantage: str = "rloo"
    """A built-in estimator, or the name of the one that the scheduler is given."""
    train_zero_advantage: bool = False
    """Whether the loss has a term that remains when the advantage is zero."""
    evaluating_per_engine: int = 0
    """An evaluation keeps at least this many trajectories running for each engine."""
