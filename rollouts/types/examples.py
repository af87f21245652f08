"""What goes into the trainer and what comes out. Importing this does not import torch."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import force_setattr, replace

Segment = tuple[int, int]
"""A trajectory's number, and the index of one of its segments."""
_ARRAYS = {"token_ids": "i", "targets": "i", "logprobs": "f", "teacher_logprobs": "f", "ages": "H"}


class Example(Struct, frozen=True, kw_only=True):
    """Its sequences are held as arrays, however they are given."""

    token_ids: Sequence[int]
    targets: Sequence[int]
    """The positions, in order, of the tokens that are in the loss. There is at least one."""
    logprobs: Sequence[float] = ()
    """The sampler's log-probability of each target. Empty in a supervised example."""
    advantage: float = 0.0
    teacher_logprobs: Sequence[float] = ()
    """The teacher's log-probability of each target. If given, they replace `advantage`."""
    ages: Sequence[int] = ()
    """By how many updates the weights that sampled each target are behind. Empty means 0."""
    routing: bytes = b""
    """The experts that the sampler chose for each target, as `joined_routing` gives them."""
    trajectory: int | None = None
    """Its trajectory's place in the batch, which its other segments share. None if it is alone."""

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
        return replace(
            self,
            token_ids=self.token_ids[:max_context],
            targets=self.targets[:count],
            logprobs=self.logprobs[:count],
            teacher_logprobs=self.teacher_logprobs[:count],
            ages=self.ages[:count],
            routing=self.routing[: count * len(self.routing) // len(self.targets)],
        )


def joined_routing(tokens: Sequence[bytes | None]) -> bytes:
    """The tokens' routing in rows of one width, with 0xFF for any that has none."""
    unknown = b"\xff" * len(next(filter(None, tokens), b""))
    return b"".join([each or unknown for each in tokens]) if unknown else b""


class BatchFacts(Struct, frozen=True):
    """What a rank must know of an update besides its own examples."""

    trajectories: int | None = None
    """In the batch, with those that are not in the loss. None if all are."""
    version: int = 1
    """The version that the update makes."""
    updates: int = 1
    """The run's last version."""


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


class AgeCounts(Struct, frozen=True):
    age: int
    tokens: int
    gated: int


class StepMetrics(Struct, frozen=True, kw_only=True):
    loss_tokens: int
    loss: float | None = None
    """This field and those after it are not reported by a user's own trainer."""
    grad_norm: float | None = None
    skipped: bool = False
    """The gradient was not finite, so the weights and the optimizer are as they were."""
    skipped_minibatches: int = 0
    """Of an update that was not skipped as a whole."""
    learning_rate: float | None = None
    gated_tokens: int | None = None
    """How many tokens in the loss were masked or clipped for their importance ratio."""
    by_age: tuple[AgeCounts, ...] = ()
    mean_abs_log_ratio: float | None = None
    entropy: float | None = None
    sampler_kl: float | None = None
    """KL(sampler || trainer) for each token, by the k3 estimate."""
    reference_kl: float | None = None
    """KL(trainer || version 0), if the loss has that term."""
    logprob_gap: LogprobGap | None = None
    teacher_kl: float | None = None
    """The mean of log p_student - log p_teacher over the distilled tokens, before clipping."""
    expert_load: float | None = None
    """The busiest expert's tokens over the mean expert's, as a mean over the MoE layers."""
    idle_experts: float | None = None
    """The share of experts that got no token in the loss."""
    replayed_share: float | None = None
    """The share of tokens whose routing was the sampler's."""
    rerouted_share: float | None = None
    """The share of those, over all layers, for which the trainer would have chosen otherwise."""
