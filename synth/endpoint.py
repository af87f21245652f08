"""A client for the model that grows the graph and writes tasks, with a token budget and a cache."""

import asyncio
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from rollouts.base.chat_api import KEY_VARIABLE, ApiError, ChatApi, object_in
from rollouts.base.durable import replacing
from rollouts.base.errors import RunError
from synth.web.pages import digest

T = TypeVar("T")

REPLY_TOKENS = 400
TIMEOUT_S = 300.0
CONNECTIONS = 8


class ModelOptions(Struct, frozen=True):
    url: str
    name: str
    budget_tokens: int = 1_000_000


class BudgetSpentError(Exception):
    """The token budget does not allow the request. Cached replies are still available."""


class Endpoint:
    def __init__(self, options: ModelOptions, graph: Path) -> None:
        self._api = ChatApi(options.url, options.name, REPLY_TOKENS, TIMEOUT_S)
        self.counts = self._api.counts
        self._options, self._cache = options, graph / "replies"
        self._connections = asyncio.Semaphore(CONNECTIONS)

    async def ask(self, prompt: str, kind: type[T]) -> T:
        """Ask for a JSON object of type `kind`. Raises `MalformedReplyError` if none comes."""
        path = self._cache / f"{digest(msgspec.json.encode([self._options.name, prompt]))}.txt"
        if path.exists():
            self.counts["cached replies"] += 1
        else:
            async with self._connections:
                content = await self._within_budget(prompt, kind)
            with replacing(path) as partial:
                partial.write_bytes(content.encode())
        return object_in(path.read_bytes().decode(errors="replace"), kind)

    async def _within_budget(self, prompt: str, kind: type) -> str:
        """Make the request, reserving its highest likely cost in tokens while it is in flight."""
        reserved = len(prompt.encode()) // 2 + REPLY_TOKENS
        if self.counts["tokens"] + reserved > self._options.budget_tokens:
            raise BudgetSpentError
        self.counts["tokens"] += reserved
        try:
            answer = await self._api.ask(prompt, kind)
        except ApiError as error:
            raise RunError(
                f"{error}. Check --model-url, --model and {KEY_VARIABLE}. The replies so far are "
                "cached."
            ) from error
        self.counts["tokens"] += (answer.tokens or reserved) - reserved
        return answer.text
