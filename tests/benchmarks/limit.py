"""Whether the stage that `status` names is the one worth speeding up. It is simulated.

    python -m tests.benchmarks.limit EPISODES.jsonl

A stage's true share is the part of a cut in its times that shows in the time for a timely token.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from rollouts.simulator.policies import simulate
from rollouts.simulator.saved import read_saved
from rollouts.simulator.setup import load_scenario
from rollouts.simulator.workload import Workload
from rollouts.store.run_dir import RunDir

CUT = 0.3
CASES = [("sync", 8), ("rollover", 2), ("rollover", 8), ("rollover", 32)]


def quicker(record, *prefixes):
    names = [e for e in record.__struct_fields__ if e.startswith(prefixes) and "tokens" not in e]
    return structs.replace(record, **{e: getattr(record, e) * (1 - CUT) for e in names})


def estimated_and_true(scenario, policy):
    with tempfile.TemporaryDirectory() as folder:
        goodput = simulate(scenario, policy, run_dir=Path(folder)).goodput
        estimated = read_saved(RunDir(Path(folder))).pace.whole.shares
    episodes = [
        structs.replace(quicker(e, "setup"), turns=tuple(quicker(turn, "tool") for turn in e.turns))
        for group in scenario.workloads[0].groups
        for e in group
    ]
    changes = {
        "environments": {"workloads": (Workload("quicker", episodes),)},
        "sampling": {"costs": quicker(scenario.costs, "step", "prefill", "host", "disk")},
        "training": {"costs": quicker(scenario.costs, "train")},
    }
    results = {stage: simulate(replace(scenario, **e), policy) for stage, e in changes.items()}
    return estimated, {stage: (1 - goodput / e.goodput) / CUT for stage, e in results.items()}


if __name__ == "__main__":
    for policy, engines in CASES:
        scenario = load_scenario(sys.argv[1], None, ["updates=40", f"engine.count={engines}"])
        estimated, true = estimated_and_true(scenario, policy)
        figures = (f"{stage} {estimated[stage]:.0%} ({true[stage]:.0%})" for stage in true)
        print(f"{policy} on {engines} engines: {', '.join(figures)}", flush=True)
