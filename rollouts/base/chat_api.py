"""Asks a model behind an OpenAI-compatible endpoint for a JSON object."""

import asyncio
import json
import os
import time
from collections import Counter
from itertools import count
from typing import Any, NamedTuple, TypeVar

import aiohttp
import msgspec
from msgspec import Struct

T = TypeVar("T")

KEY_VARIABLE = "ROLLOVER_API_KEY"
TRIES = 4
BACKOFF_S = 0.5
MAX_WAIT_S = 60.0


class ApiError(Exception):
    """No reply has come, after any retries that could help."""


class MalformedReplyError(Exception):
    pass


class _Message(Struct):
    content: str | None = None


class _Choice(Struct):
    message: _Message


class _Usage(Struct):
    total_tokens: int = 0


class _Completion(Struct):
    choices: list[_Choice]
    usage: _Usage | None = None


class Completion(NamedTuple):
    text: str
    tokens: int
    """Of the prompt and the reply. It is 0 if the server does not say."""


class ChatApi:
    def __init__(self, url: str, model: str, max_tokens: int, timeout_s: float) -> None:
        self.counts: Counter[str] = Counter()
        self._url = f"{url.rstrip('/').removesuffix('/v1')}/v1/chat/completions"
        self._model, self._max_tokens, self._timeout_s = model, max_tokens, timeout_s
        self._takes_schemas = True

    async def ask(
        self, prompt: str, kind: type, temperature: float = 0, is_patient: bool = False
    ) -> Completion:
        """Where the server can, it is held to the schema of `kind`.

        A server that is down or busy gets a few tries, or from the patient the whole timeout.
        """
        body = {
            "model": self._model,
            "messages": [{"role": "user", "content": prompt}],
            "temperature": temperature,
            "max_tokens": self._max_tokens,
        }
        try:
            completion = msgspec.json.decode(
                await self._post(body, kind, is_patient), type=_Completion
            )
        except msgspec.DecodeError as error:
            raise ApiError(f"{self._url}: its reply is no chat completion: {error}") from error
        self.counts["requests"] += 1
        text = "".join(choice.message.content or "" for choice in completion.choices[:1])
        return Completion(text, completion.usage.total_tokens if completion.usage else 0)

    async def _post(self, plain: dict[str, Any], kind: type, is_patient: bool) -> bytes:
        key, began = "".join(os.environ.get(KEY_VARIABLE, "").split()), time.monotonic()
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        timeout, has_schema = aiohttp.ClientTimeout(self._timeout_s), self._takes_schemas
        async with aiohttp.ClientSession(headers=headers, timeout=timeout) as session:
            for attempt in count():
                body = plain | ({"response_format": _form(kind)} if has_schema else {})
                wait_s = BACKOFF_S * 2 ** min(attempt, 5)
                try:
                    async with session.post(self._url, json=body, allow_redirects=False) as reply:
                        if reply.status == 200:
                            self._takes_schemas = has_schema  # a refusal may have other causes
                            return await reply.read()
                        text = await reply.text(errors="replace")
                        problem = f"status {reply.status}: {text:.300}"
                except (aiohttp.ClientError, TimeoutError) as error:
                    problem = str(error) or "no reply in time"
                else:
                    if reply.status in (400, 422) and has_schema:
                        has_schema, wait_s = False, 0.0
                    elif reply.status not in (408, 429) and reply.status < 500:
                        break
                    if (asked := reply.headers.get("Retry-After", "")).isdecimal():
                        wait_s = min(float(asked), MAX_WAIT_S)
                is_late = time.monotonic() + wait_s > began + self._timeout_s
                if is_late if is_patient else attempt == TRIES - 1:
                    break
                self.counts["retries"] += 1
                await asyncio.sleep(wait_s)
        raise ApiError(f"{self._url}: {problem}")


def object_in(reply: str, kind: type[T]) -> T:
    """The last one of that kind, as prose around it may have braces too."""
    text, problem = reply.rpartition("</think>")[2], "it has no JSON object"
    for start in [place for place, each in enumerate(text) if each == "{"][::-1]:
        try:
            _, end = json.JSONDecoder().raw_decode(text, start)
            return msgspec.json.decode(text[start:end], type=kind)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            problem = str(error)
    raise MalformedReplyError(problem)


def _form(kind: type) -> dict[str, Any]:
    schema = msgspec.json.schema(kind)
    schema |= schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
