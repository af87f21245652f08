"""`rollover simulate`. Every command loads this module, so it imports the rest only as it runs."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from itertools import count
from pathlib import Path


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--workload",
        required=True,
        help="a JSONL file of episodes, a run's directory, or reasoning:moonlight, "
        "reasoning:qwen2-vl or reasoning:kimi-k2",
    )
    add(
        "--policy",
        metavar="NAME",
        help="rollover, k3 or sync; or a baseline at its best concurrency: slime, verl, areal, "
        "prime-rl, seer, split, hold, wait or drop",
    )
    add("--config", type=Path, metavar="FILE.toml", help="settings and hardware")
    add("--run-dir", type=Path, metavar="DIR", help="keep it here, for `rollover report`")


def run(flags: Namespace) -> None:

    from rollouts.analysis.progress import Progress
    from rollouts.analysis.simulate.text import result_lines
    from rollouts.base.terminal import json_text, labelled
    from rollouts.simulator.policies import simulate
    from rollouts.simulator.setup import load_scenario

    scenario = load_scenario(flags.workload, flags.config, flags.set)

    def watch(label: str) -> Callable[[], None]:
        updates, total = count(1), scenario.spec.updates
        return lambda: progress.count(f"simulating {label}, updates", next(updates), total)

    with Progress(stderr=True) as progress:
        result = simulate(scenario, flags.policy, watch, flags.run_dir)
    print(json_text(result) if flags.json else labelled(result_lines(result)))
