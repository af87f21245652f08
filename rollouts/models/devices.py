"""Moves data between the host and a device without making either wait for the other."""

import weakref
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from rollouts.base.shared_memory import map_file


def pinned_for(device: torch.device, tensor: Tensor) -> Tensor:
    """A copy from ordinary memory would wait for all the work that is queued on a GPU."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    return pinned_for(device, tensor).to(device, non_blocking=True)


def synchronize(device: torch.device) -> None:
    """With the model's work, and not with copies that run beside it."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


class MappedFile:
    """A file's bytes, as a tensor. For a GPU they are pinned, as long as this object lives.

    Where the system refuses that, copies are slower, and still right.
    """

    def __init__(self, path: Path, device: torch.device) -> None:
        self.bytes = torch.frombuffer(map_file(path), dtype=torch.uint8)
        if device.type == "cuda":
            runtime, size = torch.cuda.cudart(), len(self.bytes)
            if not int(runtime.cudaHostRegister(self.bytes.data_ptr(), size, 0)):
                weakref.finalize(self, _unpin, self.bytes).atexit = False
                return
            with suppress(RuntimeError):  # the next kernel reports that error, and so clears it
                torch.ones(1, device=device)


def _unpin(memory: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


def is_out_of_memory(error: BaseException) -> bool:
    """Torch's allocator for a CPU has no error of its own."""
    is_on_host = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return is_on_host or isinstance(error, torch.OutOfMemoryError | MemoryError)
