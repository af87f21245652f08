"""The terms of the policy loss, each as a value for every token. The caller takes their mean."""

from typing import NamedTuple

import torch
from torch import Tensor

from rollouts.config.schema import TrainConfig

MAX_LOG_RATIO = 20.0
"""Clipping leaves a large ratio with a negative advantage unbounded, and it must not overflow."""


class Gains(NamedTuple):
    gain: Tensor
    """What the update raises."""
    gate: Tensor
    """False where a token was masked or clipped for its importance ratio."""


def masked(log_ratio: Tensor, advantages: Tensor, config: TrainConfig) -> Gains:
    """Kimi K2.5's loss: a token whose importance ratio is outside its bounds gains nothing."""
    ratio, (low, high) = log_ratio.detach().exp(), config.ratio_bounds
    gate = ~((ratio < low) | (ratio > high))
    return Gains(torch.where(gate, _gated_ratio(log_ratio, gate), 0.0) * advantages, gate)


def clipped(log_ratio: Tensor, advantages: Tensor, config: TrainConfig) -> Gains:
    """PPO's loss: a ratio outside its bounds is clipped, unless the advantage pulls it back in."""
    ratio, (low, high) = log_ratio.detach().exp(), config.ratio_bounds
    gate = ~(((ratio < low) & (advantages < 0)) | ((ratio > high) & (advantages > 0)))
    kept = torch.where(gate, _gated_ratio(log_ratio, gate), ratio.clamp(low, high))
    return Gains(kept * advantages, gate)


def gspo(log_ratio: Tensor, advantages: Tensor, config: TrainConfig) -> Gains:
    """PPO's loss on the geometric mean of one trajectory's ratios.

    This is the paper's form for tokens, which also allows each its own advantage.
    """
    own_gradient = log_ratio - log_ratio.detach()
    return clipped(log_ratio.detach().mean() + own_gradient, advantages, config)


def cispo(log_ratio: Tensor, advantages: Tensor, config: TrainConfig) -> Gains:
    """MiniMax-M1's loss: REINFORCE, weighted by a clipped ratio. No token loses its gradient."""
    ratio = log_ratio.detach().exp()
    weight = ratio.clamp(*config.ratio_bounds)
    return Gains(weight * advantages * (1 + log_ratio - log_ratio.detach()), weight == ratio)


def _gated_ratio(log_ratio: Tensor, gate: Tensor) -> Tensor:
    """Masks before `exp`, since a ratio that overflowed would turn its zero gradient into NaN."""
    return torch.where(gate, log_ratio, 0.0).clamp(max=MAX_LOG_RATIO).exp()


def reference_kl(logprobs: Tensor, reference: Tensor, log_ratio: Tensor) -> Tensor:
    """The k3 estimate of KL(policy || reference), times the importance ratio.

    With that ratio, the estimate and its gradient are unbiased whichever version sampled a token.
    """
    gap = (reference - logprobs).clamp(max=MAX_LOG_RATIO)
    return (gap.expm1() - gap) * log_ratio.clamp(max=MAX_LOG_RATIO).exp()


def distilled_advantages(teacher: Tensor, student: Tensor, limit: float) -> Tensor:
    """Returns the teacher's log-probabilities minus the student's, clipped, with no gradient."""
    return (teacher - student.detach()).clamp(-limit, limit)
