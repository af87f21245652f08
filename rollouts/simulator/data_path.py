"""What it costs to move a batch, a version and a checkpoint, from their sizes and the links' rates.

It follows the real path. The driver is taken to be on a node with ranks, with the run's disk.
"""

from math import ceil
from typing import NamedTuple

BATCH_TOKEN_BYTES = 14
"""At most: a token's id and, if it is a target, its position, log-probability and age."""
BATCH_TOKEN_S = 1e-7
"""The driver's time to put a token in Ray's object store. It has read the token beforehand."""
CHECKPOINT_BYTES = 12
"""For each parameter: its float32 weight, and Adam's two moments."""
GPU_LINK_BYTES_PER_S = 300e9
"""Between the GPUs of one node."""


class Links(NamedTuple):
    host_bytes_per_s: float
    """Between one GPU and its node's memory."""
    network_bytes_per_s: float
    disk_bytes_per_s: float
    gpus_per_node: int


def data_path_costs(
    parameters: float,
    layers: int,
    weight_bytes: float,
    links: Links,
    trainer_gpus: int,
    all_gpus: int,
) -> dict[str, float]:
    """The fields of `Costs` that are transport."""
    trainer_nodes, nodes = (ceil(each / links.gpus_per_node) for each in (trainer_gpus, all_gpus))
    gather_rate = links.network_bytes_per_s if trainer_nodes > 1 else GPU_LINK_BYTES_PER_S
    gathered_s = (1 - 1 / trainer_gpus) / gather_rate  # for each byte
    writers = min(trainer_gpus, layers)
    receivers = ceil(writers / links.gpus_per_node) if trainer_nodes > 1 else writers
    copied_s = 1 / writers / links.host_bytes_per_s
    is_sent = trainer_nodes > 1
    written_rate = min(links.disk_bytes_per_s, links.network_bytes_per_s)
    return {
        "batch_token_s": BATCH_TOKEN_S + is_sent * BATCH_TOKEN_BYTES / links.network_bytes_per_s,
        # A rank on each node copies each tensor to the host, while the next is gathered.
        "publish_s": weight_bytes * max(gathered_s, 1 / links.host_bytes_per_s),
        # The other nodes pass chunks along a chain, so their number adds no time.
        "stage_s": (nodes > trainer_nodes) * weight_bytes / links.network_bytes_per_s,
        # Each rank is sent the float32 layers that it will write, and copies them to the host.
        "snapshot_s": 4 * parameters * (gathered_s / receivers + copied_s),
        "checkpoint_s": CHECKPOINT_BYTES * parameters / written_rate,
    }
