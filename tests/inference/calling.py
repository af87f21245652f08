"""Calls an engine of any kind through the `Engine` protocol."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from uuid import uuid4

from rollouts.config.schema import Config, EngineConfig, KvConfig, TrainConfig
from rollouts.inference.embedded.engine import EmbeddedEngine
from rollouts.inference.embedded.service import EmbeddedService
from rollouts.inference.kv.external import TieredPool
from rollouts.inference.servers.connect import ServerSetup, attached
from rollouts.models.loading import best_device
from tests.inference.streams import Streams


class Caller(Streams):
    """Even versions have the first model's weights, and odd ones the second's."""

    def __init__(self, models):
        super().__init__()
        self.models, self.version, self.asked = models, -1, 0

    async def ask(self, *request, **changes):
        self.asked += 1
        await self.engine.accept([self.request(*request, **changes)])

    async def update(self, model=None, free_memory=False):
        await self.engine.pause(free_memory)
        self.version += 1
        await self.engine.load(model or self.models[self.version % 2], self.version)

    async def report(self):
        return (await self.engine.measure(0)).report

    async def until(self, condition):
        async with asyncio.timeout(120):
            while not await condition():
                if self.serving.done():
                    await self.serving
                await asyncio.sleep(0.001)

    async def finish(self):
        await self.until(lambda: asyncio.sleep(0, len(self.finished) == self.asked))

    async def progress(self):
        """Until another token is sampled, or none is wanted."""
        before = (await self.report()).sampled_tokens

        async def has_moved():
            return (await self.report()).sampled_tokens > before or len(self.finished) == self.asked

        await self.until(has_moved)


@asynccontextmanager
async def calling(models, engine: EngineConfig, api_key=None, train=(), **kv):
    config, caller = (
        Config(
            engine=engine,
            train=TrainConfig(**dict(train)),
            kv=KvConfig(device_bytes=2**24, restore="always", **kv),
        ),
        Caller(models),
    )
    async with AsyncExitStack() as stack:
        if engine.urls:
            terms = ServerSetup(config, uuid4().hex, api_key)
            server = attached(engine.urls[0], models[0], terms, caller.take)
            caller.engine = await stack.enter_async_context(server)
        else:
            inner = partial(EmbeddedEngine, models[0], config, best_device())
            caller.engine = EmbeddedService(inner, caller.take)
            await caller.engine.use_pool(TieredPool(2**26, 0, models[0]))
        caller.serving = asyncio.create_task(caller.engine.serve())
        stack.push_async_callback(asyncio.wait, [caller.serving])
        stack.callback(caller.serving.cancel)
        await caller.update()
        yield caller
