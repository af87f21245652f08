"""What answers the model's turns: a task under our harness, or an outside agent."""

from collections.abc import Sequence
from typing import Any, Protocol

from msgspec import Struct

from rollouts.config import HarnessConfig
from rollouts.envs.messages import Call, Message
from rollouts.envs.protocol import Step, Task
from rollouts.rewards.reasoning import after_reasoning
from rollouts.sandbox.protocol import Snapshot
from rollouts.store.records import CallRecord, Grading


class Casting(Struct, frozen=True, kw_only=True):
    """What a scene is set from."""

    source: int
    task: Task
    trajectory: int = 0
    attempt: int = 1
    harness: HarnessConfig = HarnessConfig()
    bundle: bytes = b""
    workspace: Sequence[bytes] = ()
    """Its sandbox's snapshots, where another process began it."""
    has_group_reward: bool = False
    """Its reward functions are called later, with its siblings."""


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


class Cue(Struct, frozen=True):
    """A step, with how the model is shown it."""

    step: Step
    messages: Sequence[Message] = ()
    calls: Sequence[Call] = ()
    """Those that its tool messages answer."""
    results: tuple[str, ...] = ()
    """Of several calls. The observation joins them."""
    is_whole: bool = False
    """Its messages are a conversation of their own, and do not follow the last turn."""
    tools: Sequence[Any] = ()
    """The schemas that the chat template is to show, in a whole conversation."""
    workspace: Snapshot | None = None
    first_call: int = 0
    """How many calls came before its own. Some templates number them."""
    outcomes: tuple[CallRecord, ...] = ()


class PastTurn(Struct, frozen=True):
    action: Action
    observation: str
    results: tuple[str, ...]
    reward: float


class History(Struct, frozen=True):
    """What a scene had been through when it was lost."""

    seed: int
    opening: str
    turns: list[PastTurn]
    env_snapshot: bytes | None


class Grade(Struct, frozen=True):
    reward: float = 0.0
    exhibit: str = ""
    """The result that a judge is to read, where the reward is left to one."""
    states_answer: bool | None = None
    """Where a built-in reward looked for one."""
    details: Grading | None = None


class Scene(Protocol):
    async def open(self, seed: int) -> Cue: ...

    async def resume(self, history: History) -> None:
        """In place of `open`."""

    async def step(self, action: Action) -> Cue: ...

    async def grade(self) -> Grade:
        """What the attempt earns as a whole, however it has ended, beside its turns' rewards."""

    async def close(self, is_over: bool) -> None:
        """Unless it is over, another process will take it up."""
