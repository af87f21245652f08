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
    """The prompt without its effort preface, as a teacher sees it. Empty if there is none."""
    at_s: float = 0.0
    """When it was stored, on the run's clock."""


class Sampled(Struct, frozen=True, tag="Sampled", omit_defaults=True):
    token_ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    version: int
    sampling_s: float = 0.0
    """The time since the first token of this turn."""
    ends_turn: bool = False
    at_s: float = 0.0
    routing: tuple[bytes, ...] = ()
    """The experts chosen for the turn's last so many tokens, or b"". A server tells them late, so
    they may reach back into earlier pieces, and this one may have no token."""


class CallRecord(Struct, frozen=True):
    tool: str
    """The tool's name. Empty if the harness has no such tool."""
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
    """The score from each built-in reward."""
    output: str | None = None
    """The output of the hidden tests."""
    problem: GradingProblem | None = None
    submission: bytes = b""
    """The input of the reward functions, kept so that they can be called later, or again."""
    by_functions: float = 0.0
    """The amount that the reward functions added to the reward."""
    function_parts: dict[str, float] = {}


class Stepped(Struct, frozen=True, tag="Stepped"):
    """Completes a turn."""

    action: str
    observation: str
    reward: float
    token_ids: tuple[int, ...]
    """The observation's tokens. Empty after the last turn, and before a context is rewritten."""
    waited_s: float = 0.0
    """The time from the turn's last token until its observation."""
    max_turn_tokens: int | None = None
    sampled_s: float = 0.0
    results: tuple[str, ...] = ()
    """The result of each tool call, if the turn made several."""
    exhibit: str = ""
    """The text for a judge to read. Only the last turn has it."""
    at_s: float = 0.0
    is_cut: bool | None = None
    """Whether a token limit ended the turn. None in store format 1."""
    calls: tuple[CallRecord, ...] = ()
    states_answer: bool | None = None
    """Whether the last reply states an answer. None unless a built-in reward looked for one."""
    grading: Grading | None = None


class SummaryAsked(Struct, frozen=True, tag="SummaryAsked"):
    token_ids: tuple[int, ...]
    max_turn_tokens: int
    held_ids: tuple[int, ...]
    """The last observation, which is shown once the context is compacted."""


class Rewritten(Struct, frozen=True, tag="Rewritten"):
    """Starts a segment."""

    token_ids: tuple[int, ...]
    """The whole context of the new segment."""


Piece = Prompted | Sampled | Stepped | SummaryAsked | Rewritten
