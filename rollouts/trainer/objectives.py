"""The SFT and RL objectives over one rank's target tokens."""

from collections.abc import Sequence
from itertools import groupby
from math import nan
from pkgutil import resolve_name

import numpy as np
import torch
from torch import Tensor

from rollouts.config.built_in import LOSSES
from rollouts.config.schema import TrainConfig
from rollouts.models.devices import upload
from rollouts.trainer.loss import Gains, distilled_advantages, reference_kl
from rollouts.trainer.step_metrics import TokenFigures
from rollouts.trainer.user_loss import UserLoss
from rollouts.types.examples import Example

Places = Tensor | slice


def supervised(logprobs: Tensor, places: Tensor) -> Tensor:
    return -logprobs.sum()


class PolicyTokens:
    def __init__(
        self,
        examples: Sequence[Example],
        config: TrainConfig,
        divisor: float,
        user_loss: UserLoss | None,
        device: torch.device,
    ) -> None:
        """`divisor` counts the tokens, or the trajectories, that the loss is a mean over."""
        table = np.zeros((5, sum(len(each.targets) for each in examples)), np.float32)
        self._trajectories: list[slice] = []
        end = 0
        for _, segments in groupby(examples, key=lambda each: each.trajectory):
            start = end
            for each in segments:
                own = table[:, end : (end := end + len(each.targets))]
                own[0], own[1] = each.logprobs, each.advantage
                own[2], own[3] = each.teacher_logprobs or nan, each.ages or 0
            table[4, start:end] = 1 / divisor / (end - start if config.means_sequences else 1)
            self._trajectories.append(slice(start, end))
        columns = upload(torch.from_numpy(table), device)
        self._sampled, self._advantage, self._teacher, self._ages, self._weights = columns
        self._config, self._user_loss = config, user_loss
        self.reference: Tensor | None = None
        """Each target's log-probability under version 0, if the loss has a KL term."""
        self.needs_trajectories = bool(user_loss or LOSSES[config.loss].is_by_trajectory)
        """Whether a token's loss depends on the rest of its trajectory."""
        self._linear: tuple[Tensor, Tensor, Tensor] | None = None
        self._gate = torch.ones_like(self._sampled, dtype=torch.bool)

    @property
    def entropy_weights(self) -> Tensor | None:
        """What each target's entropy takes off the loss."""
        return self._config.entropy_weight * self._weights if self._config.entropy_weight else None

    def linearize(self, logprobs: Tensor) -> None:
        """Works out each trajectory's loss and gradient, so that `loss` can take any tokens.

        The next pass must be on the same weights as the one that gave `logprobs`.
        """
        values, slopes = torch.empty_like(logprobs), torch.empty_like(logprobs)
        for places in self._trajectories:
            own = logprobs[places].clone().requires_grad_()
            losses = self._losses(own, places)
            values[places], [slopes[places]] = (
                losses.detach(),
                torch.autograd.grad(losses.sum(), own),
            )
        self._linear = logprobs, values, slopes

    def loss(self, logprobs: Tensor, places: Tensor) -> Tensor:
        if not self._linear:
            return self._losses(logprobs, places).sum()
        before, values, slopes = (each[places] for each in self._linear)
        return (values + slopes * (logprobs - before)).sum()

    def figures(self, logprobs: Tensor, entropies: Tensor) -> TokenFigures:
        log_ratio = logprobs - self._sampled
        kl = None if self.reference is None else reference_kl(logprobs, self.reference, log_ratio)
        return TokenFigures(
            log_ratio, self._ages.long(), self._gate, entropies, logprobs - self._teacher, kl
        )

    def _losses(self, logprobs: Tensor, places: Places) -> Tensor:
        config, sampled, teacher = self._config, self._sampled[places], self._teacher[places]
        distilled = distilled_advantages(teacher, logprobs, config.distill_clip)
        advantages = torch.where(teacher.isnan(), self._advantage[places], distilled)
        log_ratio = logprobs - sampled
        if self._user_loss:
            losses = self._user_loss(logprobs, sampled, advantages, self._ages[places].long())
        else:
            gains: Gains = resolve_name(LOSSES[config.loss].function)(log_ratio, advantages, config)
            losses, self._gate[places] = -gains.gain, gains.gate
        if config.beta:
            losses = losses + config.beta * log_ratio.square()
        if self.reference is not None:
            kl = reference_kl(logprobs, self.reference[places], log_ratio)
            losses = losses + config.kl_weight * kl
        return losses.mul(self._weights[places])
