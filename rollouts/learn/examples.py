"""What goes into the trainer and what comes out. Importing this does not import torch."""

from msgspec import Struct


class Example(Struct, frozen=True, kw_only=True):
    token_ids: list[int]
    targets: list[int]
    """The positions, in order, of the tokens that are in the loss. There is at least one."""
    logprobs: list[float] = []
    """For each target, as sampled. A supervised example has none."""
    advantage: float = 0.0
    fresh: int = 0
    """How many of the last targets were sampled by the very weights that are being trained."""


class Gap(Struct, frozen=True):
    """How far the sampler's log-probabilities are from the trainer's, on the same weights."""

    tokens: int
    mean: float
    largest: float


class StepMetrics(Struct, frozen=True, kw_only=True):
    loss: float
    grad_norm: float
    loss_tokens: int
    gated_tokens: int
    """Of those in the loss, how many had a ratio outside its interval."""
    mean_abs_log_ratio: float
    logprob_gap: Gap | None = None
