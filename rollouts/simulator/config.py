"""A simulation's settings. Keys that a run's config also has mean the same here."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from rollouts.config.values import Seed
from rollouts.scheduler.config import Count, Positive, ScheduleConfig
from rollouts.simulator.costs import Cluster, Costs, Gpu, Model


class SimulatedEngineConfig(Struct, frozen=True, kw_only=True):
    count: Annotated[int, Meta(ge=1, le=100_000)] = 8
    max_batch: Positive = 256
    leaves: bool = True


class SimulatedKvConfig(Struct, frozen=True, kw_only=True):
    across_updates: Literal["keep", "recompute"] = "keep"
    max_age: Count | None = None
    device_bytes: Positive | None = None
    host_bytes: Count | None = None
    disk_bytes: Count | None = None


class SimulationConfig(Struct, frozen=True, kw_only=True):
    seed: Seed = 0
    updates: Positive = 200
    schedule: ScheduleConfig
    engine: SimulatedEngineConfig = SimulatedEngineConfig()
    kv: SimulatedKvConfig = SimulatedKvConfig()
    gpu: Gpu
    model: Model
    cluster: Cluster = Cluster()
    costs: Costs | None = None
    """Overrides for costs that are derived from the three tables above, or fitted to a run."""
