"""The processes that share one model through PyTorch FSDP. A single trainer is rank 0 of 1.

Each rank is given its own share of a batch. Gradients are summed.
"""

import os
import socket
from typing import Any, NamedTuple, TypeVar

import psutil
import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from rollouts.models.fusion import decoder_layers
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

    def shard(self, model: TreeModel, device: torch.device) -> None:
        """Move the model to the device. With several ranks, each only ever holds its FSDP shard."""
        if self.size == 1:
            model.to(device)
            return
        mesh = init_device_mesh(device.type, (self.size,))
        for module in [*decoder_layers(model), model]:
            sharded: FSDPModule = fully_shard(module, mesh=mesh)
            sharded.set_gradient_divide_factor(1)
            sharded.set_force_sum_reduction_for_comms(True)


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


def local_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def shard_like(parameter: Any, tensor: Tensor) -> Tensor:
    """Copy this rank's shard of the full `tensor`, sharded and placed like `parameter`."""
    if isinstance(parameter, DTensor):
        mesh, placements = parameter.device_mesh, parameter.placements
        return distribute_tensor(tensor, mesh, placements, src_data_rank=None).clone()
    return tensor.to(parameter.device, copy=True)
