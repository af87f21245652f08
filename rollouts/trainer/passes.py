"""Runs a batch's trees forward and backward, so that their gradients add up.

A trunk's children run between its forward and its backward pass. They read its keys and values,
and the gradients that they leave on those go back through the trunk once.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import TypeAlias

import torch
from torch import Tensor

from rollouts.trainer.output_layer import Objective
from rollouts.trainer.packing import TokenTree, idle_tree
from rollouts.trainer.tree_attention import KeysAndValues
from rollouts.trainer.tree_model import TreeModel

Nesting: TypeAlias = list["Nesting"]
"""The shape of a list of passes: one entry per pass, which lists its children's entries."""


def nesting_of(trees: Sequence[TokenTree]) -> Nesting:
    return [nesting_of(each.children) for each in trees]


def merge_nestings(nestings: Sequence[Nesting]) -> Nesting:
    """The union of all ranks' nestings. FSDP ranks run the same passes, some on dummy trees."""
    return [merge_nestings([e or [] for e in column]) for column in zip_longest(*nestings)]


class Passes:
    def __init__(
        self,
        model: TreeModel,
        temperature: float,
        objective: Objective,
        targets: int,
        entropy_weights: Tensor | None = None,
    ) -> None:
        self._model, self._settings = model, (temperature, objective, entropy_weights)
        self.loss = torch.zeros((), device=model.model.device)
        self.logprobs = self.loss.new_zeros(targets)
        """The log-probability of each target of the batch, filled in as its pass runs."""
        self.entropies = self.loss.new_zeros(targets)
        self.routing_counts = self.loss.new_zeros((1, 1), dtype=torch.long)
        """The sum of `RoutingReplay.counts`, or one zero."""

    def run(self, tree: TokenTree | None, children: Nesting, past: KeysAndValues) -> None:
        if tree is None:
            tree, past = idle_tree(), {}
        loss, logprobs, entropies, places, kept, counts = self._model(tree, past, *self._settings)
        if counts is not None:
            self.routing_counts = self.routing_counts + counts
        self.loss += loss.detach()
        self.logprobs[places], self.entropies[places] = logprobs, entropies
        shared = {
            layer: (key.detach().requires_grad_(), value.detach().requires_grad_())
            for layer, (key, value) in kept.items()
        }
        for child, grandchildren in zip_longest(tree.children, children):
            self.run(child, grandchildren, shared)
        if torch.is_grad_enabled():
            outputs: list[Tensor] = [each for pair in kept.values() for each in pair]
            gradients = [each.grad for pair in shared.values() for each in pair]
            torch.autograd.backward([loss, *outputs], [None, *gradients])
