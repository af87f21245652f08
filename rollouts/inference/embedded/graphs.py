"""CUDA graphs of the forward pass, for a few sizes to which steps are padded.

A graph holds the addresses of the weights and the pool, so new weights are copied into the old
tensors, and all graphs go when that memory is given up.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from rollouts.inference.embedded.spans import TokenSpan
from rollouts.inference.embedded.step_inputs import Padding

PREFILL_SIZES = (64, 128, 192, 256, 384, 512, 768, 1024, 1280, 1536, 2048)
"""Larger steps get no graph: their GPU time already exceeds the kernel launch overhead."""


def exact_size(spans: Sequence[TokenSpan]) -> Padding:
    tokens = sum(len(span.tokens) for span in spans)
    return Padding(tokens, len(spans), tokens > len(spans))


def padded_size(exact: Padding, max_batch: int) -> Padding | None:
    """The graph size that a step is padded to, or None if it is too large to need a graph."""
    if not exact.has_prefill:
        # From 2, since torch.compile would compile everything again for a size of 1.
        step = max(2, min(32, 1 << (exact.tokens - 1).bit_length() >> 1))
        size = -(-exact.tokens // step) * step
        return Padding(size, size, False)
    tokens = next((size for size in PREFILL_SIZES if size >= exact.tokens), None)
    return Padding(tokens, min(tokens, max_batch), True) if tokens else None


def all_sizes(max_batch: int) -> list[Padding]:
    decoding = [Padding(count, count, False) for count in range(1, max_batch + 1)]
    mixed = [Padding(tokens, 1, True) for tokens in PREFILL_SIZES]
    return sorted({size for each in decoding + mixed if (size := padded_size(each, max_batch))})


class CudaGraphs:
    """Captures graphs that share one memory pool, since only one of them runs at a time."""

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Capture `work` and return its replay. It runs once first, to compile its kernels."""
        graph, stream, main = torch.cuda.CUDAGraph(), _capture_stream(), torch.cuda.current_stream()
        stream.wait_stream(main)
        with torch.cuda.stream(stream):
            work()
            stream.synchronize()
            graph.capture_begin(self._memory, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        main.wait_stream(stream)
        return graph.replay

    @staticmethod
    def require_no_sync(work: Callable[[], object]) -> None:
        """Raise if `work` waits for the GPU. Try it first: a failed capture can break CUDA."""
        with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")


@cache
def _capture_stream() -> Any:
    """The one stream for all captures, because cuBLAS allocates a workspace for each stream."""
    return torch.cuda.Stream()
