"""Simulated: what each ranking signal adds to goodput, against the order of admission alone.

    python -m tests.benchmarks.ranking EPISODES.jsonl

Each signal orders the carried work, which stays ahead of fresh work. A figure is the mean of three
seeds.
"""

import sys
from itertools import product
from math import inf
from multiprocessing import Pool
from statistics import fmean

from rollouts.simulator.setup import load_scenario
from rollouts.simulator.simulation import SimulatedPolicy, Simulation

SIGNALS = {
    "fewest versions left, stragglers last": lambda s: (s.split, s.overdue_at or 0),
    "most predicted work left": lambda s: (s.sampled_tokens - (s.longest_sibling_tokens or inf),),
    "least predicted work left": lambda s: ((s.longest_sibling_tokens or inf) - s.sampled_tokens,),
    "last member of its group": lambda s: (s.running_in_group > 1,),
    "dearest KV to bring back": lambda s: (-s.context_tokens,),
    "cheapest KV to bring back": lambda s: (s.context_tokens,),
}
RANKINGS = {
    "order of admission": None,
    "no ranking": lambda s: (),
    **{
        name: lambda s, signal=signal: (s.carried_from is None, *signal(s), s.group)
        for name, signal in SIGNALS.items()
    },
}
CASES = {
    "default": (None, []),
    "half the engines": (None, ["engine.count=4"]),
    "8 places in a batch": (None, ["engine.max_batch=8"]),
    "reasoning": ("reasoning:moonlight", []),
}
SEEDS = range(3)


def goodput(job):
    name, (workload, settings), seed = job
    scenario = load_scenario(
        workload or sys.argv[1], None, ["updates=60", f"seed={seed}", *settings]
    )
    return Simulation(scenario, SimulatedPolicy(name=name, ranking=RANKINGS[name])).run().goodput


def main():
    print("| ranking |", " | ".join(CASES), "|")
    with Pool() as pool:
        results, base = pool.imap(goodput, product(RANKINGS, CASES.values(), SEEDS)), None
        for name in RANKINGS:
            means = [fmean(next(results) for _ in SEEDS) for _ in CASES]
            base = base or means
            changes = (f"{mean / first - 1:+.1%}" for mean, first in zip(means, base, strict=True))
            print(f"| {name} |", " | ".join(changes), "|", flush=True)


if __name__ == "__main__":
    main()
