"""An engine's process: the embedded engine, or the one connection that a run has to a server."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from cluster.actors import import_libraries
from cluster.actors.pool import RemotePool
from cluster.nodes import Actor
from cluster.placement import Share
from cluster.supervisor import first_of
from cluster.transfer import Parcel, fetched
from rollouts.engines.protocol import Engine, EngineFacts, Measurement, Message, Reply
from rollouts.engines.servers.connect import Terms, attached, started
from rollouts.engines.servers.http import ServerError
from rollouts.engines.switchboard import Switchboard
from rollouts.models.memory_plan import Tenants


class EngineActor:
    """`start` and `serve` raise `ServerError` where a server is lost, and no other method does."""

    MALLOC = ("hugetlb=1",)

    async def start(
        self, model: Parcel, terms: Terms, share: Share, tenants: Tenants, url: str | None
    ) -> EngineFacts:
        self._switchboard = Switchboard()
        self._lost: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._held = AsyncExitStack()
        self._engine: Engine
        deliver = self._switchboard.deliver
        if terms.config.engine.kind == "embedded":
            self._engine = await self._embedded(model, terms, share.threads, tenants)
        else:
            folder = await self._held.enter_async_context(fetched(model))
            server = (
                attached(url, folder, terms, deliver)
                if url
                else started(folder, terms, deliver, share.gpus)
            )
            self._engine = await self._held.enter_async_context(server)
        return self._engine.facts

    async def use_pool(self, pool: Actor, is_on_this_node: bool) -> None:
        """Only an embedded engine is given one."""
        await self._service.use_pool(RemotePool(pool, is_on_this_node))

    async def serve(self) -> None:
        async with self._held:
            await first_of(self._engine.serve(), self._lost)

    async def send(self, client: int, messages: list[Message]) -> None:
        await self._engine.accept(self._switchboard.note(client, messages))

    async def receive(self, client: int) -> list[Reply]:
        return await self._switchboard.receive(client)

    async def drop_client(self, client: int) -> None:
        await self._engine.accept(self._switchboard.drop(client))

    async def pause(self, free_memory: bool) -> None:
        async with self._unless_lost():
            await self._engine.pause(free_memory)

    async def load(self, weights: Parcel, version: int) -> None:
        async with fetched(weights) as folder, self._unless_lost():
            await self._engine.load(folder, version)

    async def leave(self) -> None:
        async with self._unless_lost():
            await self._engine.leave()

    async def measure(self, number: int) -> Measurement:
        return await self._engine.measure(number)

    async def _embedded(
        self, model: Parcel, terms: Terms, threads: int, tenants: Tenants
    ) -> Engine:
        import_libraries()
        import torch

        from rollouts.engines.embedded.engine import EmbeddedEngine
        from rollouts.engines.embedded.service import EmbeddedService
        from rollouts.models.loading import best_device

        torch.set_num_threads(threads)
        async with fetched(model) as folder:
            make = partial(EmbeddedEngine, folder, terms.config, best_device(), tenants)
            self._service = EmbeddedService(make, self._switchboard.deliver)
        return self._service

    @asynccontextmanager
    async def _unless_lost(self) -> AsyncIterator[None]:
        try:
            yield
        except ServerError as error:
            if not self._lost.done():
                self._lost.set_exception(error)
            await asyncio.Event().wait()  # until the driver has heard, and ends this actor
