"""All that a fused step reads besides weights and KV, as one array that reaches a GPU in one copy.

Each part of the array has a place that depends only on the step's `Padding`, so that a CUDA graph
finds it there. A padding token writes no KV, and is in no tile.
"""

from array import array
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor

from rollouts.inference.embedded.spans import TokenSpan
from rollouts.inference.kv.keys import BLOCK_TOKENS, blocks_for
from rollouts.models.devices import pinned_for

Window = int | None


class Tile(NamedTuple):
    """Adjacent tokens of one sequence, and the blocks that they attend to."""

    row: int
    tokens: int
    position: int
    table_start: int
    first_block: int
    end_block: int


class Tiling(NamedTuple):
    windows: tuple[Window, ...]
    """The distinct sliding windows of the model's layers. None is full attention."""
    tile_tokens: int
    splits: int
    """A batch's decoding is cut into about this many parts of equal length, to fill the GPU."""


class Padding(NamedTuple):
    tokens: int
    sequences: int
    has_prefill: bool


class StepInputs:
    def __init__(
        self, padding: Padding, tiling: Tiling, table_blocks: int, device: torch.device
    ) -> None:
        tokens, sequences, has_prefill = self.padding = padding
        self._tiling, fields = tiling, len(Tile._fields)
        tiles = (tokens // tiling.tile_tokens + sequences) * has_prefill
        by_window = [sequences + 1, (sequences + tiling.splits) * fields, tiles * fields]
        sizes = [tokens, tokens, tokens, sequences, *by_window * len(tiling.windows)]
        # Even, since Triton compiles a kernel again for a pointer that is not aligned to 16 bytes.
        self._starts = [0, *accumulate(size + size % 2 for size in sizes)]
        self._memory = torch.zeros(self._starts[-1] + table_blocks, dtype=torch.long, device=device)
        parts = [self._memory[at : at + n] for at, n in zip(self._starts, sizes, strict=False)]
        self.tokens, self.positions, self.slots, self.rows = parts[:4]
        self.bounds, self.splits, self.tiles = (
            dict(zip(tiling.windows, parts[first::3], strict=True)) for first in (4, 5, 6)
        )
        self.table: Tensor = self._memory[self._starts[-1] :]

    def fill(self, spans: Sequence[TokenSpan]) -> int:
        """Upload a step's inputs (one-token spans first). Returns how many spans want logits."""
        firsts = [0, *accumulate(len(span.tokens) for span in spans)]
        tables = [span.blocks[: blocks_for(span.end)] for span in spans]
        placed = list(zip(spans, firsts, accumulate(map(len, tables), initial=0), strict=False))
        slots = [
            span.blocks[place // BLOCK_TOKENS] * BLOCK_TOKENS + place % BLOCK_TOKENS
            for span in spans
            for place in range(span.start, span.end)
        ]
        rows = [first + len(span.tokens) - 1 for span, first, _ in placed if span.wants_logits]
        parts = [
            [token for span in spans for token in span.tokens],
            [place for span in spans for place in range(span.start, span.end)],
            slots + [-1] * (self.padding.tokens - len(slots)),
            rows,
        ]
        for window in self._tiling.windows:
            bounds, splits = self._split([e for e in placed if len(e[0].tokens) == 1], window)
            tiles = self._tile([each for each in placed if len(each[0].tokens) > 1], window)
            parts += [bounds, [*chain(*splits)], [*chain(*tiles)]]
        numbers = array("q")
        for part, end in zip(parts, self._starts[1:], strict=True):
            numbers.fromlist(part)
            numbers.frombytes(bytes(8 * (end - len(numbers))))
        numbers.fromlist([*chain(*tables)])
        source = pinned_for(self._memory.device, torch.frombuffer(numbers, dtype=torch.long))
        self._memory[: len(source)].copy_(source, non_blocking=True)
        return len(rows)

    def take_tokens(self, samples: Tensor) -> None:
        """Replace each token that names a row of `samples` with the token in that row."""
        rows = self.tokens.bitwise_not().clamp_(min=0)
        torch.where(self.tokens < 0, samples[rows, 0].long(), self.tokens, out=self.tokens)

    def _split(
        self, placed: list[tuple[TokenSpan, int, int]], window: Window
    ) -> tuple[list[int], list[Tile]]:
        seen = [_seen_blocks(span.start, span.end, window) for span, _, _ in placed]
        most = -(-sum(map(len, seen)) // self._tiling.splits)
        bounds, splits = [0], list[Tile]()
        for (span, row, table), blocks in zip(placed, seen, strict=True):
            size = -(-len(blocks) // -(-len(blocks) // most))
            splits += [
                Tile(row, 1, span.start, table, first, min(first + size, blocks.stop))
                for first in blocks[::size]
            ]
            bounds.append(len(splits))
        return bounds + bounds[-1:] * (self.padding.sequences - len(placed)), splits

    def _tile(self, placed: list[tuple[TokenSpan, int, int]], window: Window) -> list[Tile]:
        """Cut prefill spans into tiles, longest context first, so none is left running alone."""
        size, tiles = self._tiling.tile_tokens, []
        for span, row, table in placed:
            for start in range(span.start, span.end, size):
                count = min(size, span.end - start)
                seen = _seen_blocks(start, start + count, window)
                tiles.append(
                    Tile(row + start - span.start, count, start, table, seen.start, seen.stop)
                )
        return sorted(tiles, key=lambda tile: tile.first_block - tile.end_block)


def _seen_blocks(start: int, end: int, window: Window) -> range:
    return range(max(0, start + 1 - window) // BLOCK_TOKENS if window else 0, blocks_for(end))
