"""The processes that share one model through PyTorch FSDP. A single trainer is rank 0 of 1.

Each rank is given its own share of a batch. Gradients are summed.
"""

import os
import socket
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

import psutil
import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FSDPModule,
    MixedPrecisionPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from rollouts.models.fusion import decoder_layers
from rollouts.models.loading import load_model, map_large_allocations
from rollouts.trainer.tree_model import TreeModel

T = TypeVar("T")


class Ranks(NamedTuple):
    own: int = 0
    size: int = 1

    def gather(self, value: T) -> list[T]:
        """All-gather `value`, in rank order. Every rank must call it."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def sum_gradients(self, parameters: Sequence[Tensor]) -> None:
        """For parameters that every rank holds whole. FSDP sums those of sharded ones."""
        if self.size > 1:
            gradients = [torch.zeros_like(e) if e.grad is None else e.grad for e in parameters]
            distributed.all_reduce(total := torch.cat([each.flatten() for each in gradients]))
            parts = total.split_with_sizes([each.numel() for each in parameters])
            for each, own in zip(parameters, parts, strict=True):
                each.grad = own.view_as(each)

    def load(
        self,
        folder: Path,
        device: torch.device,
        dtype: torch.dtype,
        adapt: Callable[[PreTrainedModel], None] | None = None,
    ) -> TreeModel:
        """Load a model to compute in `dtype`. With several ranks, each reads only its own shards.

        A layer is gathered in `dtype`, and only while it runs. The embeddings and the output layer
        are gathered in float32, for a whole pass. `adapt` adds an adapter, which is not sharded,
        and freezes the rest, which a lone rank then holds in `dtype`.
        """
        if self.size == 1 and adapt:
            adapt(model := load_model(folder, device, dtype))
            return TreeModel.probed(model, dtype)
        if self.size == 1:
            return TreeModel.probed(load_model(folder, device))
        map_large_allocations()  # or gathered layers leave holes as large as the model in the heap
        mesh = init_device_mesh(device.type, (self.size,))

        def shard(module: nn.Module, gathered: torch.dtype) -> None:
            policy = MixedPrecisionPolicy(gathered, torch.float32, cast_forward_inputs=False)
            sharded: FSDPModule = fully_shard(module, mesh=mesh, mp_policy=policy)
            sharded.set_gradient_divide_factor(1)
            sharded.set_force_sum_reduction_for_comms(True)

        def shard_layers(model: nn.Module) -> None:
            for layer in decoder_layers(model):
                shard(layer, dtype)

        trees = TreeModel(load_model(folder, device, shard=shard_layers), dtype)
        if adapt:
            adapt(trees.model)
        shard(trees, torch.float32)
        register_fsdp_forward_method(trees, "probe")
        trees.probe()
        cast(FSDPModule, trees).reshard()
        return trees


def listen(host: str) -> socket.socket:
    """Open rank 0's rendezvous socket on `host` only. Torch would listen on every interface."""
    return socket.create_server(
        (host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET
    )


def join(ranks: Ranks, host: str, meeting: tuple[str, int], listener: socket.socket | None) -> None:
    """Join the process group. `host` is this rank's address, and `meeting` is rank 0's socket."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == host for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", name)
    descriptor = listener.detach() if listener else None
    store = distributed.TCPStore(  # type: ignore[attr-defined]
        *meeting, ranks.size, not ranks.own, master_listen_fd=descriptor
    )
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    distributed.init_process_group(backend, store=store, rank=ranks.own, world_size=ranks.size)


def whole(tensor: Tensor) -> Tensor:
    """Gather a sharded tensor in full. Every rank must call it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def whole_of_own(groups: Sequence[Mapping[str, Tensor]], ranks: Ranks) -> dict[str, Tensor]:
    """The tensors of `groups[ranks.own]` in full. Every rank must call it, with a group for each.

    A shard goes to one rank only, and all ranks receive at once. Shards are in float32.
    """
    sharded = [{n: e for n, e in each.items() if isinstance(e, DTensor)} for each in groups]
    sent = [[each.to_local().flatten() for each in group.values()] for group in sharded]
    if not (shards := [*chain(*sent)]):
        return dict(groups[ranks.own])
    own, senders = sharded[ranks.own], [Ranks(each, ranks.size) for each in range(ranks.size)]
    sizes = [[len(own_rows(e, r)) * e.shape[1:].numel() for e in own.values()] for r in senders]
    received = shards[0].new_empty(sum(chain(*sizes)))
    counts = [sum(map(len, each)) for each in sent]
    distributed.all_to_all_single(received, torch.cat(shards), [*map(sum, sizes)], counts)
    parts = received.split_with_sizes([*chain(*sizes)])
    return dict(groups[ranks.own]) | {
        name: torch.cat(parts[place :: len(own)]).view(each.shape)
        for place, (name, each) in enumerate(own.items())
    }


def local_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def own_rows(parameter: Tensor, ranks: Ranks) -> range:
    """The rows of `parameter` that this rank holds, as FSDP cuts them."""
    size = -(-len(parameter) // ranks.size)
    return range(len(parameter))[ranks.own * size :][:size]


def as_shard_of(parameter: Tensor, rows: Tensor) -> Tensor:
    """A copy of this rank's `rows`, placed like `parameter`."""
    shard = torch.empty_like(parameter)
    local_shard(shard).copy_(rows)
    return shard
