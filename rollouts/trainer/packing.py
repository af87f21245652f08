"""Packs examples into trees of tokens: no padding, and a shared prefix is computed once.

Siblings share their prompt, and often their first turns. A batch is cut where its examples share
least. Where a group is too large for one tree, what it shares becomes a trunk: a tree of its own,
whose keys and values its children read.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import numpy as np

from rollouts.types.examples import Example

MIN_TRUNK_SAVING = 256
"""The tokens that a trunk must save to be worth a forward pass of its own."""


@dataclass
class TokenTree:
    """The input of one forward pass: a prefix tree of tokens, in depth-first order."""

    depth: int = 0
    """The number of tokens in the trunks above this tree, which precede all its nodes."""
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    last_descendant: list[int] = field(default_factory=list)
    target_nodes: list[int] = field(default_factory=list)
    """For each target that this tree predicts, the node whose logits predict it."""
    target_tokens: list[int] = field(default_factory=list)
    target_places: list[int] = field(default_factory=list)
    """Each target's index among the targets of all the examples, in their order."""
    children: list["TokenTree"] = field(default_factory=list)

    @property
    def held_tokens(self) -> int:
        """The most tokens whose activations this tree and its children hold at once."""
        return len(self.tokens) + max((each.held_tokens for each in self.children), default=0)

    def walk(self) -> Iterator["TokenTree"]:
        yield self
        for child in self.children:
            yield from child.walk()


def pack(
    examples: Sequence[Example], max_tokens: int, part: int = 0, parts: int = 1
) -> list[TokenTree]:
    """Pack share number `part` of the batch, which is cut into `parts` shares of about equal work.

    A tree and its trunks have at most `max_tokens` nodes, where the examples' lengths allow. With
    `max_tokens` of 1, each example is a tree of its own.
    """
    packer = _Packer(examples, max_tokens)
    start, end = packer.share(part, parts)
    return packer.trees(start, end, 0) if start < end else []


class _Packer:
    """Sorts the examples by their tokens, so that those with a common prefix form one range."""

    def __init__(self, examples: Sequence[Example], max_tokens: int) -> None:
        self._limit = max_tokens
        firsts = accumulate((len(each.targets) for each in examples), initial=0)
        rows = [
            (e.token_ids[: e.targets[-1]], at, e) for e, at in zip(examples, firsts, strict=False)
        ]
        self._rows = sorted(rows, key=lambda row: row[0])
        inputs = [row[0] for row in self._rows]
        self._shared = [0, *(_shared(*pair) if max_tokens > 1 else 0 for pair in pairwise(inputs))]
        added = (len(each) - old for each, old in zip(inputs, self._shared, strict=False))
        self._added = [0, *accumulate(added)]

    def share(self, part: int, parts: int) -> tuple[int, int]:
        def cut(number: int) -> int:
            wanted = self._added[-1] * number / parts
            return min(range(len(self._added)), key=lambda at: abs(self._added[at] - wanted))

        return cut(part), len(self._rows) if part + 1 == parts else cut(part + 1)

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
        return [each for each in trees if each.tokens]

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
        tree = TokenTree(depth)
        path: list[int] = []  # the nodes of the example before
        for number in range(start, end):
            whole, first_place, example = self._rows[number]
            inputs, first = whole[depth:until], len(tree.tokens)
            old = min(len(inputs), self._shared[number] - depth) if number > start else 0
            tree.tokens += inputs[old:]
            tree.positions += range(depth + old, depth + len(inputs))
            tree.last_descendant += [0] * (len(inputs) - old)
            for node in path[old:]:
                tree.last_descendant[node] = first - 1
            path[old:] = range(first, len(tree.tokens))
            for place, target in enumerate(example.targets, first_place):
                if depth < target <= depth + len(inputs):
                    tree.target_nodes.append(path[target - 1 - depth])
                    tree.target_tokens.append(example.token_ids[target])
                    tree.target_places.append(place)
        for node in path:
            tree.last_descendant[node] = len(tree.tokens) - 1
        return tree


def _shared(one: list[int], other: list[int]) -> int:
    size = min(len(one), len(other))
    unlike = np.flatnonzero(np.array(one[:size]) != np.array(other[:size]))
    return int(unlike[0]) if len(unlike) else size
