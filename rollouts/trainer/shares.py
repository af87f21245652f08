"""Cuts a batch into minibatches, and each into a share for each rank. It does not import torch.

Siblings are adjacent in a batch, so parts of adjacent examples keep most groups whole. No cut
falls between the segments of one trajectory.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from rollouts.types.examples import Example


def common_prefix(one: Sequence[int], other: Sequence[int]) -> int:
    size = min(len(one), len(other))
    unlike = np.flatnonzero(np.asarray(one)[:size] != np.asarray(other)[:size])
    return int(unlike[0]) if len(unlike) else size


def added_tokens(examples: Iterable[Example]) -> Iterator[int]:
    """Each example's work: the input tokens that it does not share with the one before it."""
    before: Sequence[int] = ()
    for example in examples:
        inputs = example.inputs
        yield len(inputs) - common_prefix(before, inputs)
        before = inputs


def minibatches_of(trajectories: Iterable[int], count: int) -> dict[int, int]:
    """The minibatch of each trajectory. There are fewer than `count` if too few would fill them."""
    order = sorted(set(trajectories))
    count = min(count, len(order))
    return {each: place * count // len(order) for place, each in enumerate(order)}


def shares_of(
    examples: Sequence[Example], work: Sequence[int], ranks: int, minibatches: int = 1
) -> list[list[Example]]:
    """Each rank gets about equal work in each minibatch, or none if it has few trajectories."""
    numbers = [n if each.trajectory is None else each.trajectory for n, each in enumerate(examples)]
    minibatch, totals = minibatches_of(numbers, minibatches), np.cumsum([0, *work])
    starts: dict[int, list[int]] = {}
    for place, number in enumerate(numbers):
        if not place or number != numbers[place - 1]:
            starts.setdefault(minibatch[number], []).append(place)
    shares: list[list[Example]] = [[] for _ in range(ranks)]
    for own, [end, *_] in pairwise([*starts.values(), [len(examples)]]):
        allowed = np.array([*own, end])
        wanted = np.linspace(totals[own[0]], totals[end], ranks + 1)[1:-1]
        cuts = (int(allowed[np.abs(totals[allowed] - each).argmin()]) for each in wanted)
        for share, (first, last) in zip(shares, pairwise([own[0], *cuts, end]), strict=True):
            share += examples[first:last]
    return shares


def own_share(examples: Sequence[Example], rank: int, ranks: int) -> Sequence[Example]:
    return shares_of(examples, [*added_tokens(examples)], ranks)[rank]
