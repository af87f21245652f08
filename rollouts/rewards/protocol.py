"""The interface of a built-in reward. `REWARDS` in rollouts/config/built_in.py lists them."""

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
    """The base class, made once per source in a worker. It accepts any row, and gives 0."""

    def __init__(self, config: Config, source: PromptSource) -> None:
        self.config, self.source = config, source

    @classmethod
    def flaw(cls, config: Config, source: PromptSource, problem: Problem) -> str | None:
        """Says why this reward cannot be earned on the row, in words that follow "file:line"."""
        return None

    async def grade(self, attempt: Attempt) -> Grade:
        """Is retried after an `EnvError` or a `SandboxError`, but not after a `FinalError`."""
        return Grade()

    async def close(self) -> None:
        """Ends any process that the reward has started."""
