"""What answers the model's turns: a task under our harness, or an outside agent."""

from collections.abc import Sequence
from typing import Any, Protocol

from msgspec import Struct

from rollouts.config.schema import HarnessConfig
from rollouts.sandbox.protocol import Snapshot
from rollouts.types.actions import Action, Grade
from rollouts.types.messages import Call, Message
from rollouts.types.pieces import CallRecord
from rollouts.types.tasks import Step, Task


class EpisodeSpec(Struct, frozen=True, kw_only=True):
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


class Observation(Struct, frozen=True):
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


class AgentEnv(Protocol):
    async def open(self, seed: int) -> Observation: ...

    async def resume(self, history: History) -> None:
        """In place of `open`."""

    async def step(self, action: Action) -> Observation: ...

    async def grade(self) -> Grade:
        """What the attempt earns as a whole, however it has ended, beside its turns' rewards."""

    async def close(self, is_over: bool) -> None:
        """Unless it is over, another process will take it up."""
