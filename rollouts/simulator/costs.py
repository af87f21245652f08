"""What work costs on a cluster, from its data sheets and the model's shape.

docs/simulator.md gives the source of each preset, and says which figures are assumptions.
"""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct

from rollouts.base.errors import InputError
from rollouts.config.values import NonNegativeFloat, PositiveFloat
from rollouts.scheduler.config import Count, Positive
from rollouts.simulator.data_path import Links, data_path_costs
from rollouts.simulator.workload import WorkloadEpisode

Share = Annotated[float, Meta(ge=0.001, le=1)]
Amount = Annotated[float, Meta(ge=1, le=1e18)]
WEIGHT_BYTES = 2


class Gpu(Struct, frozen=True, kw_only=True):
    name: str = ""
    flops: Amount
    memory_bytes: Amount
    memory_bytes_per_s: Amount
    host_bytes_per_s: Amount


class Model(Struct, frozen=True, kw_only=True):
    name: str = ""
    parameters: Amount
    active_parameters: Amount
    kv_bytes: Amount
    """The size of one token's KV."""
    attention_flops: NonNegativeFloat
    """The FLOPs for one token to attend to one other, summed over all layers."""
    layers: Positive = 32
    """At most so many ranks share the writing of a checkpoint's weights."""


GPUS = {
    "a100": Gpu(flops=312e12, memory_bytes=80e9, memory_bytes_per_s=2.04e12, host_bytes_per_s=32e9),
    "h100": Gpu(flops=989e12, memory_bytes=80e9, memory_bytes_per_s=3.35e12, host_bytes_per_s=64e9),
    "h200": Gpu(flops=989e12, memory_bytes=141e9, memory_bytes_per_s=4.8e12, host_bytes_per_s=64e9),
}


def _grouped_query(parameters: float, active: float, layers: int, heads: int, kv: int) -> Model:
    return Model(
        parameters=parameters,
        active_parameters=active,
        kv_bytes=2 * layers * kv * 128 * WEIGHT_BYTES,
        attention_flops=4 * layers * heads * 128,
        layers=layers,
    )


MODELS = {
    "qwen3-8b": _grouped_query(8.2e9, 8.2e9, layers=36, heads=32, kv=8),
    "qwen3-32b": _grouped_query(32.8e9, 32.8e9, layers=64, heads=64, kv=8),
    "qwen3-30b-a3b": _grouped_query(30.5e9, 3.3e9, layers=48, heads=32, kv=4),
    "moonlight-16b-a3b": Model(
        parameters=16e9,
        active_parameters=3e9,
        kv_bytes=27 * (512 + 64) * WEIGHT_BYTES,
        attention_flops=2 * 27 * 16 * (192 + 128),
        layers=27,
    ),
}


class Cluster(Struct, frozen=True, kw_only=True):
    gpus_per_engine: Positive = 2
    trainer_gpus: Positive | None = None
    host_bytes_per_gpu: NonNegativeFloat = 100e9
    disk_bytes_per_gpu: NonNegativeFloat = 500e9
    disk_bytes_per_s: Amount = 3e9
    gpus_per_node: Positive = 8
    network_bytes_per_s: Amount = 25e9
    checkpoint_bytes_per_s: Amount = 2e9
    memory_share: Share = 0.9
    bandwidth_share: Share = 0.7
    prefill_flops_share: Share = 0.5
    train_flops_share: Share = 0.35


class Costs(Struct, frozen=True, kw_only=True):
    """Costs in seconds, and capacities in tokens. A pair is one token attending to one other."""

    step_s: PositiveFloat
    step_sequence_s: NonNegativeFloat
    step_context_s: NonNegativeFloat
    prefill_token_s: NonNegativeFloat
    prefill_pair_s: NonNegativeFloat
    device_tokens: Positive
    host_tokens: Count
    disk_tokens: Count
    host_token_s: NonNegativeFloat
    disk_token_s: NonNegativeFloat
    train_s: NonNegativeFloat
    train_token_s: NonNegativeFloat
    train_pair_s: NonNegativeFloat
    load_s: NonNegativeFloat
    batch_token_s: NonNegativeFloat = 0.0
    publish_s: NonNegativeFloat = 0.0
    stage_s: NonNegativeFloat = 0.0
    snapshot_s: NonNegativeFloat = 0.0
    checkpoint_s: NonNegativeFloat = 0.0
    report_s: PositiveFloat = 5.0


def derive_costs(gpu: Gpu, model: Model, cluster: Cluster, engines: int, colocated: bool) -> Costs:
    width, total = cluster.gpus_per_engine, engines * cluster.gpus_per_engine
    weights = model.parameters * WEIGHT_BYTES
    room = width * gpu.memory_bytes * cluster.memory_share - weights
    if room < model.kv_bytes:
        raise InputError(
            f"cluster.gpus_per_engine: {width} GPUs cannot hold {weights / 1e9:,.0f} GB of weights "
            "and any KV. Raise it."
        )
    memory = width * gpu.memory_bytes_per_s * cluster.bandwidth_share
    link = width * gpu.host_bytes_per_s * cluster.bandwidth_share
    flops = width * gpu.flops * cluster.prefill_flops_share
    trainers = total if colocated else cluster.trainer_gpus or max(1, total // 2)
    train_flops = trainers * gpu.flops * cluster.train_flops_share
    links = Links(
        link / width,
        *(cluster.network_bytes_per_s, cluster.checkpoint_bytes_per_s, cluster.gpus_per_node),
    )
    all_gpus = total + trainers * (not colocated)
    return Costs(
        step_s=0.002 + weights / memory,
        step_sequence_s=2 * model.active_parameters / flops,
        step_context_s=model.kv_bytes / memory,
        prefill_token_s=2 * model.active_parameters / flops,
        prefill_pair_s=model.attention_flops / flops,
        device_tokens=int(room / model.kv_bytes),
        host_tokens=int(total * cluster.host_bytes_per_gpu / model.kv_bytes),
        disk_tokens=int(total * cluster.disk_bytes_per_gpu / model.kv_bytes),
        host_token_s=model.kv_bytes / link,
        disk_token_s=model.kv_bytes / (width * cluster.disk_bytes_per_s),
        train_s=2.0,
        train_token_s=6 * model.active_parameters / train_flops,
        train_pair_s=3 * model.attention_flops / train_flops,
        load_s=1.0 + weights / link,
        **data_path_costs(model.parameters, model.layers, weights, links, trainers, all_gpus),
    )


def pairs(start: float, end: float) -> float:
    """The number of attention pairs for the tokens from `start` up to `end` of a context."""
    return (end * end - start * start) / 2


def training_work(batch: Sequence[tuple[object, WorkloadEpisode]]) -> tuple[int, float]:
    """Counts a batch's tokens and attention pairs. Each group's shared prompt counts once."""
    prompts: dict[object, int] = {}
    for group, episode in batch:
        prompts[group] = min(episode.prompt_tokens, prompts.get(group, episode.prompt_tokens))
    parts = [(0, length) for length in prompts.values()]
    parts += [(prompts[group], episode.context_tokens) for group, episode in batch]
    return sum(end - start for start, end in parts), sum(pairs(*part) for part in parts)
