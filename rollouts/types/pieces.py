"""The pieces that a trajectory is reported and stored in. Their tags and field names are stored."""

from enum import StrEnum

from msgspec import Struct

from rollouts.types.messages import Message


class Prompted(Struct, frozen=True, tag="Prompted"):
    text: str
    token_ids: tuple[int, ...]
    waited_s: float = 0.0
    max_turn_tokens: int | None = None
    """The environment's own limit on the turn that follows."""
    preamble: tuple[Message, ...] = ()
    """The messages before the first observation."""
    unprefaced_ids: tuple[int, ...] = ()
    """Where the model is told its effort: the prompt without that, as a teacher sees it."""
    at_s: float = 0.0
    """When it was stored, on the run's clock."""


class Sampled(Struct, frozen=True, tag="Sampled"):
    token_ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    version: int
    sampling_s: float = 0.0
    """Since its turn's first token."""
    ends_turn: bool = False
    at_s: float = 0.0


class CallRecord(Struct, frozen=True):
    tool: str
    """Empty unless the harness has it."""
    has_failed: bool


class GradingProblem(StrEnum):
    TIMED_OUT = "timed_out"
    UNPAID = "unpaid"
    """An agent that grades itself met a limit, and wrote no reward."""
    IGNORED = "ignored"
    """An agent wrote a reward, and its source's `reward` does not name `agent`."""


class Grading(Struct, frozen=True, omit_defaults=True):
    """How the reward at an episode's end came about."""

    parts: dict[str, float] = {}
    """Those of built-in rewards."""
    output: str | None = None
    """From hidden tests."""
    problem: GradingProblem | None = None
    submission: bytes = b""
    """What reward functions are given, kept so that they can be called later, or again."""
    by_functions: float = 0.0
    """What they have added to the reward."""
    function_parts: dict[str, float] = {}


class Stepped(Struct, frozen=True, tag="Stepped"):
    """Completes a turn."""

    action: str
    observation: str
    reward: float
    token_ids: tuple[int, ...]
    """The observation as the model saw it. Empty after the last turn, and before a rewriting."""
    waited_s: float = 0.0
    """From the turn's last token."""
    max_turn_tokens: int | None = None
    sampled_s: float = 0.0
    results: tuple[str, ...] = ()
    """Of its tool calls, where it had several."""
    exhibit: str = ""
    """After the last turn: what a judge is to read."""
    at_s: float = 0.0
    is_cut: bool | None = None
    """Whether a limit ended it. Format 1 did not say."""
    calls: tuple[CallRecord, ...] = ()
    states_answer: bool | None = None
    """After the last turn, where a built-in reward looked for one."""
    grading: Grading | None = None


class SummaryAsked(Struct, frozen=True, tag="SummaryAsked"):
    token_ids: tuple[int, ...]
    max_turn_tokens: int
    held_ids: tuple[int, ...]
    """The last observation, which is shown once the context is compacted."""


class Rewritten(Struct, frozen=True, tag="Rewritten"):
    """Starts a segment."""

    token_ids: tuple[int, ...]
    """A whole context."""


Piece = Prompted | Sampled | Stepped | SummaryAsked | Rewritten
