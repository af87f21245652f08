"""Attention for one engine step: it stores the new KV in the device pool, and attends over it.

Only a span that continues a context with several tokens has that context gathered, which happens
once for an observation, and once for each chunk of a long prompt.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rollouts.engines.embedded.decode_attention import DecodeAttention
from rollouts.engines.embedded.spans import Span
from rollouts.kv.device import DevicePool
from rollouts.kv.keys import BLOCK_TOKENS, blocks_for


class PagedAttention:
    def __init__(self, pool: DevicePool, spans: Sequence[Span]) -> None:
        self._pool, width = pool, pool.shape.width
        self._keys = pool.kv[:, :, 0].unflatten(-1, (width, BLOCK_TOKENS)).transpose(-1, -2)
        self._values = pool.kv[:, :, 1].unflatten(-1, (BLOCK_TOKENS, width))
        places = [
            (span.blocks[place // BLOCK_TOKENS], place % BLOCK_TOKENS)
            for span in spans
            for place in range(span.start, span.end)
        ]
        self._new_blocks, self._new_slots = torch.tensor(places, device=pool.device).T
        self._decoding = [span for span in spans if len(span.tokens) == 1]
        self._decoders: dict[tuple[int, int | None], DecodeAttention] = {}
        ends = accumulate(len(span.tokens) for span in spans)
        self._readers = [
            _Reader(span, slice(end - len(span.tokens), end), pool.device)
            for span, end in zip(spans, ends, strict=True)
            if len(span.tokens) > 1
        ]

    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        layer, scale = self._pool.shape.layers.index(layer), scale or query.shape[-1] ** -0.5
        keys, values = self._keys[:, layer], self._values[:, layer]
        keys[self._new_blocks, :, self._new_slots] = key[0].transpose(0, 1)
        values[self._new_blocks, :, self._new_slots] = value[0].transpose(0, 1)
        outputs = []
        if count := len(self._decoding):
            decoder = self._decoder(query.shape[1], window)
            outputs.append(decoder(layer, query[0, :, :count].transpose(0, 1), scale))
        for reader in self._readers:
            own = [each[:, :, reader.rows] for each in (query, key, value)]
            if reader.has_past:
                own[1:] = reader.gather(keys, window), reader.gather(values, window)
            mask = reader.mask(window, query.dtype)
            output = scaled_dot_product_attention(
                own[0], own[1], own[2], mask, is_causal=mask is None, scale=scale, enable_gqa=True
            )
            outputs.append(output[0].transpose(0, 1))
        return (torch.cat(outputs) if outputs[1:] else outputs[0])[None]

    def _decoder(self, heads: int, window: int | None) -> DecodeAttention:
        if (heads, window) not in self._decoders:
            self._decoders[heads, window] = DecodeAttention(
                self._pool, self._decoding, heads, window
            )
        return self._decoders[heads, window]


class _Reader:
    """A span of several tokens."""

    def __init__(self, span: Span, rows: slice, device: torch.device) -> None:
        self.rows, self.has_past = rows, span.start > 0
        self._span = span
        self._blocks = torch.tensor(span.blocks[: blocks_for(span.end)], device=device)
        self._masks: dict[int | None, Tensor] = {}

    def gather(self, table: Tensor, window: int | None) -> Tensor:
        """From [blocks, heads, tokens, width] to [1, heads, the context that it sees, width]."""
        first = self._first_seen(window)
        context = table[self._blocks[first // BLOCK_TOKENS :]].transpose(0, 1).flatten(1, 2)
        # Attention's fast kernels need each token's dimensions side by side.
        return context.contiguous()[None, :, : self._span.end - first]

    def mask(self, window: int | None, dtype: torch.dtype) -> Tensor | None:
        """None where plain causal attention is right."""
        span, device = self._span, self._blocks.device
        if not self.has_past and span.end <= (window or span.end):
            return None
        if window not in self._masks:
            places = torch.arange(self._first_seen(window), span.end, device=device)
            distance = places[-len(span.tokens) :, None] - places
            is_seen = (distance >= 0) & (distance < (window or span.end))
            self._masks[window] = is_seen.to(dtype).log()
        return self._masks[window]

    def _first_seen(self, window: int | None) -> int:
        first = max(0, self._span.start - window + 1) if window else 0
        return first - first % BLOCK_TOKENS
