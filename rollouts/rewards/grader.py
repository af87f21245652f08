"""Computes a finished attempt's reward from its source's built-in rewards and functions.

A reward that fails is retried, since the attempt may have taken hours. If it still fails, so does
the trajectory: a missing reward is not a reward of zero.
"""

from functools import cache
from pkgutil import resolve_name

import msgspec
from msgspec.structs import replace

from rollouts.config.built_in import REWARDS
from rollouts.config.schema import Config
from rollouts.config.sources.files import PromptSource
from rollouts.config.values import is_code
from rollouts.rewards.answers import looks_like_maths
from rollouts.rewards.by_answer import right_answers
from rollouts.rewards.functions import NO_VALUE, RewardFunctions
from rollouts.rewards.protocol import Attempt, BuiltInReward
from rollouts.sandbox.hosts.functions import HostPool
from rollouts.sandbox.protocol import SandboxError
from rollouts.types.actions import Grade
from rollouts.types.pieces import Grading
from rollouts.types.problems import Problem
from rollouts.types.tasks import EnvError, FinalError


def rewards_for(source: PromptSource, problem: Problem) -> tuple[str, ...]:
    """The source's rewards, or else the built-in one that fits the problem."""
    if source.rewards or problem.tests or problem.harbor:
        return source.rewards or ("tests",)
    return ("math",) if all(map(looks_like_maths, right_answers(problem))) else ("exact",)


@cache
def built_in_reward(name: str) -> type[BuiltInReward]:
    found: type[BuiltInReward] = resolve_name(REWARDS[name])
    return found


class Grader:
    def __init__(self, config: Config, source: PromptSource, pool: HostPool) -> None:
        self.config, self.source = config, source
        self.functions = RewardFunctions(source, pool)
        self._built_in = {name: built_in_reward(name)(config, source, pool) for name in REWARDS}

    async def grade(self, attempt: Attempt, has_group_reward: bool) -> Grade:
        """The weighted sum of the rewards. Functions that need the whole group are left out."""
        source = self.source
        weighted = source.weighted_rewards or [(rewards_for(source, attempt.problem)[0], 1.0)]
        grades = {e: await self._retried(e, attempt) for e, _ in weighted if not is_code(e)}
        details = next((each.details for each in grades.values() if each.details), Grading())
        if weighted[1:]:
            details = replace(details, parts={name: each.reward for name, each in grades.items()})
        if source.functions:
            details = replace(details, submission=msgspec.msgpack.encode(attempt.submission))
        if source.functions and not has_group_reward:
            [score] = await self.functions.scores([attempt.submission])
            if score.value is None and not grades:
                raise FinalError(NO_VALUE)
            details = replace(details, by_functions=score.value or 0.0, function_parts=score.parts)
        reward = sum(weight * grades[name].reward for name, weight in weighted if name in grades)
        stated = (each.states_answer for each in grades.values() if each.states_answer is not None)
        return Grade(
            reward + details.by_functions, states_answer=next(stated, None), details=details
        )

    async def _retried(self, name: str, attempt: Attempt) -> Grade:
        for _ in range(1 + self.config.env.retries):
            try:
                return await self._built_in[name].grade(attempt)
            except FinalError:
                raise
            except (EnvError, SandboxError) as error:
                reason = str(error)
        raise FinalError(f"no reward: {reason}")
