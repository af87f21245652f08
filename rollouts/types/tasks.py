"""A task, and an environment as the episode loop sees it."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from rollouts.types.messages import Call


class Task(Struct, frozen=True):
    id: str
    row: str
    """A JSON object, as its source wrote it, so that it comes back exactly as it went in."""
    topic: str = ""
    """The key under which the curriculum keeps the pass rate of a task that rarely repeats."""


class Step(Struct, frozen=True):
    observation: str
    reward: float
    terminated: bool = False
    truncated: bool = False
    max_turn_tokens: int | None = None
    """The environment's own limit on the turn that follows."""
    snapshot: bytes | None = None
    """The environment's state after this step, if it can save that and the episode goes on."""
    is_too_long: bool = False
    """Whether the observation fits in no context, and so has been cut to its start."""
    system: str = ""
    tools: str = ""
    """From a reset: the environment's own system prompt, and its tools' schemas as JSON."""
    note: str = ""
    """What could not be restored before this step."""


class EnvHistory(Struct, frozen=True):
    """The calls that an environment had answered when it was lost."""

    seed: int
    actions: Sequence[str | Call]
    observations: list[str]
    """The first observation comes from `reset`."""
    snapshot: bytes | None

    @property
    def replies(self) -> list[str]:
        """The actions that were no calls of the environment's own tools."""
        return [each for each in self.actions if isinstance(each, str)]


class Exchange(Struct, frozen=True):
    """What an agent saw, and what it did about it."""

    observation: str
    action: str


class EnvError(Exception):
    """The environment failed, and with it the attempt. The message is the reason."""


class FinalError(EnvError):
    """An environment failure that a retry would not fix."""


class StateLostError(EnvError):
    """The state before the failed call cannot be rebuilt, so another attempt must start afresh."""


class Environment(Protocol):
    async def reset(self, seed: int) -> Step: ...

    async def resume(self, past: EnvHistory) -> None:
        """Restores the state after `past`. It is called instead of `reset`."""

    async def step(self, action: str) -> Step: ...

    async def close(self) -> None: ...
