"""The output layer and the loss together, a chunk of rows at a time.

A token's loss depends on its own logits alone. So each chunk's gradient is taken while its logits
are at hand, and they are neither kept for the backward pass nor computed twice.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rollouts.models.memory_plan import CHUNK_LOGITS
from rollouts.models.onednn import fast_linear

Objective = Callable[[Tensor, Tensor], Tensor]
"""Computes a loss from some targets' log-probabilities and their indices among all targets."""


class Targets(NamedTuple):
    rows: Tensor
    """For each target, the row of hidden states that predicts it."""
    tokens: Tensor
    places: Tensor
    """Each target's index among all the targets of the batch."""
    temperature: float


def chunked_loss(
    layer: nn.Linear, hidden: Tensor, targets: Targets, objective: Objective, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The loss, and each target's log-probability, which has no gradient.

    Only the matrix products are in `dtype`.
    """
    wanted = objective if torch.is_grad_enabled() else None
    result: tuple[Tensor, Tensor] = _ChunkedLoss.apply(  # type: ignore[no-untyped-call]
        hidden, layer.weight, layer.bias, targets, wanted, dtype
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
        objective: Objective | None,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        total, logprobs = hidden.new_zeros(()), hidden.new_empty(len(targets.rows))
        if objective:
            d_hidden, d_weight = torch.empty_like(hidden), torch.zeros_like(weight)
            d_bias = None if bias is None else torch.zeros_like(bias)
            context.gradients = (d_hidden, d_weight, d_bias)
        temperature, weight = targets.temperature, weight.to(dtype)
        offsets = None if bias is None else (bias / temperature).to(dtype)
        size = max(1, CHUNK_LOGITS[hidden.device.type] // len(weight))
        for start in range(0, len(hidden), size):
            scaled = (hidden[start : start + size] / temperature).to(dtype)
            [places] = torch.where((targets.rows >= start) & (targets.rows < start + size))
            picks = (targets.rows[places] - start, targets.tokens[places])
            table = fast_linear(scaled, weight, offsets).float()
            logprobs[places] = torch.log_softmax(table, -1, out=table)[picks]
            if objective:
                loss, d_logits = _differentiate(objective, table, picks, targets.places[places])
                total, d_logits = total + loss, d_logits.to(dtype)
                d_hidden[start : start + size] = fast_linear(d_logits, weight.T) / temperature
                if dtype == d_weight.dtype:
                    d_weight.addmm_(d_logits.T, scaled)
                else:
                    d_weight += d_logits.T @ scaled
                if d_bias is not None:
                    d_bias += d_logits.sum(0) / temperature
        context.mark_non_differentiable(logprobs)
        return total, logprobs

    @staticmethod
    def backward(context: Any, d_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        scaled = (None if each is None else each.mul_(d_total) for each in gradients)
        return *scaled, None, None, None


def _differentiate(
    objective: Objective, table: Tensor, picks: tuple[Tensor, Tensor], places: Tensor
) -> tuple[Tensor, Tensor]:
    """The loss, and its gradient with respect to the logits, which overwrites `table`."""
    with torch.enable_grad():
        picked = table[picks].requires_grad_()
        loss = objective(picked, places)
        [d_picked] = torch.autograd.grad(loss, picked)
    by_row = table.new_zeros(len(table)).index_add_(0, picks[0], d_picked)
    return loss.detach(), table.exp_().mul_(-by_row[:, None]).index_put_(picks, d_picked, True)
