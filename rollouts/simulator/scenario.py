"""All the inputs of a simulated run, apart from its policy."""

from dataclasses import dataclass

from rollouts.scheduler.config import SchedulerSpec
from rollouts.simulator.costs import Costs
from rollouts.simulator.workload import Workload


@dataclass(frozen=True, kw_only=True)
class Scenario:
    spec: SchedulerSpec
    workloads: tuple[Workload, ...]
    """One for each source."""
    costs: Costs
    engines: int
    max_batch: int
    engines_leave: bool
    kv_lifetime: int
    seed: int
