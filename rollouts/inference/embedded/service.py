"""Keeps an embedded engine stepping, behind the `Engine` protocol.

Steps and control calls alternate on one thread, so a pause or a load waits for only one step,
however many requests are queued.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from rollouts.inference.embedded.engine import EmbeddedEngine
from rollouts.inference.kv.external import ExternalKv
from rollouts.inference.protocol import FLUSH_INTERVAL_S, Deliver, Measurement, Message, Reply

T = TypeVar("T")

IDLE_INTERVAL_S = 0.1
"""How often an engine with nothing to sample looks for KV to prefetch."""


class EmbeddedService:
    def __init__(self, make: Callable[[], EmbeddedEngine], deliver: Deliver) -> None:
        self._thread = ThreadPoolExecutor(1, "engine")
        # The engine is built on that thread too. Each thread that runs torch gets an OpenMP team,
        # and with more such threads than cores, OpenMP puts them to sleep between operations.
        engine = self._engine = self._thread.submit(make).result()
        self.facts = engine.facts
        self._deliver = deliver
        self._wake = asyncio.Event()
        engine.pause(free_memory=False)

    async def serve(self) -> None:
        flushed_at = time.monotonic()
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(IDLE_INTERVAL_S):
                    await self._wake.wait()
            self._wake.clear()
            while self._engine.busy:
                await self._run(self._engine.step)
                if time.monotonic() - flushed_at >= FLUSH_INTERVAL_S:
                    await self._run(self._engine.flush)
                    flushed_at = time.monotonic()
            await self._on_thread(self._engine.prefetch)

    async def accept(self, messages: Sequence[Message]) -> None:
        await self._run(lambda: [reply for e in messages for reply in self._engine.accept(e)])

    async def use_pool(self, external: ExternalKv) -> None:
        await self._on_thread(partial(self._engine.use_pool, external))

    async def pause(self, free_memory: bool) -> None:
        await self._run(partial(self._engine.pause, free_memory))

    async def load(self, folder: Path, version: int) -> None:
        await self._run(partial(self._engine.load, folder, version))

    async def leave(self) -> None:
        """Nothing to do: unlike a server, an embedded engine has no other users."""

    async def measure(self, number: int) -> Measurement:
        return await self._on_thread(partial(self._engine.measure, number))

    async def _run(self, call: Callable[[], list[Reply]]) -> None:
        self._deliver(await self._on_thread(call))
        self._wake.set()

    async def _on_thread(self, call: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, call)
