"""What the parts share: the card's measured limits, models with random weights, and timing."""

import time
from collections import Counter
from functools import cached_property
from statistics import median

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

from rollouts.base.durable import replacing
from rollouts.models.loading import best_device, empty_caches
from rollouts.models.sizes import model_sizes
from tests import tiny
from tests.benchmarks.shapes import SHAPES

SMALL = {
    **{"vocab_size": 40_000, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16},
}


class Rig:
    def __init__(self, options):
        self.options, self.device = options, best_device()
        self.itemsize = 2 if self.device.type == "cuda" else 4
        if self.device.type != "cuda" and not options.rehearse:
            raise SystemExit("torch finds no GPU")
        logging.disable_progress_bar()

    def scaled(self, size):
        return max(1, size // 32) if self.options.rehearse else size

    def model(self, name):
        folder = self.options.folder / f"{name}{', rehearsal' * self.options.rehearse}"
        if not folder.exists():
            shape = SHAPES[name] | (SMALL if self.options.rehearse else {})
            config = AutoConfig.for_model("qwen3", **shape, eos_token_id=tiny.END)
            with self.device, replacing(folder) as partial:
                model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
                model.save_pretrained(partial)
                tiny.tokenizer().save_pretrained(partial)
            del model
            empty_caches()
        return folder

    def seconds(self, work):
        self.wait()
        began = time.perf_counter()
        work()
        self.wait()
        return time.perf_counter() - began

    def wait(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def profile(self, work):
        if self.options.profile:
            with profile(activities=[ProfilerActivity.__members__[self.device.type.upper()]]) as on:
                seconds = self.seconds(work)
            spent, calls = Counter(), Counter()
            for event in on.profiler.kineto_results.events():  # `key_averages` would take minutes
                if event.device_type().name == self.device.type.upper():
                    spent[event.name()] += event.duration_ns() / 1e6
                    calls[event.name()] += 1
            for name, ms in spent.most_common(30):
                print(f"{ms:8.1f} ms {calls[name]:6} x {name[:140]}")
            print(f"{spent.total():.1f} ms in kernels, of {seconds * 1e3:.1f}", flush=True)

    @cached_property
    def limits(self):
        """Bytes a second, read and written, and FLOPs a second in bfloat16."""
        source = torch.randn(self.scaled(2**29), device=self.device)
        target, size = torch.empty_like(source), self.scaled(8192)
        matrix = torch.randn(size, size, device=self.device, dtype=torch.bfloat16)
        copy_s, product_s = (
            median(self.seconds(lambda: [work() for _ in range(10)]) / 10 for _ in range(5))  # noqa: B023
            for work in (lambda: target.copy_(source), lambda: matrix @ matrix)
        )
        bandwidth, peak = 2 * source.nbytes / copy_s, 2 * size**3 / product_s
        name = torch.cuda.get_device_name() if self.device.type == "cuda" else "a CPU, rehearsing"
        print(f"{name}: {bandwidth / 1e12:.3g} TB/s and {peak / 1e12:.3g} TFLOP/s", flush=True)
        source = target = matrix = None
        empty_caches()
        return bandwidth, peak


def forward_flops(folder, tokens, pairs, logits):
    """Of so many tokens, pairs of them that attention joins, and rows of logits."""
    config, sizes = AutoConfig.from_pretrained(folder), model_sizes(folder)
    table = sizes.vocabulary * sizes.hidden
    layers = sizes.parameters - table * (1 if config.tie_word_embeddings else 2)
    attention = 4 * sizes.layers * config.num_attention_heads * config.head_dim
    return 2 * layers * tokens + attention * pairs + 2 * table * logits
