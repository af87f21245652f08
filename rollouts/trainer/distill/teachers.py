"""All the teachers of a run. Each scores the requests that name it, once for each update.

A request has every token of a trajectory, so it does not matter which versions sampled them.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

import torch

from rollouts.base.errors import InputError
from rollouts.config.schema import Config
from rollouts.trainer.distill.served import ServedTeacher
from rollouts.trainer.distill.teacher_cache import TeacherCache
from rollouts.types.examples import Example, ScoreRequest, Segment

Fetch = Callable[[int], AbstractAsyncContextManager[Path]]
"""Yields the folder of a teacher, given by its number."""


class Teachers:
    def __init__(self, config: Config, student_tokenizer: Any, device: torch.device) -> None:
        self._teachers, self._tokenizer = config.teachers, student_tokenizer
        self.teacher_cache = TeacherCache(config, device)
        self._servers = {
            number: ServedTeacher(each.url, each.model, config.cluster.wait_s)
            for number, each in enumerate(config.teachers)
            if each.url
        }

    async def aclose(self) -> None:
        for server in self._servers.values():
            await server.aclose()

    async def examine(self, fetch: Fetch, max_context: int, servers_too: bool = True) -> None:
        """Raises `InputError` unless all can teach. The folders need not hold the weights."""
        for number in range(len(self._teachers)):
            try:
                if number not in self._servers:
                    async with fetch(number) as folder:
                        self.teacher_cache.examine(
                            self._name(number), folder, self._tokenizer, max_context
                        )
                elif servers_too:
                    await self._servers[number].examine(self._tokenizer, max_context)
            except InputError as error:
                raise _teacher_error(number, error) from error

    async def score(
        self, score_requests: Mapping[Segment, ScoreRequest], fetch: Fetch
    ) -> dict[Segment, list[float]]:
        """The teachers' log-probability of each target token, keyed like `score_requests`."""
        by_teacher: dict[int, dict[Segment, Example]] = defaultdict(dict)
        for key, score_request in score_requests.items():
            by_teacher[score_request.teacher][key] = score_request.example
        scores: dict[Segment, list[float]] = {}

        async def ask(number: int) -> None:
            scored = await self._servers[number].score([*by_teacher[number].values()])
            scores.update(zip(by_teacher[number], scored, strict=True))

        await asyncio.gather(*map(ask, by_teacher.keys() & self._servers.keys()))
        # Loaded teachers go first, or cycling through more than fit would always miss the cache.
        local = by_teacher.keys() - self._servers.keys()
        for number in sorted(
            local, key=lambda each: self._name(each) not in self.teacher_cache.loaded
        ):
            if (name := self._name(number)) not in self.teacher_cache.loaded:
                async with fetch(number) as folder:
                    try:
                        self.teacher_cache.load(name, folder)
                    except InputError as error:
                        raise _teacher_error(number, error) from error
            scored = self.teacher_cache.score(name, [*by_teacher[number].values()])
            scores.update(zip(by_teacher[number], scored, strict=True))
        return scores

    def _name(self, number: int) -> str:
        return str(self._teachers[number].model)


def _teacher_error(number: int, error: InputError) -> InputError:
    return InputError(f"teachers[{number}]: {str(error).removeprefix('model.name: ')}")
