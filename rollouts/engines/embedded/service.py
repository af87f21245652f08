"""Keeps an embedded engine stepping, for several clients at once.

Steps and orders share one thread and take turns on it, so a pause or a load waits for one step,
however many requests are queued.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from rollouts.engines.embedded.engine import EmbeddedEngine
from rollouts.engines.protocol import Forget, HandOver, Message, Reply, Request
from rollouts.mailbox import Mailbox
from rollouts.scheduler.events import EngineReported

FLUSH_INTERVAL_S = 0.5
"""How often the tokens of unfinished turns are sent on, to be stored."""


class EngineService:
    def __init__(self, engine: EmbeddedEngine) -> None:
        self._engine = engine
        self._thread = ThreadPoolExecutor(1, "engine")
        self._wake = asyncio.Event()
        self._client_of: dict[str, int] = {}  # of the turns that are being sampled
        self._streams: dict[int, set[str]] = defaultdict(set)  # by client; those with KV here
        self._gone: set[int] = set()
        self._replies: dict[int, Mailbox[Reply]] = defaultdict(Mailbox)

    async def serve(self) -> None:
        flushed_at = time.monotonic()
        while True:
            await self._wake.wait()
            self._wake.clear()
            while self._engine.busy:
                await self._run(self._engine.step)
                if time.monotonic() - flushed_at >= FLUSH_INTERVAL_S:
                    await self._run(self._engine.flush)
                    flushed_at = time.monotonic()

    async def send(self, client: int, messages: list[Message]) -> None:
        if client in self._gone:
            return
        for message in messages:
            if isinstance(message, Request):
                self._client_of[message.stream] = client
                self._streams[client].add(message.stream)
            elif isinstance(message, Forget | HandOver):
                self._streams[client].discard(message.stream)
            if isinstance(message, Forget):
                self._client_of.pop(message.stream, None)
        await self._run(partial(self._accept, messages))

    async def drop_client(self, client: int) -> None:
        """It has died, so nothing that it asked for is wanted any more."""
        forgotten: list[Message] = list(map(Forget, self._streams.pop(client, ())))
        self._gone.add(client)
        self._client_of = {name: own for name, own in self._client_of.items() if own != client}
        self._replies.pop(client, Mailbox()).close()
        await self._run(partial(self._accept, forgotten))

    async def receive(self, client: int) -> list[Reply]:
        return await self._replies[client].take()

    async def pause(self, free_memory: bool) -> None:
        await self._run(partial(self._engine.pause, free_memory))

    async def load(self, folder: Path, version: int) -> None:
        await self._run(partial(self._engine.load, folder, version))

    async def report(self, number: int) -> EngineReported:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._thread, self._engine.report, number)

    def _accept(self, messages: list[Message]) -> list[Reply]:
        return [reply for message in messages for reply in self._engine.accept(message)]

    async def _run(self, call: Callable[[], list[Reply]]) -> None:
        for reply in await asyncio.get_running_loop().run_in_executor(self._thread, call):
            if reply.stream in self._client_of:
                self._replies[self._client_of[reply.stream]].put(reply)
                if reply.finished or reply.handed_over:
                    del self._client_of[reply.stream]
        self._wake.set()
