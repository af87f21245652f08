"""Prefill attention, for a span of several tokens: a chunk of a prompt, or an observation.

Its context is gathered from the pool, which happens once for each such span.
"""

import torch
from torch import Tensor

from rollouts.inference.embedded.spans import TokenSpan
from rollouts.inference.kv.keys import BLOCK_TOKENS, blocks_for
from rollouts.models.attention import attend
from rollouts.models.onednn import onednn_linear, suits_onednn

TILE_TOKENS = 256
MIN_TILED_WORK = 2**28
"""The multiplications that the scores of all layers must take for tiling to pay. Below this,
building a oneDNN kernel for a new shape, which the layers share, takes longer than it saves."""


class PrefillAttention:
    """Built once per span, and shared by all the layers with the same sliding window."""

    def __init__(self, span: TokenSpan, window: int | None, layers: int, like: Tensor) -> None:
        """`like` is a query of [1, heads, tokens, width]."""
        first = max(0, span.start - window + 1) // BLOCK_TOKENS if window else 0
        places = torch.arange(first * BLOCK_TOKENS, span.end, device=like.device)
        self._blocks = places.new_tensor(span.blocks[first : blocks_for(span.end)])
        self._context, self._has_past = len(places), span.start > 0
        self._has_window = span.end > (window or span.end)
        work = len(span.tokens) * len(places) * layers * like.shape[1] * like.shape[3]
        self._is_tiled = suits_onednn(like) and work >= MIN_TILED_WORK and not self._has_window
        self._mask = None
        if self._is_tiled:
            self._mask = like.new_ones(TILE_TOKENS, TILE_TOKENS).tril().log()
        elif self._has_past or self._has_window:
            distance = places[-len(span.tokens) :, None] - places
            self._mask = ((distance >= 0) & (distance < (window or span.end))).to(like.dtype).log()

    def __call__(self, own: list[Tensor], keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """`own` is the span's query, key and value. Gives [tokens, heads, width]."""
        query, key, value = own
        if self._has_past:
            key, value = (self._gather(each).to(query.dtype) for each in (keys, values))
        if self._is_tiled and self._mask is not None:
            return _tiled(query[0], key[0], value[0], scale, self._mask)
        if not (is_causal := self._mask is None):  # efficient CUDA kernels take no mask with GQA
            group = query.shape[1] // key.shape[1]
            key, value = (each.repeat_interleave(group, dim=1) for each in (key, value))
        return attend(
            query, key, value, self._mask, is_causal=is_causal, scale=scale, enable_gqa=is_causal
        )[0].transpose(0, 1)

    def _gather(self, table: Tensor) -> Tensor:
        """Gather the span's visible context from the blocks, as [1, heads, tokens, width]."""
        context = table[self._blocks].transpose(0, 1).flatten(1, 2)
        # Attention's fast kernels need each token's dimensions side by side.
        return context.contiguous()[None, :, : self._context]


def _tiled(query: Tensor, key: Tensor, value: Tensor, scale: float, causal: Tensor) -> Tensor:
    """Causal attention in tiles. Torch's CPU kernel computes masked scores, and is slow on AMD."""
    (heads, tokens, width), group = query.shape, len(query) // len(key)
    output = query.new_empty(tokens, heads, width)
    past = key.shape[1] - tokens
    keys, values = ([head.contiguous() for head in each] for each in (key, value))  # for speed
    for start in range(0, tokens, TILE_TOKENS):
        size = min(TILE_TOKENS, tokens - start)
        rows, end = slice(start, start + size), past + start + size
        for head in range(len(key)):
            own = slice(head * group, (head + 1) * group)
            scores = onednn_linear(query[own, rows] * scale, keys[head][:end])
            scores[:, :, -size:] += causal[:size, :size]
            torch.softmax(scores, dim=-1, out=scores)
            output[rows, own] = onednn_linear(scores, values[head][:end].T).transpose(0, 1)
    return output
