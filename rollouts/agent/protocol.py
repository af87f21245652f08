"""`AgentEnv`, which answers the model's turns for a task under a harness."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from msgspec import Struct

from rollouts.config.schema import HarnessConfig
from rollouts.sandbox.protocol import Snapshot
from rollouts.types.actions import Action, Grade
from rollouts.types.messages import Call, Message
from rollouts.types.pieces import CallRecord, Stepped
from rollouts.types.tasks import Step, Task


class EpisodeSpec(Struct, frozen=True, kw_only=True):
    """The task and the settings from which an episode's `AgentEnv` is made."""

    source: int
    task: Task
    trajectory: int = 0
    attempt: int = 1
    harness: HarnessConfig = HarnessConfig()
    bundle: bytes = b""
    workspace: Sequence[bytes] = ()
    """The sandbox snapshots to restore, if another process began the episode."""
    has_group_reward: bool = False
    """Whether its reward functions are called later, on the whole group."""


class Observation(Struct, frozen=True):
    """An environment's step, with the messages that show it to the model."""

    step: Step
    messages: Sequence[Message] = ()
    calls: Sequence[Call] = ()
    """The tool calls that the tool messages answer."""
    results: tuple[str, ...] = ()
    """Each call's result, if there were several. `step.observation` joins them."""
    tools: Sequence[Any] = ()
    """The tool schemas for the chat template to show, at the start of a conversation."""
    workspace: Snapshot | None = None
    first_call: int = 0
    """How many tool calls came before `calls`. Some chat templates number them."""
    outcomes: tuple[CallRecord, ...] = ()


class PastTurn(Struct, frozen=True):
    action: Action
    step: Stepped
    call: Call | None = None
    """Set if it stands for one call of the environment's own tools, with its result."""


class History(Struct, frozen=True):
    """The stored past of an episode, from which a lost `AgentEnv` is resumed."""

    seed: int
    opening: str
    turns: list[PastTurn]
    """Of all its branches, in the order in which they were completed."""
    env_snapshot: bytes | None
    tools: str = ""
    """As in `Step`."""


class AgentEnv(Protocol):
    async def open(self, seed: int) -> Observation: ...

    async def resume(self, history: History) -> None:
        """Restores an episode that was begun elsewhere. It is called instead of `open`."""

    async def step(self, action: Action) -> Observation: ...

    async def grade(self) -> Grade:
        """Returns the final reward, however the attempt ended. It adds to the turns' rewards."""

    async def close(self, is_over: bool) -> None:
        """Releases resources. Unless `is_over`, another process will resume the episode."""


@runtime_checkable
class Delegating(Protocol):
    """An `AgentEnv` whose turns may start sub-agents."""

    def sub_agents(self, action: Action) -> Sequence[AgentEnv]:
        """Those that this turn starts. They are played to their ends before its `step`."""

    def has_effects(self, action: Action) -> bool:
        """Whether its step changes state that other branches share."""
