"""The gap from the engine's log-probabilities to the trainer's, with and without routing replay.

    python -m tests.benchmarks.routing FOLDER

Both are in bfloat16. The model has random weights: 8 layers, each with 8 of 64 experts for a token.
"""

import sys
from pathlib import Path

from msgspec.structs import replace

from rollouts.config.schema import TrainConfig
from rollouts.trainer.trainer import Trainer
from tests import tiny
from tests.inference.bench import Bench
from tests.inference.streams import text
from tests.trainer.test_routing import DEVICE, REPLAY, examples_of

SIZES = {"num_hidden_layers": 8, "hidden_size": 256, "head_dim": 64, "initializer_range": 0.05}
SIZES |= {
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 128,
    "norm_topk_prob": True,
}

if __name__ == "__main__":
    folder = tiny.save_model(Path(sys.argv[1]), "qwen3_moe", **SIZES)
    bench = Bench(folder, tokens=2**18, dtype="bfloat16", train=REPLAY)
    for number, stream in enumerate("abcdefgh"):
        bench.ask(stream, text(32, number), 256)
    bench.run()
    for name, replays in (("without", False), ("with", True)):
        batch = [e if replays else replace(e, routing=b"") for e in examples_of(bench)]
        metrics = Trainer(folder, TrainConfig(dtype="bfloat16"), 1.0, DEVICE).update(batch, 1)
        gap = metrics.logprob_gap
        print(
            f"| {name} | {gap.mean:.4f} | {gap.largest:.3f} | {metrics.sampler_kl:.1e} | "
            f"{metrics.rerouted_share or 0:.1%} | {metrics.expert_load:.1f} |"
        )
