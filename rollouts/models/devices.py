"""Moves data between the host and a device without making either wait for the other."""

import weakref
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from rollouts.base.shared_memory import map_file


def pinned_for(device: torch.device, tensor: Tensor) -> Tensor:
    """Pin `tensor` for a GPU, since a copy from pageable memory waits for all queued GPU work."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    return pinned_for(device, tensor).to(device, non_blocking=True)


def synchronize(device: torch.device) -> None:
    """Wait for the model's work on the current stream, but not for copies on other streams."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


class MappedFile:
    """A file's bytes, as a tensor. For a GPU they are pinned, as long as this object lives.

    If the system refuses to pin them, copies are slower but still correct.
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
    """Torch's CPU allocator raises a plain `RuntimeError`, so its message is checked too."""
    is_on_host = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return is_on_host or isinstance(error, torch.OutOfMemoryError | MemoryError)
