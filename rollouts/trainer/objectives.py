"""The SFT and RL objectives over a batch's target tokens, and the metrics of an RL step."""

from collections.abc import Sequence
from math import isfinite, nan

import torch
from torch import Tensor

from rollouts.config.schema import TrainConfig
from rollouts.trainer.loss import distilled_advantages, policy_loss, token_gains
from rollouts.types.examples import Example, LogprobGap, StepMetrics


def supervised(logprobs: Tensor, places: Tensor) -> Tensor:
    return -logprobs.sum()


class PolicyTokens:
    def __init__(
        self, examples: Sequence[Example], config: TrainConfig, device: torch.device
    ) -> None:
        columns: list[list[float]] = [[], [], [], []]
        for each in examples:
            count = len(each.targets)
            columns[0] += each.logprobs
            columns[1] += [each.advantage] * count
            columns[2] += each.teacher_logprobs or [nan] * count
            columns[3] += [0.0] * (count - each.fresh) + [1.0] * each.fresh
        table = torch.tensor(columns, device=device)
        self._sampled, self._advantage, self._teacher, self._is_fresh = table
        self._config = config

    def loss(self, logprobs: Tensor, places: Tensor | slice) -> Tensor:
        advantages = self._advantages(logprobs, places)
        return policy_loss(logprobs - self._sampled[places], advantages, self._config)

    def metrics(self, logprobs: Tensor, loss: float, grad_norm: float) -> StepMetrics:
        log_ratio = logprobs - self._sampled
        _, gate = token_gains(log_ratio, self._advantages(logprobs, slice(None)), self._config)
        gaps = log_ratio[self._is_fresh.bool()].abs()
        kl_terms = (logprobs - self._teacher)[~self._teacher.isnan()]
        gap = LogprobGap(len(gaps), gaps.mean().item(), gaps.max().item()) if len(gaps) else None
        return StepMetrics(
            loss_tokens=len(log_ratio),
            loss=loss,
            grad_norm=grad_norm,
            skipped=not isfinite(grad_norm),
            gated_tokens=int((~gate).sum()),
            mean_abs_log_ratio=log_ratio.abs().mean().item(),
            logprob_gap=gap,
            teacher_kl=kl_terms.mean().item() if len(kl_terms) else None,
        )

    def _advantages(self, logprobs: Tensor, places: Tensor | slice) -> Tensor:
        teacher = self._teacher[places]
        distilled = distilled_advantages(teacher, logprobs, self._config.distill_clip)
        return torch.where(teacher.isnan(), self._advantage[places], distilled)
