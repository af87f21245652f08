"""Whether each algorithm raises SmolLM2-135M's reward on sums that it is not trained on.

    python -m tests.benchmarks.algorithms FOLDER [--seeds 0 1] [--only NAME...]

A reply must end within eight tokens. Runs that are in FOLDER already are not made again.
"""

import argparse
import json
from itertools import product
from pathlib import Path
from random import Random

from tests.benchmarks.running import rollover

CONFIG = """
updates = 12
sampling.max_tokens = 8
schedule = { groups_per_update = 4, group_size = 8 }
eval = { every = 4, samples = 2 }
train = { learning_rate = 2e-5, keep_checkpoints = 1 }
tasks = [
    { file = "train.jsonl", reward = "number" },
    { file = "held-out.jsonl", reward = "number", eval = true },
]
"""
ALGORITHMS = {
    "default": [],
    "GRPO": ["train.advantage=grpo", "train.loss=clip", "train.loss_mean=sequence"],
    "GSPO": ["train.advantage=grpo", "train.loss=gspo"],
    "CISPO": ["train.advantage=grpo", "train.loss=cispo"],
    "LoRA": ["train.lora_rank=16", "train.learning_rate=5e-4"],
}
HELD_OUT = 50


def write_tasks(folder):
    pairs = [*product(range(1, 16), repeat=2)]
    Random(0).shuffle(pairs)
    rows = [json.dumps({"prompt": f"{a} + {b} = ?", "answer": str(a + b)}) for a, b in pairs]
    (folder / "held-out.jsonl").write_text("\n".join(rows[:HELD_OUT]))
    (folder / "train.jsonl").write_text("\n".join(rows[HELD_OUT:]))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1])
    parser.add_argument("--only", nargs="*", choices=ALGORITHMS, default=[*ALGORITHMS])
    options = parser.parse_args()
    (folder := options.folder).mkdir(parents=True, exist_ok=True)
    write_tasks(folder)
    (config := folder / "run.toml").write_text(CONFIG)
    for seed, name in product(options.seeds, options.only):
        status = rollover(
            "run", config, folder / f"{name}-{seed}", f"seed={seed}", *ALGORITHMS[name]
        )
        curve = [
            f"{e['mean_reward']:.2f} ({e['standard_error']:.2f})" for e in status["evaluations"]
        ]
        counts = [each["metrics"] for each in status["history"]]
        gated, tokens = (
            sum(each[key] for each in counts) for key in ("gated_tokens", "loss_tokens")
        )
        print(
            f"| {name} | {seed} | {' | '.join(curve)} | {gated / max(1, tokens):.0%} |", flush=True
        )


if __name__ == "__main__":
    main()
