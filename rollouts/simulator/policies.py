"""Simulates a scenario under a policy or a baseline, chosen by name."""

from dataclasses import replace
from pathlib import Path

from msgspec import structs

from rollouts.base.errors import InputError
from rollouts.config.ranking import load_ranking
from rollouts.simulator.baselines import TUNED, seer
from rollouts.simulator.saved import SimulationWriter, require_empty_dir, save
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
    """`name` defaults to the scenario's own policy. With `run_dir`, the run is saved there."""
    schedule = scenario.spec.schedule
    name = name or schedule.policy
    if name not in POLICIES + BASELINES:
        raise InputError(f"--policy {name}: use one of: {', '.join(POLICIES + BASELINES)}.")
    if run_dir:
        require_empty_dir(run_dir)
    tuning = {}
    if name in TUNED:
        best, policy = tune(scenario, name, watch)
        if not run_dir:
            return best
        tuning = best.tuning
    elif name == "seer":
        policy = seer(schedule)
    else:
        spec = structs.replace(scenario.spec, schedule=structs.replace(schedule, policy=name))
        scenario = replace(scenario, spec=spec)
        policy = SimulatedPolicy(name=name, ranking=load_ranking(schedule.ranking))

    def run(writer: SimulationWriter | None = None) -> SimulationResult:
        result = Simulation(scenario, policy, writer).run(watch(name))
        return structs.replace(result, tuning=tuning)

    return save(run_dir, [each.name for each in scenario.workloads], run) if run_dir else run()
