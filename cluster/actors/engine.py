"""An engine's process: the embedded engine, or the one connection that a run has to a server."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

from cluster.actors import import_libraries
from cluster.actors.pool import RemotePool
from cluster.nodes import Actor
from cluster.placement import Share
from cluster.supervisor import first_of
from cluster.transfer import RemoteDir, fetched
from rollouts.inference.multiplexer import EngineMultiplexer
from rollouts.inference.protocol import Engine, EngineFacts, Measurement, Message, Reply
from rollouts.inference.servers.connect import ServerSetup, attached, started
from rollouts.inference.servers.engine import ServerEngine
from rollouts.inference.servers.http import ServerError
from rollouts.models.memory_plan import DeviceUsers


class EngineActor:
    """Only `start` and `serve` raise `ServerError` when the inference server is lost."""

    MALLOC = ("hugetlb=1",)

    async def start(
        self,
        model: RemoteDir,
        setup: ServerSetup,
        share: Share,
        url: str | None,
    ) -> EngineFacts:
        self._multiplexer = EngineMultiplexer()
        self._lost: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._resources = AsyncExitStack()
        self._engine: Engine
        deliver = self._multiplexer.deliver
        if setup.config.engine.kind == "embedded":
            self._engine = await self._embedded(model, setup, share.threads, share.users)
        else:
            folder = await self._resources.enter_async_context(fetched(model))
            fraction = share.memory_fraction
            server = (
                attached(url, folder, setup, deliver)
                if url
                else started(folder, setup, deliver, fraction, sleeps=0 < fraction < 1)
            )
            self._engine = await self._resources.enter_async_context(server)
        return self._engine.facts

    async def use_pool(self, pool: Actor) -> None:
        """Connects the engine to its node's KV pool. Only embedded engines use a pool."""
        await self._service.use_pool(RemotePool(pool))

    async def serve(self) -> None:
        async with self._resources:
            await first_of(self._engine.serve(), self._lost)

    async def send(self, client: int, messages: list[Message]) -> None:
        await self._engine.accept(self._multiplexer.note(client, messages))

    async def receive(self, client: int) -> list[Reply]:
        return await self._multiplexer.receive(client)

    async def drop_client(self, client: int) -> None:
        await self._engine.accept(self._multiplexer.drop(client))

    async def pause(self, free_memory: bool) -> None:
        async with self._unless_lost():
            await self._engine.pause(free_memory)

    async def load(self, weights: RemoteDir, version: int) -> None:
        async with fetched(weights) as folder, self._unless_lost():
            await self._engine.load(folder, version)

    async def can_load(self, folder: Path) -> bool:
        """Whether an attached server, which has not begun to sample, can load from there."""
        assert isinstance(self._engine, ServerEngine)
        async with self._unless_lost():
            return await self._engine.can_load(folder)

    async def leave(self) -> None:
        async with self._unless_lost():
            await self._engine.leave()

    async def measure(self, number: int) -> Measurement:
        return await self._engine.measure(number)

    async def _embedded(
        self, model: RemoteDir, setup: ServerSetup, threads: int, device_users: DeviceUsers
    ) -> Engine:
        import_libraries()
        import torch

        from rollouts.inference.embedded.engine import EmbeddedEngine
        from rollouts.inference.embedded.service import EmbeddedService
        from rollouts.models.loading import best_device

        torch.set_num_threads(threads)
        async with fetched(model) as folder:
            make = partial(EmbeddedEngine, folder, setup.config, best_device(), device_users)
            self._service = EmbeddedService(make, self._multiplexer.deliver)
        return self._service

    @asynccontextmanager
    async def _unless_lost(self) -> AsyncIterator[None]:
        try:
            yield
        except ServerError as error:
            if not self._lost.done():
                self._lost.set_exception(error)
            await asyncio.Event().wait()  # until the driver sees `serve` fail, and kills this actor
