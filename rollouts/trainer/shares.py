"""Cuts a batch into one share for each rank. Importing this does not import torch.

Siblings are adjacent in a batch, so shares of adjacent examples keep most groups whole.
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


def shares_of(work: Sequence[int], ranks: int) -> list[slice]:
    """Ranges of about equal work. Some are empty if there are few examples."""
    totals = np.cumsum([0, *work])
    cuts = (int(np.abs(totals - totals[-1] * rank / ranks).argmin()) for rank in range(ranks))
    return [slice(*each) for each in pairwise([*cuts, len(work)])]


def own_share(examples: Sequence[Example], rank: int, ranks: int) -> Sequence[Example]:
    return examples[shares_of([*added_tokens(examples)], ranks)[rank]]
