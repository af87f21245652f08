"""The time that the default engine and trainer take here, over that in another checkout.

    python -m tests.benchmarks.against_checkout FOLDER [--rounds 9]

Each side is a process that runs this file on its own checkout's code. They take turns at the same
work: 4 groups of 4 sample 48 tokens after prompts of 128, and are then trained.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from random import Random
from statistics import median

from rollouts.config.schema import Config
from rollouts.inference.embedded.engine import EmbeddedEngine
from rollouts.models.files import model_folder
from rollouts.models.loading import best_device
from rollouts.trainer.trainer import Trainer
from tests.benchmarks.engine import MODEL
from tests.benchmarks.gpu.training import sampled


def serve():
    folder, device, config = model_folder(MODEL), best_device(), Config()
    engine = EmbeddedEngine(folder, config, device)
    trainer = Trainer(folder, config.train, 1.0, device)
    for seed in sys.stdin:
        rng = Random(int(seed))
        prompts = [rng.choices(range(100, 40_000), k=128) for _ in range(4)] * 4
        began = time.perf_counter()
        batch = sampled(engine, prompts, 48)
        between = time.perf_counter()
        trainer.update(batch, 16 * 48)
        print(between - began, time.perf_counter() - between, flush=True)


def side(checkout):
    command = [sys.executable, "-P", __file__, "--serve", "."]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(checkout)}, **pipes)


def seconds(process, seed):
    print(seed, file=process.stdin)
    sample_s, train_s = map(float, process.stdout.readline().split())
    return sample_s, train_s, sample_s + train_s


def compare(other, rounds):
    with side(Path(__file__).resolve().parents[2]) as ours, side(other.resolve()) as theirs:
        ratios = []
        for seed in range(1 + rounds):
            times = {each: seconds(each, seed) for each in [ours, theirs][:: (-1) ** seed]}
            ratios.append([a / b for a, b in zip(times[ours], times[theirs], strict=True)])
    for name, own in zip(
        ("sampling", "training", "both"), zip(*ratios[1:], strict=True), strict=True
    ):
        print(f"{name}: {median(own):.3f} ({min(own):.2f} to {max(own):.2f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    serve() if options.serve else compare(options.folder, options.rounds)
