"""Calls a user's reward function on a stored trajectory, in the way that its parameters ask for."""

import asyncio
import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rollouts.config import Config
from rollouts.envs.messages import Message
from rollouts.envs.problems import answer_of
from rollouts.errors import InputError
from rollouts.rewards.conventions import SIGNATURES, RewardFunction, Submission, finite_reward
from rollouts.runs import Trajectory
from rollouts.user_code import describe


class GradeError(Exception):
    """The function gave no reward, which is not a reward of zero. The message says why."""


class Grader:
    def __init__(self, function: Callable[..., Any], config: Config, loop: asyncio.Runner) -> None:
        self._function, self._config, self._loop = function, config, loop
        self._conventional: RewardFunction | None = None
        with suppress(TypeError):
            self._conventional = RewardFunction(function)
            return
        try:
            inspect.signature(function).bind(None)
        except TypeError:
            problem = f"--rescore: the function must take (trajectory), or {SIGNATURES}."
            raise InputError(problem) from None

    def grade(self, trajectory: Trajectory) -> float:
        """On the calling thread, so that a function may use signals."""
        conventional = self._conventional
        try:
            if conventional:
                returned = conventional.call(self._submission(trajectory))
            else:
                returned = self._function(trajectory)
            if inspect.iscoroutine(returned):
                returned = self._loop.run(returned)
        except (Exception, SystemExit) as error:
            raise GradeError(describe("the function", error)) from error
        try:
            return finite_reward(
                conventional.value(returned) if conventional else returned, returned
            )
        except (TypeError, ValueError, OverflowError) as error:
            raise GradeError(str(error)) from error

    def _submission(self, trajectory: Trajectory) -> Submission:
        source = next(each for each in self._config.tasks if each.name == trajectory.source)
        first, *rest = trajectory.messages
        tokens = zip(trajectory.token_ids, trajectory.versions, strict=True)
        return Submission(
            row=json.dumps(trajectory.task),
            source=source.name,
            prompt=tuple(Message(**each) for each in (*(trajectory.preamble or ()), first)),
            completion=tuple(Message(**each) for each in rest[:-1]),
            answer=json.dumps(answer_of(trajectory.task, source.answer_key, True)),
            token_ids=tuple(token for token, version in tokens if version is not None),
            version=max(each or 0 for each in trajectory.versions),
            updates=self._config.updates,
        )
