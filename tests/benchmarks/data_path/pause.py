"""How long an engine pauses for new weights, against a plain copy of them in memory.

    GLIBC_TUNABLES=glibc.malloc.hugetlb=1 python -m tests.benchmarks.data_path.pause

An engine's actor has that setting too.
"""

import time
from statistics import median

import torch

from rollouts.base.scratch import scratch_folder
from rollouts.base.shared_memory import SharedMemory
from rollouts.config.schema import Config, EngineConfig, TrainConfig
from rollouts.inference.embedded.engine import EmbeddedEngine
from rollouts.models.files import PUBLISHED_FILE, model_folder
from rollouts.models.loading import best_device
from rollouts.trainer.trainer import Trainer
from tests.benchmarks.engine import MODEL


def seconds(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def measure(dtype, scratch):
    model, memory, device = model_folder(MODEL), SharedMemory(), best_device()
    (file := scratch / PUBLISHED_FILE).symlink_to(memory.path)
    trainer = Trainer(model, TrainConfig(), 1.0, device)
    trainer.snapshot().write(checkpoint := scratch / "checkpoint")
    engine = EmbeddedEngine(model, Config(engine=EngineConfig(dtype=dtype)), device)
    rounds = []
    for version in range(1, 10):
        trainer.publish(file, getattr(torch, dtype), is_for_server=False)
        source, target = (torch.ones(file.stat().st_size, dtype=torch.uint8) for _ in range(2))
        loads = [seconds(engine.load, each, version) for each in (scratch, checkpoint)]
        rounds.append((seconds(target.copy_, source), *loads))
    copy_s, published_s, checkpoint_s = map(median, zip(*rounds[2:], strict=True))
    print(
        f"{dtype}: a copy takes {copy_s * 1e3:.0f} ms; the published weights load in "
        f"{published_s * 1e3:.0f} ms ({published_s / copy_s:.2f}x), and a checkpoint in the page "
        f"cache in {checkpoint_s * 1e3:.0f} ms ({checkpoint_s / copy_s:.1f}x)"
    )


if __name__ == "__main__":
    for name in ("bfloat16", "float32"):
        with scratch_folder() as folder:
            measure(name, folder)
