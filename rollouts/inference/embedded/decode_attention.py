"""Decode attention, for sequences that each add one token. It reads their KV in place in the pool.

Both of attention's products are weighted sums of rows, which `embedding_bag` computes without
gathering them. A block keeps a head's keys as one row for each dimension, so the query weighs
those rows into the block's scores. It keeps the values as one row for each token.
"""

from collections.abc import Sequence
from math import log

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from rollouts.inference.embedded.spans import TokenSpan
from rollouts.inference.kv.device import DevicePool
from rollouts.inference.kv.keys import BLOCK_TOKENS, blocks_for


class DecodeAttention:
    """Built once per step, and shared by all the layers with the same sliding window."""

    def __init__(
        self, pool: DevicePool, spans: Sequence[TokenSpan], heads: int, window: int | None
    ) -> None:
        kv, shape = pool.kv, pool.shape
        self._memory, self._layer_size, self._width = kv.view(-1), kv.stride(1), shape.width

        def steps(count: int) -> Tensor:
            return torch.arange(count, device=pool.device)

        # A tile is one block as one query sees it. Those of one query are adjacent.
        sequence, block, low, high = _visible_blocks(spans, window, pool.device)
        self._query, order = (sequence[:, None] * heads + steps(heads)).flatten().sort(stable=True)
        self._bounds = torch.searchsorted(self._query, steps(len(spans) * heads + 1))
        entry = order // heads
        kv_head = self._query % heads // (heads // shape.heads)
        place = block[entry] * (kv.stride(0) // kv.stride(3)) + kv_head
        low, high, tokens = low[entry, None], high[entry, None], steps(BLOCK_TOKENS)
        self._hidden = ((tokens < low) | (tokens >= high)).flatten().nonzero()[:, 0]
        # Masked tokens point at a written value, because a weight of 0 times NaN is NaN.
        values = (place[:, None] + shape.heads) * BLOCK_TOKENS + tokens.minimum(high - 1)
        kind = torch.int32 if kv.numel() < 2**31 else torch.int64
        self._key_rows = (place * shape.width).to(kind)[:, None] + steps(shape.width).to(kind)
        self._value_rows = values.flatten().to(kind)
        self._first_values = (self._bounds[:-1] * BLOCK_TOKENS).to(kind)

    def __call__(self, layer: int, queries: Tensor, scale: float) -> Tensor:
        """`layer` indexes attention layers. Queries and output: [sequences, heads, width]."""
        memory = self._memory[layer * self._layer_size :]
        scaled = queries.to(memory.dtype) * (scale / log(2))
        weights = scaled.reshape(-1, self._width).index_select(0, self._query)
        keys = memory.view(-1, BLOCK_TOKENS)
        scores = embedding_bag(self._key_rows, keys, mode="sum", per_sample_weights=weights)
        scores = scores.float()
        scores.view(-1).index_fill_(0, self._hidden, -torch.inf)
        top = self._by_query(scores.amax(dim=1, keepdim=True), "max")
        probs = scores.sub_(top.index_select(0, self._query)).exp2_()  # faster than exp
        total = self._by_query(probs.sum(1, keepdim=True), "sum")
        probs.mul_(total.reciprocal_().index_select(0, self._query))
        output = embedding_bag(
            self._value_rows,
            memory.view(-1, self._width),
            self._first_values,
            mode="sum",
            per_sample_weights=probs.flatten().to(memory.dtype),
        )
        return output.to(queries.dtype).view(queries.shape)

    def _by_query(self, tiles: Tensor, mode: str) -> Tensor:
        return torch.segment_reduce(tiles, mode, offsets=self._bounds, unsafe=True)


def _visible_blocks(
    spans: Sequence[TokenSpan], window: int | None, device: torch.device
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each block attended to: its sequence, its pool index, and its visible token range."""
    lows = [max(0, span.end - (window or span.end)) for span in spans]
    ranges = [
        range(low // BLOCK_TOKENS, blocks_for(e.end)) for low, e in zip(lows, spans, strict=True)
    ]
    blocks = [
        block
        for own, e in zip(ranges, spans, strict=True)
        for block in e.blocks[own.start : own.stop]
    ]
    table = [
        (len(own), own.start, low, e.end) for own, low, e in zip(ranges, lows, spans, strict=True)
    ]
    count, first, low, end = torch.tensor(table, device=device).T
    sequence = torch.repeat_interleave(count, output_size=len(blocks))
    rank = torch.arange(len(blocks), device=device) - (count.cumsum(0) - count - first)[sequence]
    start = rank * BLOCK_TOKENS
    return sequence, sequence.new_tensor(blocks), low[sequence] - start, end[sequence] - start
