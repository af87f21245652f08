"""A turn of the model, and the reward that an episode gets at its end."""

from collections.abc import Sequence

from msgspec import Struct

from rollouts.types.pieces import Grading
from rollouts.types.reasoning import after_reasoning


class Action(Struct, frozen=True):
    text: str
    token_ids: Sequence[int] = ()
    prompt_tokens: int = 0
    is_cut: bool = False
    """Whether the turn reached a token limit before its end token."""
    version: int = 0
    is_thinking: bool = False
    """Whether the context opened a reasoning block, so that the turn begins inside it."""
    read_ids: Sequence[int] = ()
    """The tokens between the previous turn and this one, if both are in one segment."""
    is_last: bool = False
    """Whether a limit ends the episode after this turn."""

    @property
    def said(self) -> str:
        return after_reasoning(self.text, self.is_thinking)


class Grade(Struct, frozen=True):
    reward: float = 0.0
    exhibit: str = ""
    """The result for a judge to read, if a judge gives the reward."""
    states_answer: bool | None = None
    """Whether the reply states an answer. None unless a built-in reward looked for one."""
    details: Grading | None = None
    note: str = ""
    """What could not be restored before grading."""
