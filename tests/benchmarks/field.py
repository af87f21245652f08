"""Simulated: `rollover`, untuned, against other policies, each at its best concurrency.

    python -m tests.benchmarks.field WORKLOAD [--against NAME,NAME] [KEY=VALUE]...

`split` is `rollover` itself at its best fixed concurrency, so its ratio measures admission.
"""

import argparse
from functools import partial
from multiprocessing import Pool

from rollouts.simulator.policies import BASELINES, simulate
from rollouts.simulator.setup import load_scenario


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("workload")
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--against", default=",".join([*BASELINES, "k3", "sync"]))
    options = parser.parse_intermixed_args()
    scenario = load_scenario(options.workload, None, ["schedule.release_age=4", *options.settings])
    print("| policy | goodput | trained | batch | dropped | length bias | running | ratio |")
    with Pool() as pool:
        ours = None
        for each in pool.imap(
            partial(simulate, scenario), ["rollover", *options.against.split(",")]
        ):
            ours = ours or each
            print(
                f"| {each.policy} | {each.goodput:,.0f} | {each.trained_tokens_per_s:,.0f} "
                f"| {each.mean_batch:.0f} | {each.dropped_share:.0%} | {each.length_bias:.3f} "
                f"| {each.mean_running:,.0f} | {ours.goodput / each.goodput:.3f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
