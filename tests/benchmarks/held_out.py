"""What RL adds to the demo's cold start, on synthesized tasks about concepts that are held out.

    python -m tests.benchmarks.held_out FOLDER [--seeds 0 1 2] [--minutes 20] [KEY=VALUE]...

Every seed starts from one cold start and trains until its time is up. Every model is given the same
held-out tasks. Runs that are in FOLDER already are not made again.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import fmean, stdev

from rollouts.runs import read_trajectories
from tests import tiny
from tests.benchmarks.running import rollover

CONFIG = """
sampling.max_turn_tokens = 12
tasks = [{ graph = "graph", held_out = 0.25, mix.types.navigate = 1 }]
"""
COLD_START = ["updates=0", "cold_start={steps = 6, batch_size = 6, learning_rate = 1e-4}"]
TRAINING = [
    "updates=100000",
    "sampling.max_turns=2",
    "tasks.0.mix.hops={1 = 3, 2 = 4}",
    "schedule={groups_per_update = 24, group_size = 4, release_age = 2}",
    "train={learning_rate = 2e-5, micro_batch_tokens = 1024, keep_checkpoints = 1}",
]
EXAM = ["seed=1000", "tasks.0.eval=true", "tasks.0.count=300", "eval.samples=2"]
STOPPING_S = 15


def exam(folder, name, version):
    """The mean reward on each task."""
    model, run_dir = f"model.name=./{name}/checkpoints/v{version}", folder / f"{name}-exam"
    rollover("collect", folder / "run.toml", run_dir, model, *EXAM)
    rewards = defaultdict(list)
    for each in read_trajectories(run_dir):
        rewards[each.group_id].append(each.reward)
    return {task: fmean(each) for task, each in rewards.items()}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--minutes", type=float, default=20)
    options = parser.parse_args()
    folder, config = options.folder, options.folder / "run.toml"
    if not config.exists():
        folder.mkdir(parents=True)
        tiny.save_graph(folder / "graph")
        config.write_text(CONFIG)
    rollover("run", config, folder / "cold", *COLD_START)
    before = exam(folder, "cold", 0)
    print(f"cold start: {fmean(before.values()):.3f}", flush=True)
    for seed in options.seeds:
        settings = [f"seed={seed}", "model.name=./cold/checkpoints/v0", *TRAINING]
        settings += options.settings
        seconds = 60 * options.minutes - STOPPING_S
        status = rollover("run", config, folder / f"seed-{seed}", *settings, seconds=seconds)
        after = exam(folder, f"seed-{seed}", status["version"])
        gains = [after[task] - before[task] for task in before]
        print(
            f"seed {seed}: {fmean(after.values()):.3f}, a gain of {fmean(gains):+.3f} (standard "
            f"error {stdev(gains) / len(gains) ** 0.5:.3f}), after {status['version']} updates "
            f"in {status['elapsed_s'] / 60:.1f} minutes",
            flush=True,
        )


if __name__ == "__main__":
    main()
