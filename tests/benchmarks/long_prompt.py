"""What a group's size costs the trainer when its prompt is long: 16 replies against 2, in turns.

python -m tests.benchmarks.long_prompt [--model NAME] [--prompt 6000] [--rounds 2]
"""

import argparse
import time
from statistics import median

from rollouts.config.schema import TrainConfig
from rollouts.models.files import model_folder
from rollouts.models.loading import best_device
from rollouts.trainer.trainer import Trainer
from tests.benchmarks.engine import MODEL, contexts
from tests.benchmarks.gpu.training import example


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--prompt", type=int, default=6000)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    trainer = Trainer(model_folder(options.model), TrainConfig(), 1.0, best_device())
    times = {2: [], 16: []}
    trainer.update([example(*contexts(2, 16), [-11.0] * 16)], 16)  # the first makes the optimizer
    for _ in range(options.rounds):
        for count, own in times.items():
            [prompt] = contexts(1, options.prompt)
            batch = [example(prompt, reply, [-11.0] * 16) for reply in contexts(count, 16)]
            began = time.perf_counter()
            trainer.update(batch, 16 * count)
            own.append(time.perf_counter() - began)
    few, many = map(median, times.values())
    print(f"2 replies of 16 tokens: {few:.1f} s; 16 replies: {many:.1f} s, {many / few:.2f}x")


if __name__ == "__main__":
    main()
