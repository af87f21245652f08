"""Packs examples into trees of tokens: no padding, and a shared prefix is computed once.

Siblings share their prompt, and often their first turns. A batch that needs several trees is cut
where its examples share least, so a group stays together unless it is too large for one.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise, starmap

from rollouts.learn.examples import Example


@dataclass
class Tree:
    """Its nodes are tokens, depth first."""

    numbers: list[int] = field(default_factory=list)
    """Of its examples, among those that were packed."""
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    last_descendant: list[int] = field(default_factory=list)
    target_nodes: list[int] = field(default_factory=list)
    """For each target of each example, the node whose logits predict it."""
    target_tokens: list[int] = field(default_factory=list)


def pack(examples: Sequence[Example], max_tokens: int) -> list[Tree]:
    """Trees of at most `max_tokens` nodes, except where one example alone is longer."""
    if not examples:
        return []
    order = sorted(range(len(examples)), key=lambda number: _inputs(examples[number]))
    inputs = [_inputs(examples[number]) for number in order]
    shared = [0, *starmap(_shared, pairwise(inputs))]
    added = [0, *accumulate(len(each) - old for each, old in zip(inputs, shared, strict=True))]

    def fits(start: int, end: int) -> bool:
        return shared[start] + added[end] - added[start] <= max_tokens

    cuts = [0]
    for start, end in _branches(shared, fits):
        if start and not fits(cuts[-1], end):
            cuts.append(start)
    return [
        _grow(examples, order[start:end], [0, *shared[start + 1 : end]])
        for start, end in pairwise([*cuts, len(order)])
    ]


def _branches(shared: list[int], fits: Callable[[int, int], bool]) -> Iterator[tuple[int, int]]:
    """The largest runs of examples that fit, and that are all the leaves of one branch."""
    stack = [(0, len(shared))]
    while stack:
        start, end = stack.pop()
        if end - start == 1 or fits(start, end):
            yield start, end
        else:
            least = min(shared[start + 1 : end])
            forks = [place for place in range(start + 1, end) if shared[place] == least]
            stack += reversed(list(pairwise([start, *forks, end])))


def _grow(examples: Sequence[Example], numbers: list[int], shared: list[int]) -> Tree:
    tree = Tree(numbers)
    path: list[int] = []  # the nodes of the example before
    for number, old in zip(numbers, shared, strict=True):
        example, start = examples[number], len(tree.tokens)
        inputs = _inputs(example)
        tree.tokens += inputs[old:]
        tree.positions += range(old, len(inputs))
        tree.last_descendant += [0] * (len(inputs) - old)
        path[old:] = range(start, len(tree.tokens))
        for node in path:
            tree.last_descendant[node] = path[-1]
        tree.target_nodes += [path[target - 1] for target in example.targets]
        tree.target_tokens += [example.token_ids[target] for target in example.targets]
    return tree


def _shared(one: list[int], other: list[int]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(one), len(other)))


def _inputs(example: Example) -> list[int]:
    return example.token_ids[: example.targets[-1]]
