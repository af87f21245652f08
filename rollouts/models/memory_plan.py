"""Divides a device's memory between engines and a trainer, before any weights are loaded.

The plan depends only on the config, the model's sizes and the device's total memory, so processes
that share a device each work out the same one. Importing this does not import torch.
"""

from math import ceil
from pathlib import Path
from typing import NamedTuple

import psutil

from rollouts.base.errors import InputError
from rollouts.config.schema import Config
from rollouts.scheduler.policies import choose_policy
from rollouts.types.memory_plan import MemoryPlan

MAX_BATCH = {"cpu": 64, "cuda": 256}
PREFILL_TOKENS = {"cpu": 512, "cuda": 8192}
CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**28}
MICRO_BATCH_TOKENS = {"cpu": 2048, "cuda": 32768}
"""The cap on a planned micro-batch. Larger ones are no faster."""
EFFICIENT_TOKENS = 8192
"""With a smaller micro-batch, a GPU spends much of a pass on the weights and their gradients."""
MIN_CONTEXT = 1024
GPU_USABLE = 0.94
"""The usable fraction of GPU memory. The rest is lost to fragmentation."""
GPU_PROCESS_BYTES = 600_000_000
"""The GPU memory that each process takes for its CUDA context and its libraries' kernels."""
KV_PER_WEIGHTS = 4
"""A KV cache of this many times the weights is enough: more would barely speed up decoding."""


class ModelSizes(NamedTuple):
    """A model's sizes, counted in elements rather than bytes."""

    parameters: int
    layers: int
    hidden: int
    vocabulary: int
    token_kv: int
    layer_activations: int
    """The activations that one layer saves per token for the backward pass."""
    context: int | None


class Hardware(NamedTuple):
    kind: str
    memory_bytes: int
    engine_itemsize: int
    trainer_itemsize: int


class DeviceUsers(NamedTuple):
    """How many engines and trainer ranks share one GPU, or the memory of a node without one."""

    engines: int
    ranks: int


def host_memory_bytes() -> int:
    """A container's limit, or else all of the machine's."""
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else "max"
    total: int = psutil.virtual_memory().total
    return total if text == "max" else min(total, int(text))


def default_host_pool_bytes() -> int:
    available: int = psutil.virtual_memory().available
    return min(available, host_memory_bytes()) // 4


def plan_memory(
    config: Config, sizes: ModelSizes, hardware: Hardware, users: DeviceUsers
) -> MemoryPlan:
    """Raises `InputError`, saying what would fit, if even short contexts do not."""
    needs = _Needs(config, sizes, hardware, users)
    plan = needs.on_gpu() if hardware.kind == "cuda" else needs.on_cpu()
    shortest, memory = min(needs.context, MIN_CONTEXT), _gb(hardware.memory_bytes)
    if users.ranks and plan.trainable_tokens < shortest:
        state = needs.state
        spare = max(0, needs.usable - needs.step_scratch - shortest * needs.recomputed_token)
        ranks = max(config.train.ranks + 1, ceil(state / max(spare, needs.usable / 4)))
        more = f"train.ranks = {ranks} with a GPU for each, " * (hardware.kind == "cuda")
        both = 'schedule.placement = "colocated", ' * needs.overlaps
        both += "LoRA (train.lora_rank), " * (not config.train.lora_rank)
        raise InputError(
            f"model.name: training {sizes.parameters / 1e9:.3g}B parameters takes {_gb(state)} for "
            f"weights, gradients and optimizer alone, and does not fit in this device's {memory}. "
            f"What would: {both}{more}a model of up to {needs.largest_model() / 1e9:.2g}B "
            "parameters, or `rollover collect`, which does not train."
        )
    if needs.engines and not config.kv.device_bytes and plan.kv_bytes < shortest * needs.token_kv:
        raise InputError(
            f"model.name: {needs.engines} engine(s) with {_gb(needs.weights)} of weights each "
            f"leave no room for KV in this device's {memory}. What would fit: fewer engines "
            '(engine.count), a smaller model, or engine.kind = "vllm" with more engine.gpus.'
        )
    if hardware.kind == "cuda" and needs.engines and plan.kv_bytes > needs.kv_room(0):
        raise InputError(
            f"kv.device_bytes: beside the weights, this GPU's {memory} have room for "
            f"{needs.kv_room(0):,} bytes. Lower it to that, or leave it out."
        )
    return plan


