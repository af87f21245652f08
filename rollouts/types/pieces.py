"""The pieces that a trajectory is reported and stored in. Their tags and field names are stored.

A conversation is a tree. Each branch alternates between sampled turns and what follows them, and
the pieces of branches that run at once are stored in the order in which they came.
"""

from collections.abc import Iterable
from enum import StrEnum
from typing import ClassVar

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
    tools: str = ""
    """The schemas of the environment's own tools, as JSON."""
    branch: ClassVar[int] = 0


class Branched(Struct, frozen=True, tag="Branched"):
    """Starts a branch, and so a segment."""

    text: str
    token_ids: tuple[int, ...]
    """Its whole context, which may begin with tokens that another branch has sampled."""
    branch: int
    max_turn_tokens: int | None = None
    origin: tuple[int, int] | None = None
    """For a harness's sub-agent: the lead's turn that started it, and its place in that turn."""
    at_s: float = 0.0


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
    branch: int = 0


class CallRecord(Struct, frozen=True):
    tool: str
    """The tool's name. Empty if the harness has no such tool."""
    has_failed: bool


class GradingProblem(StrEnum):
    TIMED_OUT = "timed_out"
    UNPAID = "unpaid"
    """An agent that grades itself met a limit, and wrote no reward."""
    NO_REWARD_FILE = "no_reward_file"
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


class Stepped(Struct, frozen=True, tag="Stepped", omit_defaults=True):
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
    branch: int = 0
    thinking_tokens: int = 0
    terminated: bool = False
    """Whether the environment or a tool ended the episode."""
    note: str = ""
    """What could not be restored before this step."""


class SummaryAsked(Struct, frozen=True, tag="SummaryAsked"):
    token_ids: tuple[int, ...]
    max_turn_tokens: int
    held_ids: tuple[int, ...]
    """The last observation, which is shown once the context is compacted."""
    branch: int = 0


class Rewritten(Struct, frozen=True, tag="Rewritten"):
    """Starts a segment."""

    token_ids: tuple[int, ...]
    """The whole context of the new segment."""
    branch: int = 0


Piece = Prompted | Branched | Sampled | Stepped | SummaryAsked | Rewritten
SegmentStart = Prompted | Branched | Rewritten


def by_branch(pieces: Iterable[Piece]) -> list[Piece]:
    """The order of a stored row, in which each segment's tokens are together."""
    return sorted(pieces, key=lambda each: each.branch)
