"""Packs examples into trees of tokens: no padding, and a shared prefix is computed once.

Siblings share their prompt, and often their first turns. A batch is cut where its examples share
least. Where a group is too large for one tree, what it shares becomes a trunk: a tree of its own,
whose keys and values its children read.
"""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from rollouts.trainer.shares import common_prefix
from rollouts.types.examples import Example

MIN_TRUNK_SAVING = 256
"""The tokens that a trunk must save to be worth a forward pass of its own."""

Numbers = NDArray[np.int64]
_NONE: Numbers = np.empty(0, np.int64)
_TOKEN_MASK = 2**32 - 1


@dataclass
class TokenTree:
    """The input of one forward pass: a prefix tree of tokens, in depth-first order."""

    tokens: Numbers
    positions: Numbers
    last_descendant: Numbers
    targets: Numbers
    """A column for each target that this tree predicts. Its rows are the node whose logits predict
    it, its token, and its index among the targets of all the examples, in their order."""
    depth: int = 0
    """The number of tokens in the trunks above this tree, which precede all its nodes."""
    children: list["TokenTree"] = field(default_factory=list)
    routing: NDArray[np.uint8] | None = None
    """A row for each of `targets`, if any example of the batch has routing."""

    @property
    def held_tokens(self) -> int:
        """The most tokens whose activations this tree and its children hold at once."""
        return len(self.tokens) + max((each.held_tokens for each in self.children), default=0)

    def walk(self) -> Iterator["TokenTree"]:
        yield self
        for child in self.children:
            yield from child.walk()


def idle_tree() -> TokenTree:
    """A tree with no target, for a rank that has to run a pass because another rank does."""
    tokens, positions, last_descendant = np.array([[0, 0], [0, 1], [1, 1]])
    return TokenTree(tokens, positions, last_descendant, _NONE.reshape(3, 0))


def pack(examples: Sequence[Example], max_tokens: int) -> list[TokenTree]:
    """A tree and its trunks have at most `max_tokens` nodes, where the examples' lengths allow.

    With `max_tokens` of 1, each example is a tree of its own.
    """
    return _Packer(examples, max_tokens).trees(0, len(examples), 0) if examples else []


class _Packer:
    """Sorts the examples by their tokens, so that those with a common prefix form one range."""

    def __init__(self, examples: Sequence[Example], max_tokens: int) -> None:
        self._limit = max_tokens
        self._routing_bytes = max(len(each.routing) // len(each.targets) for each in examples)
        firsts = accumulate((len(each.targets) for each in examples), initial=0)
        rows: list[tuple[Any, int, Example]] = [
            (_keys(each), at, each) for each, at in zip(examples, firsts, strict=False)
        ]
        self._rows = sorted(rows, key=lambda row: row[0])
        inputs = [row[0] for row in self._rows]
        self._shared = [0, *(common_prefix(*pair) * (max_tokens > 1) for pair in pairwise(inputs))]
        added = (len(each) - old for each, old in zip(inputs, self._shared, strict=False))
        self._added = [0, *accumulate(added)]

    def trees(self, start: int, end: int, depth: int) -> list[TokenTree]:
        """Pack the examples from `start` to `end`, whose first `depth` tokens are in trunks."""
        trees, cuts = [], list[list[int]]()
        for first, last, trunk in self._branches(start, end, depth):
            if trunk:
                trees.append(self._grow(first, last, depth, trunk))
                trees[-1].children = self.trees(first, last, trunk)
            elif cuts and cuts[-1][1] == first and self._fits(cuts[-1][0], last, depth):
                cuts[-1][1] = last
            else:
                cuts.append([first, last])
        trees += [self._grow(first, last, depth) for first, last in cuts]
        return [each for each in trees if len(each.tokens)]

    def _branches(self, start: int, end: int, depth: int) -> Iterator[tuple[int, int, int]]:
        """Yield the largest ranges that fit one tree or get a trunk, with the trunk's end or 0."""
        stack = [(start, end)]
        while stack:
            start, end = stack.pop()
            least = min(self._shared[start + 1 : end], default=0)
            if end - start == 1 or self._fits(start, end, depth) or self._fits(start, end, least):
                yield start, end, 0
                continue
            passes = min(end - start, -(-self._size(start, end, least) // self._room(least)))
            if (least - depth) * (passes - 1) > min(MIN_TRUNK_SAVING, self._limit // 8):
                yield start, end, least
            else:
                forks = [at for at in range(start + 1, end) if self._shared[at] == least]
                stack += reversed(list(pairwise([start, *forks, end])))

    def _size(self, start: int, end: int, depth: int) -> int:
        return self._shared[start] + self._added[end] - self._added[start] - depth

    def _room(self, depth: int) -> int:
        """A tree's token budget below `depth`. It has a floor, so that a pass is worth its cost."""
        return max(self._limit - depth, self._limit // 4, 1)

    def _fits(self, start: int, end: int, depth: int) -> bool:
        return self._size(start, end, depth) <= self._room(depth)

    def _grow(self, start: int, end: int, depth: int, until: int | None = None) -> TokenTree:
        size = self._size(start, end, depth) if until is None else until - depth
        tokens, positions, last_descendant = np.empty((3, max(0, size)), np.int64)
        path, first, targets, routing = _NONE, 0, [], []  # `path` has the last example's nodes
        for number in range(start, end):
            whole, first_place, example = self._rows[number]
            inputs = np.asarray(whole)[depth:until]
            old = min(len(inputs), self._shared[number] - depth) if number > start else 0
            new = np.arange(first, first + len(inputs) - old)
            tokens[new], positions[new] = inputs[old:], new - first + depth + old
            last_descendant[path[old:]] = first - 1
            path, first = np.concatenate([path[:old], new]), first + len(new)
            every = np.asarray(example.targets)
            low, high = np.searchsorted(every, [depth, depth + len(inputs)], side="right")
            own, places = every[low:high], np.arange(first_place + low, first_place + high)
            targets.append([path[own - 1 - depth], np.asarray(example.token_ids)[own], places])
            routing += [self._routing_of(example)[low:high]] if self._routing_bytes else []
        last_descendant[path] = first - 1
        tree = TokenTree(
            tokens & _TOKEN_MASK, positions, last_descendant, np.hstack(targets), depth
        )
        tree.routing = np.concatenate(routing) if routing else None
        return tree

    def _routing_of(self, example: Example) -> NDArray[np.uint8]:
        routing = example.routing or b"\xff" * self._routing_bytes * len(example.targets)
        return np.frombuffer(routing, np.uint8).reshape(-1, self._routing_bytes)


def _keys(example: Example) -> Sequence[int]:
    """Its inputs, each with a hash of any routing above it: tokens routed apart are not shared."""
    if not example.routing:
        return example.inputs
    keys, width = array("q", example.inputs), len(example.routing) // len(example.targets)
    for number, target in enumerate(example.targets):
        keys[target - 1] |= crc32(example.routing[number * width : (number + 1) * width]) >> 1 << 32
    return keys
