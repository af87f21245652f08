"""A client for the model that grows the graph and writes tasks, with a token budget and a cache."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from rollouts.base.chat_api import KEY_VARIABLE, ApiError, ChatApi, RefusedError, object_in
from rollouts.base.durable import replacing
from rollouts.base.errors import RunError
from synth.web.pages import digest

T = TypeVar("T")

REPLY_TOKENS = 400
TIMEOUT_S = 300.0
CONNECTIONS = 8
FIRST_WAIT_S, LONGEST_WAIT_S = 1.0, 60.0


class ModelOptions(Struct, frozen=True):
    url: str
    name: str
    budget_tokens: int = 1_000_000


class BudgetSpentError(Exception):
    """The token budget does not allow the request. Cached replies are still available."""


class Endpoint:
    def __init__(self, options: ModelOptions, folder: Path, outlasts: bool = False) -> None:
        """With `outlasts`, a failed request is repeated until it works. `problem` then says why."""
        self._api = ChatApi(options.url, options.name, REPLY_TOKENS, TIMEOUT_S)
        self.counts, self.problem = self._api.counts, ""
        self._options, self._cache, self._outlasts = options, folder / "replies", outlasts
        self._connections = asyncio.Semaphore(CONNECTIONS)
        self._reserved, self._released = 0, asyncio.Event()

    async def ask(self, turns: Sequence[str], kind: type[T]) -> T:
        """Ask for a JSON object of type `kind`. Raises `MalformedReplyError` if none comes.

        `turns` are worked examples, each a prompt and its reply, and then the prompt.
        """
        key = msgspec.json.encode([self._options.name, turns, msgspec.json.schema(kind)])
        path = self._cache / f"{digest(key)}.txt"
        if path.exists():
            self.counts["cached replies"] += 1
            return object_in(path.read_text(errors="replace"), kind)
        async with self._connections:
            content = await self._within_budget(turns, kind)
        reply = object_in(content, kind)  # A malformed one is not kept: the server may be mended.
        with replacing(path) as partial:
            partial.write_text(content, errors="replace")
        return reply

    async def _within_budget(self, turns: Sequence[str], kind: type) -> str:
        """Make the request, reserving its highest likely cost in tokens while it is in flight."""
        cost = len("".join(turns).encode(errors="replace")) // 2 + REPLY_TOKENS
        while self.counts["tokens"] + self._reserved + cost > self._options.budget_tokens:
            if not self._reserved:
                raise BudgetSpentError
            self._released.clear()
            await self._released.wait()
        self._reserved += cost
        try:
            text, tokens = await self._request(turns, kind)
            self.counts["tokens"] += tokens or cost
            return text
        finally:
            self._reserved -= cost
            self._released.set()

    async def _request(self, turns: Sequence[str], kind: type) -> tuple[str, int]:
        wait_s = FIRST_WAIT_S
        while True:
            try:
                completion = await self._api.ask(turns, kind)
            except ApiError as error:
                if not self._outlasts:
                    hint = f"Check --model-url, --model and {KEY_VARIABLE}"
                    raise RunError(f"{error}. {hint}. The replies so far are cached.") from error
                self.problem = str(error)
                await asyncio.sleep(wait_s)
                if isinstance(error, RefusedError):  # the same request would be refused again
                    return "", 1
                wait_s = min(2 * wait_s, LONGEST_WAIT_S)
            else:
                self.problem = ""
                return completion
