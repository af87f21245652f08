"""The policy losses, as sums over tokens, and the advantage of a distilled token.

The caller divides by the sampled tokens of the whole batch, so that micro-batches add up.
"""

from pkgutil import resolve_name
from typing import NamedTuple

import torch
from torch import Tensor

from rollouts.config.built_in import LOSSES
from rollouts.config.schema import TrainConfig

MAX_LOG_RATIO = 20.0
"""Clipping leaves a large ratio with a negative advantage unbounded, and it must not overflow."""


class Gains(NamedTuple):
    gain: Tensor
    gate: Tensor
    """True where a token's gain has a gradient."""


def policy_loss(log_ratio: Tensor, advantages: Tensor, config: TrainConfig) -> Tensor:
    """`-sum(gain) + beta * sum(log(ratio) ** 2)`, with each token's gain from the config's loss."""
    return (
        -token_gains(log_ratio, advantages, config).gain.sum()
        + config.beta * log_ratio.square().sum()
    )


def token_gains(log_ratio: Tensor, advantages: Tensor, config: TrainConfig) -> Gains:
    gains: Gains = resolve_name(LOSSES[config.loss].function)(log_ratio, advantages, config)
    return gains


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


def _gated_ratio(log_ratio: Tensor, gate: Tensor) -> Tensor:
    """Masks before `exp`, since a ratio that overflowed would turn its zero gradient into NaN."""
    return torch.where(gate, log_ratio, 0.0).clamp(max=MAX_LOG_RATIO).exp()


def distilled_advantages(teacher: Tensor, student: Tensor, limit: float) -> Tensor:
    """Returns the teacher's log-probabilities minus the student's, clipped, with no gradient."""
    return (teacher - student.detach()).clamp(-limit, limit)
