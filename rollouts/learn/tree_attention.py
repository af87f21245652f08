"""Attention over a tree of tokens, in which each sees its ancestors and nothing else.

Queries go in runs, and a run reads only its own keys and those on the path to it. So the cost is
near that of the separate branches, and not the square of the tree's size.
"""

from bisect import bisect_right
from typing import NamedTuple

import torch
from torch import Tensor

from rollouts.learn.packing import Tree
from rollouts.models.attention import attend

RUN_TOKENS = {"cpu": 128, "cuda": 2048}
"""A run ends with the first branch that makes it this long: smaller ones save too little."""


class _Run(NamedTuple):
    path: Tensor
    """The ancestors of its first node, which include those of all the others."""
    mask: Tensor | None
    """None for one plain sequence, whose mask could be far too large to hold."""


class TreeAttention:
    def __init__(self, tree: Tree, positions: Tensor) -> None:
        self._positions = positions
        self._last = positions.new_tensor(tree.last_descendant)
        self._runs: dict[int | None, list[_Run]] = {}
        size, depths = len(tree.tokens), tree.positions
        ends = [node for node in range(1, size) if depths[node] != depths[node - 1] + 1] + [size]
        self._sizes: list[int] = []
        start, least = 0, RUN_TOKENS[positions.device.type]
        while start < size:
            end = ends[min(bisect_right(ends, start + least - 1), len(ends) - 1)]
            self._sizes.append(end - start)
            start = end

    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        query, key = query.to(value.dtype), key.to(value.dtype)  # autocast rotates them in float32
        if window not in self._runs:
            self._runs[window] = self._plan(window, query.dtype)
        runs = self._runs[window]
        if query.is_cuda:  # in float32, only the kernel of quadratic memory takes grouped heads
            key, value = (
                e.repeat_interleave(query.shape[1] // e.shape[1], 1) for e in (key, value)
            )
        # Gathered once and split: each slice of its own would have a gradient of the whole size.
        paths, depths = torch.cat([run.path for run in runs]), [len(run.path) for run in runs]
        keys, values = (
            zip(each[:, :, paths].split(depths, 2), each.split(self._sizes, 2), strict=True)
            for each in (key, value)
        )
        outputs = [
            attend(
                queries,
                torch.cat(own_keys, 2),
                torch.cat(own_values, 2),
                run.mask,
                is_causal=run.mask is None,
                scale=scale,
                enable_gqa=not query.is_cuda,
            ).transpose(1, 2)
            for run, queries, own_keys, own_values in zip(
                runs, query.split(self._sizes, 2), keys, values, strict=True
            )
        ]
        return torch.cat(outputs, 1)

    def _plan(self, window: int | None, dtype: torch.dtype) -> list[_Run]:
        positions, last, runs = self._positions, self._last, []
        nodes = torch.arange(len(positions), device=positions.device)
        for own in nodes.split(self._sizes):
            path = nodes[(nodes < own[0]) & (last >= own[0])]
            is_plain = not len(path) and int(positions[own[-1]]) == len(own) - 1
            if is_plain and (window is None or window >= len(own)):
                runs.append(_Run(path, None))
                continue
            read = torch.cat([path, own])
            sees = (own[:, None] >= read) & (own[:, None] <= last[read])
            if window is not None:
                sees &= positions[own, None] - positions[read] < window
            runs.append(_Run(path, sees.to(dtype).log()))  # or each layer would keep such a copy
        return runs
