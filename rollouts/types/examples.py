"""What goes into the trainer and what comes out. Importing this does not import torch."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import force_setattr

Segment = tuple[int, int]
"""A trajectory's number, and the index of one of its segments."""
_ARRAYS = {"token_ids": "i", "targets": "i", "logprobs": "f", "teacher_logprobs": "f"}


class Example(Struct, frozen=True, kw_only=True):
    """Its sequences are held as arrays of 32-bit numbers, however they are given."""

    token_ids: Sequence[int]
    targets: Sequence[int]
    """The positions, in order, of the tokens that are in the loss. There is at least one."""
    logprobs: Sequence[float] = ()
    """The sampler's log-probability of each target. Empty in a supervised example."""
    advantage: float = 0.0
    teacher_logprobs: Sequence[float] = ()
    """The teacher's log-probability of each target. If given, they replace `advantage`."""
    fresh: int = 0
    """How many of the last targets were sampled by the very weights that are being trained."""

    def __post_init__(self) -> None:
        for name, code in _ARRAYS.items():
            if not isinstance(given := getattr(self, name), array):
                force_setattr(self, name, array(code, given))

    @property
    def inputs(self) -> Sequence[int]:
        """The tokens that the model has to read: all before the last target."""
        return self.token_ids[: self.targets[-1]]

    def within(self, max_context: int) -> "Example":
        """Truncates to `max_context` tokens (0 means no limit). No target may be left."""
        if not 0 < max_context < len(self.token_ids):
            return self
        count = bisect_left(self.targets, max_context)
        return Example(
            token_ids=self.token_ids[:max_context],
            targets=self.targets[:count],
            logprobs=self.logprobs[:count],
            advantage=self.advantage,
            teacher_logprobs=self.teacher_logprobs[:count],
            fresh=max(0, self.fresh - (len(self.targets) - count)),
        )


class ScoreRequest(Struct, frozen=True, kw_only=True):
    """An example for a teacher to score."""

    teacher: int
    example: Example
    """The example without the effort preface, which a single-effort teacher never saw."""


class LogprobGap(Struct, frozen=True):
    """How far the sampler's log-probabilities are from the trainer's, on the same weights."""

    tokens: int
    mean: float
    largest: float


class StepMetrics(Struct, frozen=True, kw_only=True):
    loss_tokens: int
    loss: float | None = None
    """This field and those after it are not reported by a user's own trainer."""
    grad_norm: float | None = None
    skipped: bool = False
    """The gradient was not finite, so the weights and the optimizer are as they were."""
    gated_tokens: int | None = None
    """How many tokens in the loss were masked or clipped for their importance ratio."""
    mean_abs_log_ratio: float | None = None
    logprob_gap: LogprobGap | None = None
    teacher_kl: float | None = None
    """The mean of log p_student - log p_teacher over the distilled tokens, before clipping."""
