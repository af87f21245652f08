"""The built-in reward that verl's tools give: for each call, and from `calc_reward` at the end."""

from rollouts.config.schema import Config
from rollouts.config.sources.files import PromptSource
from rollouts.rewards.protocol import Attempt, BuiltInReward
from rollouts.types.actions import Grade
from rollouts.types.problems import Problem


class ToolRewards(BuiltInReward):
    @classmethod
    def flaw(cls, config: Config, source: PromptSource, problem: Problem) -> str | None:
        if all(each.own_tools for each in config.harnesses_of(source)):
            return None
        return "is graded by tools. Give each of its harnesses a tool that is a class"

    async def grade(self, attempt: Attempt) -> Grade:
        scores = attempt.submission.tool_scores
        return Grade(sum(scores.steps) + sum(scores.final.values()))
