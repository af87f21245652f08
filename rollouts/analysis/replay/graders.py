"""Calls a user's reward function on a stored trajectory, in the way that its parameters ask for."""

import asyncio
import inspect
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from rollouts.base.errors import InputError
from rollouts.base.user_code import describe
from rollouts.config.schema import Config
from rollouts.rewards.conventions import (
    SIGNATURES,
    RewardFunction,
    Submission,
    finite_reward,
    response_text,
)
from rollouts.store.rows import turn_spans
from rollouts.tasks.problems import answer_of
from rollouts.types.messages import Message
from rollouts.types.trajectory import Trajectory


class GradeError(Exception):
    """The function gave no reward, which is not a reward of zero. The message says why."""


class Rescorer:
    def __init__(
        self, function: Callable[..., Any], config: Config, model: Path, loop: asyncio.Runner
    ) -> None:
        self._function, self._config, self._model, self._loop = function, config, model, loop
        self._conventional: RewardFunction | None = None
        with suppress(TypeError):
            self._conventional = RewardFunction(function)
            return
        try:
            inspect.signature(function).bind(None)
        except TypeError:
            problem = f"--rescore: the function must take (trajectory), or {SIGNATURES}."
            raise InputError(problem) from None

    @property
    def takes_batches(self) -> bool:
        return bool(self._conventional and self._conventional.takes_batches)

    def grade(self, batch: Sequence[Trajectory]) -> list[float | None]:
        """Grades a group if `takes_batches`, or else one trajectory. None marks a skipped one.

        The function runs on the calling thread, so that it may use signals.
        """
        conventional = self._conventional
        submissions = list(map(self._submission, batch)) if conventional else []
        try:
            returned = conventional.call(submissions) if conventional else self._function(batch[0])
            if inspect.iscoroutine(returned):
                returned = self._loop.run(returned)
        except (Exception, SystemExit) as error:
            raise GradeError(describe("the function", error)) from error
        try:
            if conventional:
                return [each.value for each in conventional.scores(returned, len(batch))]
            return [finite_reward(returned, returned)]
        except (TypeError, ValueError, OverflowError) as error:
            raise GradeError(str(error)) from error

    def _response(self, trajectory: Trajectory) -> str:
        ids, texts = trajectory.token_ids, [each["content"] for each in trajectory.messages]
        if trajectory.turns == 1 and not self._model.exists():  # so there is no tokenizer
            return texts[1]
        turns: list[tuple[Sequence[int] | str, Sequence[int] | str]] = []
        end = 0
        for number, (segment, span) in enumerate(turn_spans(asdict(trajectory))):
            read = ids[end : span.start] if end > segment else f"\n{texts[2 * number]}\n"
            turns.append((read if number else "", ids[span]))
            end = span.stop
        return response_text(self._decode, turns)

    @cached_property
    def _decode(self) -> Callable[[Sequence[int]], str]:
        from rollouts.models.chat import ChatFormat
        from rollouts.models.loading import load_tokenizer

        return ChatFormat(load_tokenizer(self._model)).plain_text

    def _submission(self, trajectory: Trajectory) -> Submission:
        source = next(each for each in self._config.tasks if each.name == trajectory.source)
        first, *rest = trajectory.messages
        last = (trajectory.turn_order or [trajectory.turns - 1])[-1]
        tokens = zip(trajectory.token_ids, trajectory.versions, strict=True)
        return Submission(
            row=json.dumps(trajectory.task),
            source=source.name,
            prompt=tuple(Message(**each) for each in (*(trajectory.preamble or ()), first)),
            completion=tuple(Message(**each) for each in rest[: 2 * last + 1]),
            options=getattr(source, "reward_args", {}),
            response=self._response(trajectory),
            answer=json.dumps(
                answer_of(trajectory.task, getattr(source, "answer_key", None), True)
            ),
            token_ids=tuple(token for token, version in tokens if version is not None),
            version=max(each or 0 for each in trajectory.versions),
            updates=self._config.updates,
        )
