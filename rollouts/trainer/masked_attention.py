"""Tree attention by torch's `scaled_dot_product_attention`, on any device and in any dtype.

Short branches share one call, under a mask of a few rows. A long branch is cut into tiles, whose
masks are views of one shared banded mask.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollouts.models.attention import attend
from rollouts.trainer.packing import TokenTree
from rollouts.trainer.tree_attention import Branch, branches_of, nodes_of

RUN_TOKENS = {"cpu": 128, "cuda": 512}
"""Branches under this length are joined until they reach it: smaller calls save too little."""
TILE_TOKENS = {"cpu": 256, "cuda": 1024}
MASK_ALIGNMENT = {"cpu": 1, "cuda": 8}
"""CUDA's kernel wants each row of a mask to begin at a multiple of this."""


class _Tile(NamedTuple):
    keys: slice
    mask: Tensor | None
    """None means plain causal attention."""


class _Run(NamedTuple):
    path: Tensor
    sizes: list[int]
    tiles: list[_Tile]


class MaskedAttention:
    def __init__(self, tree: TokenTree, window: int | None, like: Tensor) -> None:
        self._tree, self._window, self._dtype, self._device = tree, window, like.dtype, like.device
        self._longest = int(tree.positions.max()) + 1
        self._bands: dict[int, Tensor] = {}
        self._runs = [
            self._plan_long(run[0]) if len(run) == 1 else self._plan_short(run)
            for run in _runs(branches_of(tree), RUN_TOKENS[like.device.type])
        ]
        self._paths = torch.cat([run.path for run in self._runs]).to(like.device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        if query.is_cuda:  # with a mask, only the kernel of quadratic memory takes grouped heads
            key, value = (
                e.repeat_interleave(query.shape[1] // e.shape[1], 1) for e in (key, value)
            )
        # Gather once and split, since each separate slice would get a full-size gradient.
        depths, sizes = [len(e.path) for e in self._runs], [sum(e.sizes) for e in self._runs]
        keys, values = (
            zip(
                each[:, :, self._paths].split(depths, 2),
                each.split([self._tree.depth, *sizes], 2)[1:],
                strict=True,
            )
            for each in (key, value)
        )
        queries = iter(query.split([size for run in self._runs for size in run.sizes], 2))
        outputs = []
        for run, *parts in zip(self._runs, keys, values, strict=True):
            read_keys, read_values = (torch.cat(e, 2) if len(run.path) else e[1] for e in parts)
            outputs += [
                attend(
                    *(next(queries), read_keys[:, :, tile.keys], read_values[:, :, tile.keys]),
                    tile.mask,
                    is_causal=tile.mask is None,
                    scale=scale,
                    enable_gqa=not query.is_cuda,
                ).transpose(1, 2)
                for tile in run.tiles
            ]
        return torch.cat(outputs, 1)

    def _plan_long(self, branch: Branch) -> _Run:
        path, size = nodes_of(branch.seen(self._window)), len(branch.own)
        if not len(path) and size <= (self._window or size):
            return _Run(path, [size], [_Tile(slice(None), None)])
        rows, sizes, tiles = TILE_TOKENS[self._device.type], [], []
        for start in range(len(path), len(path) + size, rows):
            end = min(start + rows, len(path) + size)
            first = max(0, start + 1 - self._window) if self._window else 0
            sizes.append(end - start)
            tiles.append(_Tile(slice(first, end), self._causal(end - start, end - first)))
        return _Run(path, sizes, tiles)

    def _causal(self, queries: int, keys: int) -> Tensor:
        """A causal mask whose last query lines up with the last key, as a view of a shared band."""
        step, longest = MASK_ALIGNMENT[self._device.type], self._longest
        rows, shift = min(TILE_TOKENS[self._device.type], longest), keys % step
        width = -(-min(longest, rows + (self._window or longest)) // step) * step
        if shift not in self._bands:
            ends = torch.arange(width + shift - rows, width + shift, device="cpu")
            columns = torch.arange(width + step * bool(shift), device="cpu")
            self._bands[shift] = self._mask(ends[:, None] - columns)
        return self._bands[shift][-queries:, width + shift - keys : width + shift]

    def _plan_short(self, run: list[Branch]) -> _Run:
        """Plan one call for short branches. The first one's path has all earlier ancestors."""
        tree, path = self._tree, nodes_of(run[0].path)
        own = torch.arange(run[0].own.start, run[-1].own.stop, device="cpu")
        positions = torch.from_numpy(np.r_[: tree.depth, tree.positions])
        last = torch.from_numpy(np.r_[np.full(tree.depth, len(tree.tokens)), tree.last_descendant])
        if self._window:
            path = path[positions[path] > positions[own].min() - self._window]
        read = torch.cat([path, own])
        is_ancestor = (own[:, None] >= read) & (own[:, None] <= last[read] + tree.depth)
        distance = torch.where(is_ancestor, positions[own, None] - positions[read], -1)
        return _Run(path, [len(own)], [_Tile(slice(None), self._mask(distance))])

    def _mask(self, distance: Tensor) -> Tensor:
        """An additive mask. Each layer would keep its own converted copy of a boolean one."""
        sees = (distance >= 0) & (distance < (self._window or 2**62))
        return sees.to(self._device).to(self._dtype).log()


def _runs(branches: list[Branch], least: int) -> Iterator[list[Branch]]:
    run: list[Branch] = []
    for branch in branches:
        if run and max(len(branch.own), branch.own.start - run[0].own.start) >= least:
            yield run
            run = []
        run.append(branch)
    yield run
