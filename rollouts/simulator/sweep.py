"""Finds the concurrency at which a baseline has its best goodput."""

from collections.abc import Callable
from functools import cache

from msgspec.structs import replace

from rollouts.scheduler.admission import Admission
from rollouts.scheduler.config import ScheduleConfig
from rollouts.scheduler.policies import Rollover
from rollouts.simulator.baselines import TUNED
from rollouts.simulator.scenario import Scenario
from rollouts.simulator.score import SimulationResult
from rollouts.simulator.simulation import SimulatedPolicy, Simulation

MAX_BATCH_GROWTH = 1.1
"""Limits a baseline's mean batch, relative to `rollover`'s: large ones make tokens younger."""
STEPS_PER_DOUBLING = 4
FIRST_STEP, STEPS = 4, range(-12, 25)
"""The concurrencies to search: from an eighth of a batch to 64 batches, starting at two."""

_Merit = tuple[float, float]
Watch = Callable[[str], Callable[[], None]]
"""Given a run's label, returns what to call at each of its updates."""


def tune(scenario: Scenario, name: str, watch: Watch) -> tuple[SimulationResult, SimulatedPolicy]:
    """Returns the baseline's best result, and a fresh policy that would reproduce it."""
    policy = Rollover(scenario.spec.schedule, Admission.of(scenario.spec.schedule))
    ours = Simulation(scenario, SimulatedPolicy(name="rollover", policy=policy)).run(
        watch("rollover")
    )
    largest_batch = MAX_BATCH_GROWTH * ours.mean_batch

    def merit(result: SimulationResult) -> _Merit:
        return min(0.0, largest_batch - result.mean_batch), result.goodput

    results = [(_climb(scenario, variant, merit, watch), variant) for variant in TUNED[name]]
    best, variant = max(results, key=lambda each: merit(each[0]))
    return best, variant(scenario.spec.schedule, best.tuning["concurrency"])


def _climb(
    scenario: Scenario,
    variant: Callable[[ScheduleConfig, int], SimulatedPolicy],
    merit_of: Callable[[SimulationResult], _Merit],
    watch: Watch,
) -> SimulationResult:
    """Searches each way in coarse steps until two in a row gain nothing, then in fine steps."""
    schedule = scenario.spec.schedule

    @cache
    def run(groups: int) -> SimulationResult:
        limit = groups * schedule.group_size
        candidate = variant(schedule, limit)
        result = Simulation(scenario, candidate).run(watch(f"{candidate.name} at {limit:,}"))
        return replace(result, tuning={"concurrency": limit, "sync_every": candidate.sync_every})

    def at(step: int) -> SimulationResult:
        return run(max(1, round(schedule.groups_per_update * 2 ** (step / STEPS_PER_DOUBLING))))

    def merit(step: int) -> _Merit:
        return merit_of(at(step))

    best = FIRST_STEP
    for stride in (2, -2):
        step = best + stride
        while step in STEPS and abs(step - best) <= 2 * abs(stride):
            best = max(best, step, key=merit)
            step += stride
    return at(max((best, best - 1, best + 1), key=merit))
