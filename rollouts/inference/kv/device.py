"""The device's KV memory, as numbered blocks. It is allocated on first use.

A block is one run of bytes. It holds either the keys and values of `BLOCK_TOKENS` tokens in every
attention layer, or one page of a sequence's recurrent state, so both share one limit and one path
to the external pool. The model may not use a block while `pending_copy` returns a copy for it.
"""

import mmap
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from rollouts.inference.kv.copies import Copy, CopyStream, Pairs
from rollouts.inference.kv.disk import Payload
from rollouts.inference.kv.keys import BLOCK_TOKENS
from rollouts.models.devices import upload


class KvShape(NamedTuple):
    layers: tuple[int, ...]
    """The indices of the layers that have attention."""
    heads: int
    width: int
    dtype: torch.dtype
    states: Mapping[int, Sequence[Tensor]]
    """For each recurrent layer, tensors with the shape and dtype of one sequence's state."""
    is_fused: bool = False
    """Whether keys lie token by token, as the fused kernel reads them, or else by dimension."""

    @property
    def block_bytes(self) -> int:
        return len(self.layers) * 2 * self.heads * self.width * BLOCK_TOKENS * self.dtype.itemsize

    def pages(self, layer: int) -> int:
        return -(-sum(each.nbytes for each in self.states[layer]) // self.block_bytes)

    @property
    def state_pages(self) -> int:
        return sum(map(self.pages, self.states))


class DevicePool:
    def __init__(self, shape: KvShape, limit_bytes: int, device: torch.device) -> None:
        self.shape = shape
        self.device = device
        self.block_bytes, self.state_pages = shape.block_bytes, shape.state_pages
        self.blocks = limit_bytes // self.block_bytes
        self._stream = CopyStream(device)
        self._copies: deque[tuple[Copy, set[int]]] = deque()

    @cached_property
    def _memory(self) -> Tensor:
        with torch.inference_mode(False):  # so that it can be changed between steps too
            size = (self.blocks, self.block_bytes)
            if self.device.type == "cpu":
                return _in_huge_pages(self.blocks * self.block_bytes).view(size)
            return torch.empty(size, dtype=torch.uint8, device=self.device)

    @property
    def kv(self) -> Tensor:
        """[blocks, layers, keys and values, heads, BLOCK_TOKENS * width]"""
        shape = self.shape
        return self._memory.view(shape.dtype).view(
            self.blocks, len(shape.layers), 2, shape.heads, -1
        )

    def read_state(self, layer: int, pages: Tensor) -> list[Tensor]:
        """A copy of a layer's state for each row of `pages`, which is [sequences, state_pages]."""
        rest, tensors = self._memory[self._pages_of(layer, pages)].flatten(1), []
        for like in self.shape.states[layer]:
            part, rest = rest[:, : like.nbytes], rest[:, like.nbytes :]
            copy = part.clone(memory_format=torch.contiguous_format)  # which aligns it
            tensors.append(copy.flatten().view(like.dtype).view(len(pages), *like.shape[1:]))
        return tensors

    def write_state(self, layer: int, pages: Tensor, tensors: Sequence[Tensor]) -> None:
        own = self._pages_of(layer, pages)
        parts = [each.contiguous().flatten(1).view(torch.uint8) for each in tensors]
        unused = own.shape[1] * self.block_bytes - sum(each.shape[1] for each in parts)
        joined = torch.cat([*parts, parts[0].new_zeros(len(own), unused)], dim=1)
        self._memory[own] = joined.view(*own.shape, -1)

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copy blocks within the pool. All sources are read before any target is written."""
        if not sources:
            return
        self._after_copies([*sources, *targets])
        if len(sources) == 1:  # as each turn begins, and it needs no index on the device
            self._memory[targets[0]].copy_(self._memory[sources[0]])
        else:
            self._memory[self._index(targets)] = self._memory[self._index(sources)]

    def clear(self, blocks: Sequence[int]) -> None:
        if blocks:
            self._after_copies(blocks)
            self._memory.index_fill_(0, self._index(blocks), 0)

    def read(self, block: int) -> Payload:
        """A block's bytes. On a CPU this is a view, valid until the block is next written."""
        self._after_copies([block])
        return self._memory[block].cpu().numpy()

    def write(self, block: int, payload: Payload) -> None:
        self._after_copies([block])
        if self._memory.is_cpu:
            self.read(block)[:] = payload
        else:
            self._memory[block].copy_(torch.from_numpy(payload.copy()))

    def copy_out(self, blocks: Sequence[int], targets: Iterable[Tensor]) -> Copy:
        return self._start(blocks, [*zip(targets, (self._memory[e] for e in blocks), strict=True)])

    def copy_in(self, sources: Mapping[int, Tensor]) -> Copy:
        return self._start(sources, [(self._memory[block], e) for block, e in sources.items()])

    def pending_copy(self, blocks: Sequence[int]) -> Copy | None:
        """The latest copy in flight to or from any of `blocks`, or None."""
        while self._copies and self._copies[0][0].is_done():
            self._copies.popleft()
        return next((e for e, own in reversed(self._copies) if not own.isdisjoint(blocks)), None)

    def free(self) -> None:
        """Give the memory back. Every block's content is lost."""
        while self._copies:
            self._copies.pop()[0].wait()
        self.__dict__.pop("_memory", None)

    def _start(self, blocks: Iterable[int], pairs: Pairs) -> Copy:
        self._copies.append((copy := self._stream.start(pairs), set(blocks)))
        return copy

    def _after_copies(self, blocks: Sequence[int]) -> None:
        if copy := self.pending_copy(blocks):
            copy.make_stream_wait()

    def _pages_of(self, layer: int, pages: Tensor) -> Tensor:
        first = sum(self.shape.pages(each) for each in self.shape.states if each < layer)
        return pages[:, first : first + self.shape.pages(layer)]

    def _index(self, blocks: Sequence[int]) -> Tensor:
        return upload(torch.tensor(blocks, device="cpu"), self.device)


def _in_huge_pages(size: int) -> Tensor:
    """Huge pages help, as attention reads all over the pool and restores touch fresh memory."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # the OS may have no huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)
