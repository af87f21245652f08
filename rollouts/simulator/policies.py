"""Simulates a scenario under a policy or a baseline, chosen by name."""

from dataclasses import replace
from pathlib import Path

from msgspec import structs

from rollouts.base.errors import InputError
from rollouts.config.ranking import load_ranking
from rollouts.simulator.baselines import TUNED, seer
from rollouts.simulator.saved import SimulationWriter, check_room, keep
from rollouts.simulator.scenario import Scenario
from rollouts.simulator.score import SimulationResult
from rollouts.simulator.simulation import SimulatedPolicy, Simulation
from rollouts.simulator.sweep import Watch, tune

POLICIES = ("rollover", "k3", "sync")
BASELINES = (*TUNED, "seer")


def simulate(
    scenario: Scenario,
    name: str | None = None,
    watch: Watch = lambda label: lambda: None,
    run_dir: Path | None = None,
) -> SimulationResult:
    """With no name, under the scenario's own policy. With `run_dir`, it is kept there."""
    schedule = scenario.spec.schedule
    name = name or schedule.policy
    if name not in POLICIES + BASELINES:
        raise InputError(f"--policy {name}: use one of: {', '.join(POLICIES + BASELINES)}.")
    if run_dir:
        check_room(run_dir)
    tuning = {}
    if name in TUNED:
        best, contender = tune(scenario, name, watch)
        if not run_dir:
            return best
        tuning = best.tuning
    elif name == "seer":
        contender = seer(schedule)
    else:
        spec = structs.replace(scenario.spec, schedule=structs.replace(schedule, policy=name))
        scenario = replace(scenario, spec=spec)
        contender = SimulatedPolicy(name=name, ranking=load_ranking(schedule.ranking))

    def run(keeper: SimulationWriter | None = None) -> SimulationResult:
        result = Simulation(scenario, contender, keeper).run(watch(name))
        return structs.replace(result, tuning=tuning)

    return keep(run_dir, [each.name for each in scenario.workloads], run) if run_dir else run()
