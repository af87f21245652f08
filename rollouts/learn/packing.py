"""Packs examples into trees of tokens: no padding, and a shared prefix is computed once.

Siblings share their prompt, and often their first turns. Each token attends to its ancestors
only, so logits and gradients are those of the separate sequences. A recurrent layer would read a
tree as one sequence, so for a model that has any, a pack is one example.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel

from rollouts.learn.examples import Example
from rollouts.models.attention import packed_logits, replace_attention
from rollouts.models.support import probing, recurrent_layers, require_same


@dataclass
class Pack:
    """A tree of tokens, depth first."""

    examples: list[Example] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    last_descendant: list[int] = field(default_factory=list)
    target_nodes: list[int] = field(default_factory=list)
    """For each target of each example, the node whose logits predict it."""


def prepare_for_packs(model: PreTrainedModel) -> None:
    with probing(model) as (tokens, plain):
        replace_attention(model)
        examples = [Example(token_ids=[*row, 0], targets=[len(row)]) for row in tokens.tolist()]
        trees = pack(model, examples, tokens.numel())
        logits = [
            _logits(model, tree, torch.arange(len(tree.tokens), device=model.device))
            for tree in trees
        ]
        require_same(torch.cat(logits), plain.flatten(0, 1), model.dtype)


def pack(model: PreTrainedModel, examples: Sequence[Example], max_tokens: int) -> Iterator[Pack]:
    """Packs of at most `max_tokens` tokens, except where one example alone is longer."""
    max_tokens = 0 if recurrent_layers(model) else max_tokens
    current = Pack()
    path: list[int] = []  # the nodes of the example before
    for example in sorted(examples, key=_inputs):
        inputs = _inputs(example)
        shared = 0
        while shared < len(path) and current.tokens[path[shared]] == inputs[shared]:
            shared += 1
        if current.examples and len(current.tokens) + len(inputs) - shared > max_tokens:
            yield current
            current, shared = Pack(), 0
        start = len(current.tokens)
        current.tokens += inputs[shared:]
        current.positions += range(shared, len(inputs))
        current.last_descendant += [0] * (len(inputs) - shared)
        path[shared:] = range(start, len(current.tokens))
        for node in path:
            current.last_descendant[node] = path[-1]
        current.examples.append(example)
        current.target_nodes += [path[target - 1] for target in example.targets]
    if current.examples:
        yield current


def target_logprobs(model: PreTrainedModel, tree: Pack, temperature: float) -> Tensor:
    """The log-probability of every target, in the order of `tree.examples`."""
    nodes = torch.tensor(tree.target_nodes, device=model.device)
    rows, row_of_target = nodes.unique(return_inverse=True)
    logits = _logits(model, tree, rows)
    targets = [each.token_ids[target] for each in tree.examples for target in each.targets]
    return torch.log_softmax(logits / temperature, dim=-1)[row_of_target, nodes.new_tensor(targets)]


def _logits(model: PreTrainedModel, tree: Pack, rows: Tensor) -> Tensor:
    tokens, positions = rows.new_tensor(tree.tokens), rows.new_tensor(tree.positions)
    return packed_logits(model, tokens, positions, rows, _TreeAttention(tree, positions))


def _inputs(example: Example) -> list[int]:
    return example.token_ids[: example.targets[-1]]


class _TreeAttention:
    def __init__(self, tree: Pack, positions: Tensor) -> None:
        self._tree = tree
        self._positions = positions
        self._masks: dict[int | None, Tensor | None] = {}

    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        if window not in self._masks:
            self._masks[window] = self._mask(window)
        mask = self._masks[window]
        output = scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True
        )
        return output.transpose(1, 2)

    def _mask(self, window: int | None) -> Tensor | None:
        """None for one plain sequence, whose mask could be far too large to hold."""
        size = len(self._tree.tokens)
        if self._tree.positions[-1] == size - 1 and (window is None or window >= size):
            return None
        nodes = torch.arange(size, device=self._positions.device)
        last = nodes.new_tensor(self._tree.last_descendant)
        mask = (nodes[:, None] >= nodes) & (nodes[:, None] <= last)
        if window is not None:
            mask &= self._positions[:, None] - self._positions < window
        return mask
