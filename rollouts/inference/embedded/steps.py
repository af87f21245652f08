"""A step that has been launched on the device, and whose tokens the host has yet to read.

On a GPU the next step is launched before this one is read, so the GPU never waits for the host's
planning. That step takes its input tokens from this one's samples, on the device.
"""

import time
from collections.abc import Callable
from math import isfinite

import torch
from torch import Tensor

from rollouts.base.errors import RunError
from rollouts.inference.embedded.batcher import Chunk, DeviceTurn
from rollouts.inference.protocol import NOT_FINITE
from rollouts.models.routing import RoutingShape


class LaunchedStep:
    def __init__(
        self,
        chunks: list[Chunk],
        launch: Callable[[list[DeviceTurn]], Tensor],
        device: torch.device,
        previous: "LaunchedStep | None",
    ) -> None:
        """`launch` queues the work. It gives each turn's token, log-probability and routing."""
        self.spans = [(prefix.length, end) for _, prefix, end in chunks]
        self.turns = [turn for turn, _, end in chunks if end == turn.length]
        """The turns that sample a token, in the order of the rows of `samples`."""
        self.overlaps = previous is not None
        self._began: _Mark = previous._ended if previous else _Mark(device)
        self.samples = launch(self.turns)
        self._on_host = self.samples.to("cpu", non_blocking=True)
        self._ended: _Mark = _Mark(device)

    def read(self, shape: RoutingShape | None) -> tuple[list[tuple[int, float, bytes]], float]:
        """Wait for the step. Returns its samples, and the seconds that it took on the device."""
        seconds = self._ended.since(self._began)
        pairs = self._on_host[:, :2].tolist()
        if not all(isfinite(logprob) for _, logprob in pairs):
            raise RunError(NOT_FINITE)
        routing = shape.encode(self._on_host[:, 2:].numpy()) if shape else [b""] * len(pairs)
        rows = zip(pairs, routing, strict=True)
        return [(int(token), logprob, own) for (token, logprob), own in rows], seconds


class _Mark:
    """The time at which the device finishes the work that is queued so far."""

    def __init__(self, device: torch.device) -> None:
        self._time, self._event = time.perf_counter(), None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record()

    def since(self, earlier: "_Mark") -> float:
        if not (self._event and earlier._event):
            return self._time - earlier._time
        self._event.synchronize()
        return float(earlier._event.elapsed_time(self._event)) / 1000
