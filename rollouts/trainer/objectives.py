"""The SFT and RL objectives over a batch's target tokens, and the metrics of an RL step."""

from collections.abc import Sequence
from math import isfinite, nan
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollouts.config.schema import TrainConfig
from rollouts.models.devices import upload
from rollouts.trainer.loss import distilled_advantages, policy_loss, token_gains
from rollouts.types.examples import Example, LogprobGap, StepMetrics


def supervised(logprobs: Tensor, places: Tensor) -> Tensor:
    return -logprobs.sum()


class TokenSums(NamedTuple):
    """Counts and sums over one rank's targets."""

    tokens: int
    gated: int
    abs_log_ratio: float
    fresh: int
    gap: float
    distilled: int
    teacher_kl: float
    largest_gap: float


class PolicyTokens:
    def __init__(
        self, examples: Sequence[Example], config: TrainConfig, device: torch.device
    ) -> None:
        table = np.zeros((4, sum(len(each.targets) for each in examples)), np.float32)
        end = 0
        for each in examples:
            own = table[:, end : (end := end + len(each.targets))]
            own[0], own[1], own[2] = each.logprobs, each.advantage, each.teacher_logprobs or nan
            own[3, own.shape[1] - each.fresh :] = 1
        columns = upload(torch.from_numpy(table), device)
        self._sampled, self._advantage, self._teacher, self._is_fresh = columns
        self._config = config

    def loss(self, logprobs: Tensor, places: Tensor | slice) -> Tensor:
        advantages = self._advantages(logprobs, places)
        return policy_loss(logprobs - self._sampled[places], advantages, self._config)

    def sums(self, logprobs: Tensor) -> TokenSums:
        log_ratio = logprobs - self._sampled
        _, gate = token_gains(log_ratio, self._advantages(logprobs, slice(None)), self._config)
        gaps = log_ratio[self._is_fresh.bool()].abs()
        kl_terms = (logprobs - self._teacher)[~self._teacher.isnan()]
        return TokenSums(
            *(len(log_ratio), int((~gate).sum()), log_ratio.abs().sum().item()),
            *(len(gaps), gaps.sum().item(), len(kl_terms), kl_terms.sum().item()),
            largest_gap=gaps.max().item() if len(gaps) else 0.0,
        )

    def _advantages(self, logprobs: Tensor, places: Tensor | slice) -> Tensor:
        teacher = self._teacher[places]
        distilled = distilled_advantages(teacher, logprobs, self._config.distill_clip)
        return torch.where(teacher.isnan(), self._advantage[places], distilled)


def step_metrics(by_rank: Sequence[TokenSums], loss: float, grad_norm: float) -> StepMetrics:
    total = TokenSums(*map(sum, zip(*by_rank, strict=True)))
    largest = max(each.largest_gap for each in by_rank)
    gap = LogprobGap(total.fresh, total.gap / total.fresh, largest) if total.fresh else None
    return StepMetrics(
        loss_tokens=total.tokens,
        loss=loss,
        grad_norm=grad_norm,
        skipped=not isfinite(grad_norm),
        gated_tokens=total.gated,
        mean_abs_log_ratio=total.abs_log_ratio / total.tokens,
        logprob_gap=gap,
        teacher_kl=total.teacher_kl / total.distilled if total.distilled else None,
    )
