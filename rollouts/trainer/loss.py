"""The policy losses, as sums over tokens, and the advantage of a distilled token.

The caller divides by the sampled tokens of the whole batch, so that micro-batches add up.
"""

import torch
from torch import Tensor

from rollouts.config.schema import TrainConfig

MAX_LOG_RATIO = 20.0
"""Clipping leaves a large ratio with a negative advantage unbounded, and it must not overflow."""


def policy_loss(log_ratio: Tensor, advantages: Tensor, config: TrainConfig) -> Tensor:
    """`-sum(gain) + beta * sum(log(ratio) ** 2)`. A token's gain is `ratio * advantage`.

    Where its gate is shut, the gain is 0 under `masked`, and that of the bound under `clip`.
    """
    gate = ratio_gate(log_ratio, advantages, config)
    # Gated before `exp`: a ratio that overflowed would turn its zero gradient into NaN.
    ratio = torch.where(gate, log_ratio, 0.0).clamp(max=MAX_LOG_RATIO).exp()
    shut = log_ratio.detach().exp().clamp(*config.ratio_bounds) if config.loss == "clip" else 0.0
    gain = torch.where(gate, ratio, shut) * advantages
    return -gain.sum() + config.beta * log_ratio.square().sum()


def ratio_gate(log_ratio: Tensor, advantages: Tensor, config: TrainConfig) -> Tensor:
    """True where a token's gain has a gradient.

    Kimi K2.5's mask asks only whether the ratio is in its interval. PPO's clipping lets it be
    outside, if the advantage pulls it back in.
    """
    ratio, (low, high) = log_ratio.detach().exp(), config.ratio_bounds
    is_below, is_above = ratio < low, ratio > high
    if config.loss == "clip":
        is_below, is_above = is_below & (advantages < 0), is_above & (advantages > 0)
    return ~(is_below | is_above)


def distilled_advantages(teacher: Tensor, student: Tensor, limit: float) -> Tensor:
    """From their log-probabilities. No gradient passes through it."""
    return (teacher - student.detach()).clamp(-limit, limit)
