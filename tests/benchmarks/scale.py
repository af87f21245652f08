"""Simulates 2,000 engines until a million trajectories are trained, and watches its own memory.

python -m tests.benchmarks.scale EPISODES.jsonl
"""

import sys
import time
from itertools import count

import psutil

from rollouts.simulator.policies import simulate
from rollouts.simulator.setup import load_scenario

SETTINGS = ["engine.count=2000", "schedule.groups_per_update=5000", "updates=50"]


def main(workload):
    began, process, updates = time.monotonic(), psutil.Process(), count(1)

    def show():
        if (update := next(updates)) % 5 == 0:
            rss_mb, seconds = process.memory_info().rss / 1e6, time.monotonic() - began
            print(f"update {update}: {rss_mb:,.0f} MB after {seconds:,.0f} s", flush=True)

    print(simulate(load_scenario(workload, None, SETTINGS), watch=lambda label: show))


if __name__ == "__main__":
    main(*sys.argv[1:])
