"""Attention for one engine step: it stores the new KV in the device pool, and attends over it."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from rollouts.inference.embedded.decode_attention import DecodeAttention
from rollouts.inference.embedded.reading_attention import PrefillAttention
from rollouts.inference.embedded.spans import TokenSpan
from rollouts.inference.kv.device import DevicePool
from rollouts.inference.kv.keys import BLOCK_TOKENS


class PagedAttention:
    def __init__(self, pool: DevicePool, spans: Sequence[TokenSpan]) -> None:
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
        self._prefillers: dict[int | None, list[PrefillAttention]] = {}
        self._prefilling = [
            (span, slice(end - len(span.tokens), end))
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
        keys[self._new_blocks, :, self._new_slots] = key[0].transpose(0, 1).to(keys.dtype)
        values[self._new_blocks, :, self._new_slots] = value[0].transpose(0, 1).to(keys.dtype)
        outputs = []
        if count := len(self._decoding):
            decoder = self._decoder(query.shape[1], window)
            outputs.append(decoder(layer, query[0, :, :count].transpose(0, 1), scale))
        if window not in self._prefillers:
            layers = len(self._pool.shape.layers)
            self._prefillers[window] = [
                PrefillAttention(span, window, layers, query) for span, _ in self._prefilling
            ]
        for prefiller, (_, rows) in zip(self._prefillers[window], self._prefilling, strict=True):
            own = [each[:, :, rows] for each in (query, key, value)]
            outputs.append(prefiller(own, keys, values, scale))
        return (torch.cat(outputs) if outputs[1:] else outputs[0])[None]

    def _decoder(self, heads: int, window: int | None) -> DecodeAttention:
        if (heads, window) not in self._decoders:
            self._decoders[heads, window] = DecodeAttention(
                self._pool, self._decoding, heads, window
            )
        return self._decoders[heads, window]
