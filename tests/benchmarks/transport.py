"""Simulated: `rollover`'s goodput with the data path charged, over that with free transport.

python -m tests.benchmarks.transport EPISODES.jsonl
"""

import sys
from multiprocessing import Pool

from rollouts.simulator.policies import simulate
from rollouts.simulator.setup import load_scenario

FREE = [f"costs.{each}_s=0" for each in ("batch_token", "publish", "stage", "snapshot")]
MODELS = {"qwen3-8b": 2, "qwen3-32b": 4}
"""With the GPUs of each engine."""


def goodput(job):
    return simulate(load_scenario(sys.argv[1], None, job), "rollover").goodput


def main():
    cases = [(m, *size) for m in MODELS for size in ((16, 32), (256, 32), (256, 512))]
    with Pool() as pool:
        for model, gpus, groups in cases:
            settings = [f"model.name={model}", f"cluster.gpus_per_engine={MODELS[model]}"]
            settings += [f"engine.count={gpus // MODELS[model]}"]
            settings += [f"schedule.groups_per_update={groups}", f"updates={40 + 5120 // groups}"]
            charged, free = pool.map(goodput, [settings, settings + FREE])
            print(
                f"| {model} | {gpus} | {4 * groups:,} | {charged:,.0f} | {free:,.0f} "
                f"| {charged / free - 1:+.1%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
