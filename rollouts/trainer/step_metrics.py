"""Sums what an update's tokens show, over its minibatches and ranks."""

from collections.abc import Sequence
from math import isfinite
from statistics import fmean
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from rollouts.trainer.routing_replay import CHANGED, REPLAYED
from rollouts.types.examples import AgeCounts, LogprobGap, StepMetrics

OLDEST_AGE = 16
"""Older tokens are counted with those of this age."""


class TokenSums(NamedTuple):
    by_age: list[int]
    gated_by_age: list[int]
    abs_log_ratio: float
    sampler_kl: float
    entropy: float
    reference_kl: float | None
    distilled: int
    teacher_kl: float
    fresh: int
    gap: float
    largest_gap: float
    routing_counts: list[list[int]]


class TokenFigures(NamedTuple):
    """Each has a value for every target."""

    log_ratio: Tensor
    ages: Tensor
    gate: Tensor
    entropy: Tensor
    teacher_kl: Tensor
    reference_kl: Tensor | None

    def sums(self, is_first_step: bool, routing_counts: Tensor) -> TokenSums:
        """Only before the first step are the weights those that sampled the tokens of age 0."""
        ages, log_ratio = self.ages.clamp(max=OLDEST_AGE), self.log_ratio
        gaps = log_ratio[(ages == 0) & is_first_step].abs()
        taught = self.teacher_kl[~self.teacher_kl.isnan()]
        return TokenSums(
            by_age=ages.bincount(minlength=OLDEST_AGE + 1).tolist(),
            gated_by_age=ages[~self.gate].bincount(minlength=OLDEST_AGE + 1).tolist(),
            abs_log_ratio=log_ratio.abs().sum().item(),
            sampler_kl=(log_ratio.expm1() - log_ratio).sum().item(),
            entropy=self.entropy.sum().item(),
            reference_kl=None if self.reference_kl is None else self.reference_kl.sum().item(),
            distilled=len(taught),
            teacher_kl=taught.sum().item(),
            fresh=len(gaps),
            gap=gaps.sum().item(),
            largest_gap=gaps.max().item() if len(gaps) else 0.0,
            routing_counts=routing_counts.tolist(),
        )


def step_metrics(
    sums: Sequence[TokenSums], losses: Sequence[float], norms: Sequence[float], learning_rate: float
) -> StepMetrics:
    """`losses` and `norms` have an entry for each minibatch."""

    def total(name: str) -> float:
        return sum(getattr(each, name) or 0 for each in sums)

    tokens, gated = np.sum([(e.by_age, e.gated_by_age) for e in sums], axis=0).tolist()
    count, fresh, distilled = sum(tokens), int(total("fresh")), total("distilled")
    largest = max(each.largest_gap for each in sums)
    taken = [n for n, norm in enumerate(norms) if isfinite(norm)]
    shown = taken or range(len(norms))
    metrics = StepMetrics(
        loss_tokens=count,
        loss=fmean(losses[n] for n in shown),
        grad_norm=fmean(norms[n] for n in shown),
        skipped=not taken,
        skipped_minibatches=len(norms) - len(taken) if taken else 0,
        learning_rate=learning_rate,
        gated_tokens=sum(gated),
        by_age=tuple(AgeCounts(age, n, gated[age]) for age, n in enumerate(tokens) if n),
        mean_abs_log_ratio=total("abs_log_ratio") / count,
        entropy=total("entropy") / count,
        sampler_kl=total("sampler_kl") / count,
        reference_kl=None if sums[0].reference_kl is None else total("reference_kl") / count,
        logprob_gap=LogprobGap(fresh, total("gap") / fresh, largest) if fresh else None,
        teacher_kl=total("teacher_kl") / distilled if distilled else None,
    )
    return _with_routing(metrics, np.asarray(sum(np.array(each.routing_counts) for each in sums)))


def _with_routing(metrics: StepMetrics, counts: NDArray[np.int64]) -> StepMetrics:
    if not len(counts := counts[counts.any(axis=1)]):  # which leaves out the dense layers
        return metrics
    load, replayed = counts[:, :REPLAYED], int(counts[:, REPLAYED].sum())
    return replace(
        metrics,
        expert_load=float((load.max(axis=1) / load.mean(axis=1)).mean()),
        idle_experts=float((load == 0).mean()),
        replayed_share=replayed / len(counts) / metrics.loss_tokens if replayed else None,
        rerouted_share=int(counts[:, CHANGED].sum()) / replayed if replayed else None,
    )
