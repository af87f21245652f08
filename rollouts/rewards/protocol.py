"""What a built-in reward does. `REWARDS` in rollouts/config/built_in.py lists them."""

from typing import NamedTuple

from rollouts.config.schema import Config
from rollouts.config.sources.files import PromptSource
from rollouts.rewards.conventions import Submission
from rollouts.sandbox.workspace import Workspace
from rollouts.types.actions import Action, Grade
from rollouts.types.problems import Problem


class Attempt(NamedTuple):
    problem: Problem
    submission: Submission
    reply: Action
    """The model's last turn, without its tool calls."""
    workspace: Workspace


class BuiltInReward:
    """A worker has one for each source that uses it. By default it accepts any row, and gives 0."""

    def __init__(self, config: Config, source: PromptSource) -> None:
        self.config, self.source = config, source

    @classmethod
    def flaw(cls, config: Config, source: PromptSource, problem: Problem) -> str | None:
        """Why it could never be earned on this row. The text follows the row's file and line."""
        return None

    async def grade(self, attempt: Attempt) -> Grade:
        """It is asked again after an `EnvError` or a `SandboxError`, unless that is final."""
        return Grade()

    async def close(self) -> None:
        """Ends any process that it has started."""
