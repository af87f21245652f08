"""Whether each policy learns a strategy that is better, but slow, and how soon.

    python -m tests.benchmarks.slow_strategy FOLDER [--seeds 5] [--svg FILE]

A curve is the exact expected reward of each checkpoint, by enumeration. The rewards of a run's own
batches would flatter a policy that drops work. Runs that are in FOLDER already are not made again.
"""

import argparse
import json
from itertools import product
from pathlib import Path
from statistics import fmean, stdev

import torch
from transformers.utils import logging

from rollouts.models.chat import ChatFormat
from tests import tiny
from tests.benchmarks.curves import draw
from tests.benchmarks.running import HERE, rollover
from tests.benchmarks.slow_env import choice

CONFIG = """
model.name = "./model"
sampling.max_turn_tokens = 1
schedule = {{ groups_per_update = 8, group_size = 4 }}
train = {{ keep_checkpoints = "all", threads = 1 }}
engine.threads = 1
kv.device_bytes = 100_000_000
tasks = [{{ file = "{variant}.jsonl", env = "{here}/slow_env.py:Patience" }}]
"""
POLICIES = {
    "sync": ["schedule.policy=sync"],
    "drop": ["schedule.overdue=drop"],
    "default": [],
    "max_staleness": ["schedule.max_staleness=4"],
}
VARIANTS = ("early", "late")
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
LEARNED = 0.8
MIDWAY = 80
WORDS = tiny.tokenizer(TEMPLATE)
CHAT = ChatFormat(WORDS)
CHOICES = [choice(CHAT.action([token])) for token in range(tiny.VOCABULARY)]
QUICK, WAIT = ([n for n, e in enumerate(CHOICES) if e == name] for name in ("quick", "wait"))


@torch.no_grad()
def expected_reward(folder, variant):
    model, prompt = tiny.load(folder), CHAT.prompt(tiny.user("?"))
    first = model(torch.tensor([prompt])).logits[0, -1].softmax(-1)
    waited = torch.tensor(
        [[*prompt, token, *CHAT.follow_up(tiny.user("!"), token)] for token in WAIT]
    )
    right = model(waited).logits[:, -1].softmax(-1)[:, QUICK].sum(-1)
    after_waiting = 1.0 if variant == "early" else 0.6 + 0.4 * right
    return (0.6 * first[QUICK].sum() + (first[WAIT] * after_waiting).sum()).item()


def curve(options, variant, policy, seed):
    """Seconds and expected reward for each version, and the share of work that was dropped."""
    run_dir = options.folder / f"{variant}-{policy}-{seed}"
    settings = [f"seed={seed}", f"updates={options.updates}", *POLICIES[policy]]
    settings.append(f"train.learning_rate={options.learning_rate}")
    status = rollover("run", options.folder / f"{variant}.toml", run_dir, *settings)
    assert status["state"] == "finished" or "had no signal" in status["reason"], status["reason"]
    times = [0.0, *(each["elapsed_s"] - status["setup_s"] for each in status["history"])]
    folders = (run_dir / f"checkpoints/v{version}" for version in range(len(times)))
    points = [(s, expected_reward(each, variant)) for s, each in zip(times, folders, strict=True)]
    return points, status["ledger"]["dropped"] / status["ledger"]["admitted"]


def last_rewards(runs):
    ends = [run[-1][1] for run in runs]
    deviation = f" (deviation {stdev(ends):.3f})" if len(ends) > 1 else ""
    return f"{fmean(ends):.3f}{deviation}: {' '.join(f'{each:.3f}' for each in ends)}"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--updates", type=int, default=200)
    parser.add_argument("--wait-s", type=float, default=1.0)
    parser.add_argument("--learning-rate", type=float, default=5e-3)
    parser.add_argument("--svg", type=Path)
    options = parser.parse_args()
    logging.disable_progress_bar()
    folder, curves = options.folder, {}
    WORDS.save_pretrained(tiny.save_model(folder / "model", initializer_range=0.02))
    for variant in VARIANTS:
        row = {"decided": variant, "wait_s": options.wait_s}
        (folder / f"{variant}.jsonl").write_text(json.dumps(row))
        (folder / f"{variant}.toml").write_text(CONFIG.format(variant=variant, here=HERE))
    for variant, policy in product(VARIANTS, POLICIES):
        made = [curve(options, variant, policy, seed) for seed in range(options.seeds)]
        runs, dropped = zip(*made, strict=True)
        curves.setdefault(f"the deciding action is {variant}", {})[policy] = runs
        times = [next((f"{s:.0f}" for s, r in run if r >= LEARNED), "never") for run in runs]
        print(
            f"{variant}, {policy}: ends at {last_rewards(runs)}",
            f"| after {MIDWAY} updates {last_rewards(run[: MIDWAY + 1] for run in runs)}",
            f"| seconds to {LEARNED}:",
            *times,
            f"| {fmean(dropped):.0%} dropped | updates:",
            *(len(run) - 1 for run in runs),
            flush=True,
        )
    if options.svg:
        options.svg.write_text(draw(curves))


if __name__ == "__main__":
    main()
