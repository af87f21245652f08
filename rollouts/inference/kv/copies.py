"""Ordered copies between device and host memory. On a GPU they overlap with the model's work."""

import time
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

Pairs = Sequence[tuple[Tensor, Tensor]]
"""The (target, source) tensors of a copy."""


class Copy(Protocol):
    def is_done(self) -> bool: ...

    def wait(self) -> float:
        """Returns the seconds that the copy itself took."""

    def make_stream_wait(self) -> None:
        """Make all device work that is queued from now on wait for this copy."""


class CopyStream:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def start(self, pairs: Pairs) -> Copy:
        """Start a copy, which runs after all the work that is already queued on the device."""
        return _CudaCopy(pairs, self._stream) if self._stream else _HostCopy(pairs)


class _HostCopy:
    def __init__(self, pairs: Pairs) -> None:
        began = time.perf_counter()
        for target, source in pairs:
            target.copy_(source)
        self._seconds = time.perf_counter() - began

    def is_done(self) -> bool:
        return True

    def wait(self) -> float:
        return self._seconds

    def make_stream_wait(self) -> None:
        """Nothing to wait for: a host copy finishes in its constructor."""


class _CudaCopy:
    def __init__(self, pairs: Pairs, stream: torch.cuda.Stream) -> None:
        self._pairs = pairs  # keeps their memory alive until the copy ends
        stream.wait_stream(torch.cuda.current_stream())
        self._began = stream.record_event(torch.cuda.Event(enable_timing=True))
        with torch.cuda.stream(stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        self._ended = stream.record_event(torch.cuda.Event(enable_timing=True))

    def is_done(self) -> bool:
        if self._pairs and self._ended.query():
            self._pairs = ()  # or a view of the pool would keep all of it allocated
        return not self._pairs

    def wait(self) -> float:
        self._ended.synchronize()
        self._pairs = ()
        return float(self._began.elapsed_time(self._ended)) / 1000

    def make_stream_wait(self) -> None:
        torch.cuda.current_stream().wait_event(self._ended)
