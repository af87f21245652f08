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
    """It reached a limit before its end token."""
    version: int = 0
    is_thinking: bool = False
    """Its context had opened reasoning, so it begins inside that."""
    read_ids: Sequence[int] = ()
    """What stands between the turn before it and itself, where both are in one segment."""
    is_last: bool = False
    """A limit ends the episode after it."""

    @property
    def said(self) -> str:
        return after_reasoning(self.text, self.is_thinking)


class Grade(Struct, frozen=True):
    reward: float = 0.0
    exhibit: str = ""
    """The result that a judge is to read, where the reward is left to one."""
    states_answer: bool | None = None
    """Where a built-in reward looked for one."""
    details: Grading | None = None
