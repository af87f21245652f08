"""The output layer and the loss together, a chunk of rows at a time.

A token's loss depends on its own logits alone. So each chunk's gradient is taken while its logits
are at hand, and they are neither kept for the backward pass nor computed twice.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rollouts.models.devices import upload
from rollouts.models.memory_plan import CHUNK_LOGITS
from rollouts.models.onednn import fast_linear
from rollouts.trainer.packing import TokenTree

Objective = Callable[[Tensor, Tensor], Tensor]
"""Computes a loss from some targets' log-probabilities and their indices among all targets."""
Softmax = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


class Targets:
    """A tree's targets, sorted by row. The host can cut them into chunks without asking a GPU."""

    def __init__(self, tree: TokenTree, device: torch.device) -> None:
        table = tree.targets[:, np.lexsort(tree.targets[::-1])]
        is_first = np.diff(table[:2], prepend=-1).any(axis=0)
        nodes, table[0] = np.unique(table[0], return_inverse=True)
        self._rows = table[0]
        self.nodes = upload(torch.from_numpy(nodes), device)
        """The nodes that predict any target. Each gives one row of logits."""
        columns = upload(torch.from_numpy(np.vstack([table, is_first])), device)
        self.rows, self.tokens, self.places, self.is_first = columns
        """`places` are indices among the batch's targets. Siblings can have the same row and token,
        and `is_first` marks one of them."""

    def of_rows(self, start: int, end: int) -> slice:
        return slice(*np.searchsorted(self._rows, [start, end]).tolist())


def softmax(logits: Tensor, rows: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """All probabilities in the logits' dtype, these tokens' logarithms, and each row's entropy."""
    table = logits.float()
    torch.log_softmax(table, -1, out=table)
    logprobs, probabilities = table[rows, tokens], table.exp()
    return probabilities.to(logits.dtype), logprobs, -table.mul_(probabilities).sum(-1)


class LossSettings(NamedTuple):
    objective: Objective
    temperature: float
    dtype: torch.dtype
    """Of the matrix products alone."""
    softmax: Softmax
    entropy_weights: Tensor | None
    """What the entropy at each of the batch's targets takes off the loss."""


def chunked_loss(
    layer: nn.Linear, hidden: Tensor, targets: Targets, settings: LossSettings
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, and each target's log-probability and entropy, which have no gradient."""
    result: tuple[Tensor, Tensor, Tensor] = _ChunkedLoss.apply(  # type: ignore[no-untyped-call]
        hidden, layer.weight, layer.bias, targets, settings, torch.is_grad_enabled()
    )
    return result


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Targets,
        settings: LossSettings,
        has_gradient: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        objective, temperature, dtype, softmax, entropy_weights = settings
        total, logprobs = hidden.new_zeros(()), hidden.new_empty(len(targets.rows))
        entropies = torch.empty_like(logprobs)
        if has_gradient:
            d_hidden = torch.empty_like(hidden)
            d_weight, d_bias = (
                torch.zeros_like(each) if each is not None and each.requires_grad else None
                for each in (weight, bias)
            )
            context.gradients = (d_hidden, d_weight, d_bias)
        rounded = weight.to(dtype)
        offsets = None if bias is None else (bias / temperature).to(dtype)
        size = max(1, CHUNK_LOGITS[hidden.device.type] // len(weight))
        for start in range(0, len(hidden), size):
            chunk, own = slice(start, start + size), targets.of_rows(start, start + size)
            rows, tokens = targets.rows[own] - start, targets.tokens[own].clone()  # aligned
            scaled = hidden[chunk] / temperature
            table, logprobs[own], entropy = softmax(
                fast_linear(scaled.to(dtype), rounded, offsets), rows, tokens
            )
            entropies[own] = entropy[rows]
            if not has_gradient:
                continue
            with torch.enable_grad():
                picked = logprobs[own].clone().requires_grad_()
                loss = objective(picked, targets.places[own])
                [d_picked] = torch.autograd.grad(loss, picked)
            total += loss
            # The logits' gradient is `by_row` times the table, plus `d_picked` at the targets.
            # There the two nearly cancel for a likely token, so they are added in float32.
            by_row = -scaled.new_zeros(len(table)).index_add_(0, rows, d_picked)[:, None]
            at_targets = d_picked[:, None].addcmul(
                by_row[rows], (picked.exp() * targets.is_first[own])[:, None]
            )
            terms = [(table, by_row)]
            if entropy_weights is not None:  # whose gradient is -p * (log(p) + entropy)
                bonus = torch.zeros_like(entropy)
                bonus.index_add_(0, rows, entropy_weights[targets.places[own]])
                total -= bonus @ entropy
                slopes = torch.special.entr(table).addcmul_(table, entropy[:, None], value=-1)
                terms.append((slopes, -bonus[:, None]))
            table[rows, tokens] = table.new_zeros(())
            d_scaled = torch.zeros_like(scaled).index_add_(0, rows, at_targets * weight[tokens])
            for table, by_row in terms:
                d_scaled.addcmul_(fast_linear(table, rounded.T), by_row)
                if d_weight is not None:
                    _add_product(d_weight, table.T, (scaled * by_row).to(dtype))
                if d_bias is not None:
                    _add_product(d_bias[:, None], table.T, (by_row / temperature).to(dtype))
            d_hidden[chunk] = d_scaled / temperature
            if d_weight is not None:
                d_weight.index_add_(0, tokens, at_targets * scaled[rows])
            if d_bias is not None:
                d_bias.index_add_(0, tokens, at_targets[:, 0] / temperature)
            del table, terms
        context.mark_non_differentiable(logprobs, entropies)
        return total, logprobs, entropies

    @staticmethod
    def backward(context: Any, d_total: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        scaled = (None if each is None else each.mul_(d_total) for each in gradients)
        return *scaled, None, None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right
