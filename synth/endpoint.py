"""A model behind an OpenAI-compatible endpoint, with a budget, retries and a cache."""

import asyncio
import os
from collections import Counter
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
import msgspec
from msgspec import Struct

from rollouts.durable import replacing
from rollouts.errors import RunError
from synth.web.pages import digest

T = TypeVar("T")

KEY_VARIABLE = "ROLLOVER_API_KEY"
REPLY_TOKENS = 400
TRIES = 4
BACKOFF_S = 0.5
MAX_WAIT_S = 60.0
TIMEOUT_S = 300.0
CONNECTIONS = 8


class ModelOptions(Struct, frozen=True):
    url: str
    name: str
    budget_tokens: int = 1_000_000


class BudgetSpentError(Exception):
    """No request was made. What is in the cache can still be had."""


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


class Endpoint:
    def __init__(self, options: ModelOptions, graph: Path) -> None:
        self.counts: Counter[str] = Counter()
        self._options, self._cache = options, graph / "replies"
        self._url = f"{options.url.rstrip('/').removesuffix('/v1')}/v1/chat/completions"
        self._connections = asyncio.Semaphore(CONNECTIONS)
        self._takes_schemas = True

    async def ask(self, prompt: str, kind: type[T]) -> T:
        """Raises `MalformedReplyError` unless the reply holds such a JSON object."""
        path = self._cache / f"{digest(msgspec.json.encode([self._options.name, prompt]))}.txt"
        if path.exists():
            self.counts["cached replies"] += 1
        else:
            async with self._connections:
                content = await self._within_budget(prompt, kind)
            with replacing(path) as partial:
                partial.write_bytes(content.encode())
        text = path.read_bytes().rpartition(b"</think>")[2]
        try:
            return msgspec.json.decode(text[text.find(b"{") : text.rfind(b"}") + 1], type=kind)
        except (msgspec.DecodeError, RecursionError) as error:
            raise MalformedReplyError from error

    async def _within_budget(self, prompt: str, kind: type) -> str:
        """The most that a request can be expected to cost is set aside while it is under way."""
        reserved = len(prompt.encode()) // 2 + REPLY_TOKENS
        if self.counts["tokens"] + reserved > self._options.budget_tokens:
            raise BudgetSpentError
        self.counts["tokens"] += reserved
        try:
            completion = msgspec.json.decode(await self._post(prompt, kind), type=_Completion)
        except msgspec.DecodeError as error:
            raise RunError(f"{self._url}: its reply is no chat completion: {error}.") from error
        self.counts["requests"] += 1
        if completion.usage and completion.usage.total_tokens:
            self.counts["tokens"] += completion.usage.total_tokens - reserved
        return "".join(choice.message.content or "" for choice in completion.choices[:1])

    async def _post(self, prompt: str, kind: type) -> bytes:
        key = os.environ.get(KEY_VARIABLE)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        timeout = aiohttp.ClientTimeout(TIMEOUT_S)
        async with aiohttp.ClientSession(headers=headers, timeout=timeout) as session:
            for attempt in range(TRIES):
                body, wait_s = self._body(prompt, kind), BACKOFF_S * 2**attempt
                try:
                    async with session.post(self._url, json=body, allow_redirects=False) as reply:
                        if reply.status == 200:
                            return await reply.read()
                        problem = (
                            f"status {reply.status}: {await reply.text(errors='replace'):.300}"
                        )
                except (aiohttp.ClientError, TimeoutError) as error:
                    problem = str(error) or "no reply in time"
                else:
                    if reply.status in (400, 422) and "response_format" in body:
                        self._takes_schemas, wait_s = False, 0.0
                    elif reply.status not in (408, 429) and reply.status < 500:
                        break
                    if (asked := reply.headers.get("Retry-After", "")).isdecimal():
                        wait_s = min(float(asked), MAX_WAIT_S)
                if attempt < TRIES - 1:
                    self.counts["retries"] += 1
                    await asyncio.sleep(wait_s)
        raise RunError(
            f"{self._url}: {problem}. Check --model-url, --model and {KEY_VARIABLE}. The replies "
            "so far are cached."
        )

    def _body(self, prompt: str, kind: type) -> dict[str, Any]:
        schema = msgspec.json.schema(kind)
        schema |= schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
        form = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        return {
            "model": self._options.name,
            "messages": [{"role": "user", "content": prompt}],
            "temperature": 0,
            "max_tokens": REPLY_TOKENS,
        } | ({"response_format": form} if self._takes_schemas else {})
