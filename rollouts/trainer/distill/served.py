"""A teacher behind an inference server, which echoes a prompt's log-probabilities.

It needs only OpenAI's completions route, so the server can be shared, and its weights never change.
"""

import asyncio
import os
import time
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from rollouts.base.errors import InputError, RunError
from rollouts.inference.servers.http import Http, ServerError
from rollouts.types.examples import Example

API_KEY_VARIABLE = "ROLLOVER_TEACHER_API_KEY"
CALLS_AT_ONCE = 64
RETRY_INTERVAL_S = 2.0
PROBE_TOKENS = 96
SPARE_TOKENS = 8
"""Context that a server needs beyond the prompt, since it must have room to sample."""


class _Logprobs(Struct):
    token_logprobs: list[float | None]


class _Choice(Struct):
    text: str
    logprobs: _Logprobs


class _Completion(Struct):
    choices: tuple[_Choice]


class _Model(Struct):
    id: str
    max_model_len: int | None = None


class _Models(Struct):
    data: list[_Model]


class ServedTeacher:
    def __init__(self, url: str, model: str | None, wait_s: float) -> None:
        """`model` is the teacher's name at the server. The default is the first model served."""
        self._http = Http(url, os.environ.get(API_KEY_VARIABLE))
        self._model, self._wait_s = model, wait_s
        self._slots = asyncio.Semaphore(CALLS_AT_ONCE)

    async def aclose(self) -> None:
        await self._http.aclose()

    async def examine(self, student_tokenizer: Any, max_context: int) -> None:
        """Check the context limit and, as servers list no vocabulary, that ids decode as ours."""
        url, added = self._http.url, student_tokenizer.added_tokens_decoder
        ids = sorted(set(student_tokenizer.get_vocab().values()) - added.keys())
        words = [each for each in ids if student_tokenizer.decode([each]).isprintable()]
        words = [each for each in words if student_tokenizer.decode([each]).isascii()]
        probe = [*words[:: len(words) // PROBE_TOKENS + 1], *sorted(added)[:16], words[-1]]
        try:
            limit = (await self._find_model()).max_model_len
            if limit and limit < max_context + SPARE_TOKENS:
                raise InputError(
                    f"{url} reads {limit:,} tokens, and contexts reach {max_context:,}. Raise its "
                    f"limit, or set sampling.max_context to {limit - SPARE_TOKENS} or less."
                )
            echo = (await self._echo(probe)).text
        except ServerError as error:
            if error.status in (401, 403):
                raise InputError(f"{url} wants its API key. Set {API_KEY_VARIABLE}.") from error
            if "vocab" not in str(error):
                raise InputError(f"{url}: {error}. Check the server, and the url.") from error
            echo = ""
        ours = student_tokenizer.decode(probe, clean_up_tokenization_spaces=False)
        if not "".join(echo.split()).startswith("".join(ours.split())):
            raise InputError(
                f"{url} has another vocabulary than the student: it reads the same ids as other "
                "text. Use a teacher with the student's tokenizer."
            )

    async def score(self, examples: Sequence[Example]) -> list[list[float]]:
        return await asyncio.gather(*map(self._score, examples))

    async def _score(self, example: Example) -> list[float]:
        async with self._slots:
            deadline = time.monotonic() + self._wait_s
            while True:
                try:
                    choice = await self._echo(example.token_ids[: example.targets[-1] + 1])
                    return [choice.logprobs.token_logprobs[e] or 0.0 for e in example.targets]
                except ServerError as error:
                    may_pass = error.status is None or error.status == 429 or error.status >= 500
                    if not may_pass or time.monotonic() > deadline:
                        raise RunError(
                            f"the teacher at {self._http.url} cannot score: {error}. Mend it and "
                            "resume, with --set teachers.N.url if it has moved."
                        ) from error
                await asyncio.sleep(RETRY_INTERVAL_S)

    async def _find_model(self) -> _Model:
        served = (await self._http.get("/v1/models", _Models)).data
        for each in served:
            if self._model in (None, each.id):
                self._model = each.id
                return each
        raise ServerError(f"it serves {[each.id for each in served]}, and not {self._model}", 404)

    async def _echo(self, token_ids: Sequence[int]) -> _Choice:
        if not self._model:
            await self._find_model()
        body = {
            "model": self._model,
            "prompt": list(token_ids),
            "max_tokens": 1,
            "temperature": 1.0,
            "echo": True,
            "logprobs": 1,
            "skip_special_tokens": False,
        }
        [choice] = (await self._http.ask("/v1/completions", body, _Completion)).choices
        logprobs = choice.logprobs.token_logprobs[1 : len(token_ids)]
        if len(logprobs) < len(token_ids) - 1 or None in logprobs:
            raise ServerError("/v1/completions does not echo a prompt's log-probabilities", 200)
        return choice
