"""Seconds for a step of the trainer, and of a plain transformers loop, in turns.

    python -m tests.benchmarks.trainer [--model NAME] [--prompt 512] [--reply 1024] [--rounds 5]

A batch is 4 groups of 8, of random tokens. Prompts and replies are up to those lengths, and every
round has new ones, as a run does. The plain loop sorts by length, so that it pads little, and has
the same attention kernels. Both models stay on the device, and at 1.7B they overflow 80 GB.
"""

import argparse
import time
from functools import partial
from statistics import median

import torch
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from rollouts.config.schema import TrainConfig
from rollouts.models.attention import KERNELS
from rollouts.models.files import model_folder
from rollouts.models.loading import best_device, chosen_dtype, load_model
from rollouts.trainer.trainer import Trainer
from rollouts.types.examples import Example
from tests.benchmarks.engine import CHANCE, MODEL, contexts

DEVICE = best_device()


def new_batch(longest_prompt, longest_reply):
    def tokens(most):
        return contexts(1, CHANCE.randint(most // 4, most))[0]

    return [
        Example(
            token_ids=prompt + reply,
            targets=list(range(len(prompt), len(prompt + reply))),
            logprobs=[-11.0] * len(reply),
            advantage=CHANCE.uniform(-1, 1),
        )
        for prompt in map(tokens, [longest_prompt] * 4)
        for reply in map(tokens, [longest_reply] * 8)
    ]


class Plain:
    def __init__(self, folder):
        self.model = load_model(folder, DEVICE)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)
        self.autocasts = chosen_dtype("auto", DEVICE) == torch.bfloat16

    @sdpa_kernel(KERNELS)
    def update(self, rows, batch):
        batch = sorted(batch, key=lambda each: len(each.token_ids))
        for start in range(0, len(batch), rows):
            part = batch[start : start + rows]
            ids = pad_sequence([torch.tensor(each.token_ids) for each in part], batch_first=True)
            first = min(each.targets[0] for each in part)
            weights = torch.zeros(ids.shape)
            for row, each in zip(weights, part, strict=True):
                row[each.targets] = each.advantage
            ids, weights = ids.to(DEVICE), weights[:, first:].to(DEVICE)
            with torch.autocast(DEVICE.type, torch.bfloat16, self.autocasts):
                kept = ids.shape[1] - first
                logits = self.model(ids[:, :-1], use_cache=False, logits_to_keep=kept).logits
                losses = cross_entropy(
                    logits.flatten(0, 1), ids[:, first:].flatten(), reduction="none"
                )
            (losses * weights.flatten()).sum().backward()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm.item()


def measured(step, batch):
    """Seconds, and on a GPU the most memory that the step added."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    began, held = time.perf_counter(), torch.cuda.memory_allocated()
    step(batch)
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - began, torch.cuda.max_memory_allocated() - held


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--reply", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    folder = model_folder(options.model)
    trainer, plain = Trainer(folder, TrainConfig(), 1.0, DEVICE), Plain(folder)

    def ours(batch, **settings):
        trainer.configure(TrainConfig(**settings))
        trainer.update(batch, sum(len(each.targets) for each in batch))

    steps = {
        "the default": ours,
        "micro_batch_tokens = 512": partial(ours, micro_batch_tokens=512),
        "dtype = float32": partial(ours, dtype="float32"),
        **{f"plain, {rows} rows at once": partial(plain.update, rows) for rows in (2, 4, 8)},
    }
    results = {name: [] for name in steps}
    for _ in range(1 + options.rounds):
        batch = new_batch(options.prompt, options.reply)
        for name, step in steps.items():
            results[name].append(measured(step, batch))
    for name, own in results.items():
        seconds, memory = zip(*own[1:], strict=True)
        ratios = [s / d for s, (d, _) in zip(seconds, results["the default"][1:], strict=True)]
        print(
            f"{name}: {median(seconds):.2f} s, {median(ratios):.2f}x the default's time "
            f"({min(ratios):.2f} to {max(ratios):.2f}), {max(memory) / 1e9:.1f} GB"
        )


if __name__ == "__main__":
    main()
