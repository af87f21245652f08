"""Real runs of a workload, scaled down, under each policy; then each run predicts the others.

    python -m tests.benchmarks.real EPISODES.jsonl FOLDER [--token-factor 64] [--wait-factor 110]

Ray, the engine, the trainer and the waits are real. The model is a small Llama with random weights.
"""

import argparse
import json
import subprocess
import sys
from math import ceil
from pathlib import Path

import torch

from rollouts.simulator.policies import POLICIES, simulate
from rollouts.simulator.setup import load_scenario
from rollouts.simulator.workload import read_workload
from rollouts.store.reader import read_run
from rollouts.store.records import Timings
from rollouts.store.run_dir import RunDir
from tests import tiny

CONFIG = """
updates = {updates}
model.name = "./model"
sampling = {{ max_turn_tokens = 100000, max_tokens = 100000, max_turns = 100000 }}
schedule = {{ groups_per_update = 8, group_size = 4, release_age = 4 }}
train.learning_rate = 1e-6
engine.threads = 1
tasks = [{{ file = "tasks.jsonl", env = "{here}/episode_env.py:Reenactment" }}]
"""
SIZES = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "head_dim": 16}


def prepare(options):
    folder = options.folder
    tiny.save_model(folder / "model", initializer_range=0.5, max_position_embeddings=32768, **SIZES)
    model = tiny.load(folder / "model")
    with torch.no_grad():  # far below the other logits, so that turns have their full length
        model.lm_head.weight[tiny.END] = 0
    model.save_pretrained(folder / "model")
    write_tasks(options.workload, folder, options.token_factor, options.wait_factor)
    here = Path(__file__).resolve().parent
    (folder / "run.toml").write_text(CONFIG.format(updates=options.updates, here=here))


def write_tasks(workload, folder, token_factor, wait_factor):
    def scaled(turn):
        return {
            "output_tokens": max(1, round(turn.output_tokens / token_factor)),
            "observation_tokens": round(turn.observation_tokens / token_factor),
            "tool_seconds": turn.tool_seconds / wait_factor,
        }

    rows = [
        {
            "id": group[0].group,
            "prompt_tokens": ceil(group[0].prompt_tokens / token_factor),
            "episodes": [list(map(scaled, episode.turns)) for episode in group],
        }
        for group in read_workload(workload).groups
    ]
    (folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))


def run(folder, policy):
    command = [sys.executable, "-m", "launch", "run", folder / "run.toml"]
    command += ["--run-dir", folder / policy, "--set", f"schedule.policy={policy}"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    with read_run(RunDir(folder / policy)) as view:
        status, updates, timings = view.status(), view.updates(), view.meta("timings", Timings)
    seconds = updates[-1].elapsed_s - status.setup_s
    working = timings.load_s + sum(update.train_s for update in updates)
    working += sum(steps.total_s for steps in timings.steps.values())
    trained = sum(update.sampled_tokens for update in updates) / seconds
    batch = sum(len(update.trajectories) for update in updates) / len(updates)
    print(
        f"{policy}: goodput {status.goodput:.0f}, trained {trained:.0f} tokens/s, mean batch "
        f"{batch:.1f}, {seconds:.0f} s, of which {1 - working / seconds:.0%} waiting",
        flush=True,
    )
    return status.goodput


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("workload", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--token-factor", type=float, default=64)
    parser.add_argument("--wait-factor", type=float, default=110)
    parser.add_argument("--updates", type=int, default=24)
    options = parser.parse_args()
    prepare(options)
    real = {policy: run(options.folder, policy) for policy in POLICIES}
    print(*(f"rollover / {each}: {real['rollover'] / real[each]:.2f}x" for each in POLICIES[1:]))
    for recorded in POLICIES:
        scenario = load_scenario(str(options.folder / recorded))
        errors = {name: simulate(scenario, name).goodput / real[name] - 1 for name in POLICIES}
        print(f"calibrated on {recorded}:", *(f"{n} {e:+.1%}" for n, e in errors.items()))


if __name__ == "__main__":
    main()