class _Needs:
    """Memory needs in bytes. Activations are estimated: on OOM a trainer shrinks micro-batches."""

    def __init__(
        self, config: Config, sizes: ModelSizes, hardware: Hardware, users: DeviceUsers
    ) -> None:
        self._config, self._sizes, self._kind = config, sizes, hardware.kind
        self._ranks, is_embedded = users.ranks, config.engine.kind == "embedded"
        self.engines = users.engines * is_embedded
        self._shared = bool(users.engines and users.ranks)
        self.overlaps = self._shared and choose_policy(config.schedule).samples_while_training()
        self.context = min(filter(None, (config.sampling.max_context, sizes.context, 2**20)))
        self._batch = config.engine.max_batch or MAX_BATCH[hardware.kind]
        self.usable = hardware.memory_bytes
        if hardware.kind == "cuda":
            self.usable = int(GPU_USABLE * self.usable) - GPU_PROCESS_BYTES * sum(users)
            if self.overlaps and not is_embedded:  # each server has twice the trainer's share
                self.usable //= 1 + 2 * users.engines
        size = hardware.engine_itemsize
        self.weights, self.token_kv = sizes.parameters * size, sizes.token_kv * size
        step = 2 * PREFILL_TOKENS[hardware.kind] * sizes.layer_activations * size
        self._engine = self.weights + step + 4 * 4 * self._batch * sizes.vocabulary
        size = hardware.trainer_itemsize
        train, trained = config.train, sizes.parameters
        frozen = 4 * sizes.parameters * bool(train.kl_weight)
        if train.lora_rank:
            trained = train.lora_rank * sizes.layers * sizes.layer_activations
            frozen = sizes.parameters * (size if train.ranks == 1 else 4)
        self.state = frozen + 16 * trained
        self._idle_trainer = users.ranks * (frozen + 12 * trained) // train.ranks
        rounded_weights = 2 * trained * (size == 2)
        table = sizes.vocabulary * sizes.hidden * (not train.lora_rank)
        output_layer = 6 * CHUNK_LOGITS[hardware.kind] + 10 * table
        self.step_scratch = users.ranks * (rounded_weights + output_layer)
        self._training = users.ranks * self.state // train.ranks + self.step_scratch
        self._kept_token = sizes.layers * sizes.layer_activations * size
        self.recomputed_token = (sizes.layers * sizes.hidden + 2 * sizes.layer_activations) * size

    def on_cpu(self) -> MemoryPlan:
        """Plan only part of the memory, leaving the rest to the KV pool, environments and Ray."""
        spare = max(0, self.usable - self._training - self.engines * self._engine)
        kv_bytes = self._pool(spare // 8 // max(1, self.engines))
        beside = spare if self.overlaps else max(0, self.usable - self._training)
        activations = beside // 2 // max(1, self._ranks)
        return self._plan(kv_bytes, activations, True, bool(self._config.train.free_memory))

    def on_gpu(self) -> MemoryPlan:
        config, alone = self._config, self.usable - self._training
        asked = config.train.free_memory
        if not self._shared:
            return self._plan(
                self._pool(self.kv_room(0)), alone, config.train.kind == "own", bool(asked)
            )
        if not self.engines:  # a server, which sleeps through an update or has its own share
            return self._plan(0, alone, True, not self.overlaps if asked is None else asked)
        enough = self._pool(max(KV_PER_WEIGHTS * self.weights, 2 * self.context * self.token_kv))
        micro_batch = config.train.micro_batch_tokens or EFFICIENT_TOKENS
        wanted = max(micro_batch * self._kept_token, self.context * self.recomputed_token)
        beside = self.kv_room(self._training + wanted)
        may_stay = not (asked or config.teachers or config.train.kind == "own")
        if self.overlaps or (may_stay and beside >= enough):
            kv_bytes = self._pool(max(beside, min(enough, self.kv_room(self._training) // 2)))
            return self._plan(
                kv_bytes, alone - self.engines * (self._engine + kv_bytes), False, bool(asked)
            )
        leaves = self.kv_room(self._idle_trainer) < enough if asked is None else asked
        kv_bytes = self._pool(self.kv_room(0 if leaves else self._idle_trainer))
        return self._plan(kv_bytes, alone, True, leaves)

    def kv_room(self, taken: int) -> int:
        return max(0, (self.usable - taken) // max(1, self.engines) - self._engine)

    def largest_model(self) -> int:
        """The most parameters that would fit, if needs scale with them and activations take 20%."""
        taken = self._training + self.engines * self._engine * self.overlaps
        return int(self._sizes.parameters * 0.8 * min(1, self.usable / taken))

    def _pool(self, room: int) -> int:
        """The KV bytes: as configured, or `room` capped at two batches of the longest contexts."""
        most = 2 * self._batch * max(self.context, MIN_CONTEXT) * self.token_kv
        return self._config.kv.device_bytes or min(room, most)

    def _plan(
        self, kv_bytes: int, activations: int, engine_leaves: bool, trainer_leaves: bool
    ) -> MemoryPlan:
        tokens = max(1, activations // self._kept_token)
        micro_batch = min(tokens, MICRO_BATCH_TOKENS[self._kind])
        return MemoryPlan(
            kv_bytes=kv_bytes,
            max_batch=self._batch,
            micro_batch_tokens=self._config.train.micro_batch_tokens or micro_batch,
            activation_tokens=tokens,
            trainable_tokens=max(0, activations // self.recomputed_token, tokens),
            engine_leaves=engine_leaves,
            trainer_leaves=trainer_leaves,
        )


def _gb(size: int) -> str:
    return f"{size / 1e9:.3g} GB"
