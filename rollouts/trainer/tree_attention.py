"""Attention over a tree of tokens, in which each sees its ancestors and nothing else.

A branch reads only its own keys and those on the path to it. So the cost is near that of the
separate branches, and no mask grows with the square of the tree's size.
"""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollouts.trainer.packing import TokenTree

KeysAndValues = Mapping[int, tuple[Tensor, Tensor]]
"""The keys and values of each layer, by layer index."""


class Branch(NamedTuple):
    """Adjacent nodes, each the child of the one before. The trunks' tokens are numbered first."""

    own: range
    path: list[range]
    """The ancestors of the branch's first node."""

    def seen(self, window: int | None) -> list[range]:
        """The part of `path` that is within the sliding window of the branch's first node."""
        if window is None:
            return self.path
        left, parts = window - 1, list[range]()
        for part in reversed(self.path):
            if left > 0:
                parts.insert(0, part[-left:])
                left -= len(part)
        return parts


class AttentionKind(NamedTuple):
    heads: int
    kv_heads: int
    width: int
    value_width: int
    window: int | None


Kernel = Callable[[Tensor, Tensor, Tensor, float | None], Tensor]
"""Attention from a tree's queries, the keys and values of its trunks and itself, and a scale."""
Planner = Callable[[TokenTree, int | None, Tensor], Kernel]
"""Builds a `Kernel` from a tree, a sliding window, and a tensor like the queries."""


def branches_of(tree: TokenTree) -> list[Branch]:
    depths, offset = tree.positions, tree.depth
    forks = (np.flatnonzero(np.diff(depths) != 1) + 1).tolist()
    branches, path = [], [range(offset)]
    for start, end in pairwise([0, *forks, len(depths)]):
        kept, left = [], int(depths[start])
        for part in path:
            if left > 0 and part:
                kept.append(part[:left])
                left -= len(part)
        branches.append(Branch(range(offset + start, offset + end), kept))
        path = [*kept, branches[-1].own]
    return branches


def nodes_of(parts: list[range]) -> Tensor:
    pieces = [torch.arange(each.start, each.stop, device="cpu") for each in parts or [range(0)]]
    return torch.cat(pieces)


class TreeAttention:
    def __init__(self, tree: TokenTree, past: KeysAndValues, planner: Planner) -> None:
        self._kept: dict[int, tuple[Tensor, Tensor]] = {}
        self._keeps = bool(tree.children)
        self.kinds: set[AttentionKind] = set()
        self._tree, self._past, self._planner = tree, past, planner
        self._kernels: dict[int | None, Kernel] = {}

    def take_kept(self) -> KeysAndValues:
        """Take the KV that a trunk's children read. A later recomputation keeps no KV."""
        kept, self._kept, self._keeps = self._kept, {}, False
        return kept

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
        sizes = (query.shape[1], key.shape[1], key.shape[3], value.shape[3])
        self.kinds.add(AttentionKind(*sizes, window))
        if self._past:
            key, value = (
                torch.cat(e, 2) for e in zip(self._past[layer], (key, value), strict=True)
            )
        if self._keeps:
            self._kept[layer] = key, value
        if window not in self._kernels:
            self._kernels[window] = self._planner(self._tree, window, query)
        return self._kernels[window](query, key, value, scale)
