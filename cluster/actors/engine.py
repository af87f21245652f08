"""The embedded engine's process."""

from typing import NamedTuple

from cluster.actors.pool import RemotePool
from cluster.nodes import Actor
from cluster.transfer import Parcel, fetched
from rollouts.config import Config
from rollouts.engines.protocol import Measurement, Message, Reply
from rollouts.errors import InputError
from rollouts.kv.keys import BLOCK_TOKENS


class EngineFacts(NamedTuple):
    device: str
    threads: int
    capacity_tokens: int
    model_context: int | None
    token_bytes: int

    def max_context(self, config: Config, at_least: int) -> tuple[int, str | None]:
        """With a notice, if it is less than the config asks for."""
        wanted = config.sampling.max_context or self.model_context or self.capacity_tokens
        limit, cause = self.capacity_tokens, "kv.device_bytes holds no more"
        if self.model_context and self.model_context <= limit:
            limit, cause = self.model_context, "the model reads no more"
        if limit < at_least:
            raise InputError(
                f"kv.device_bytes: holds {limit:,} tokens, and this run's contexts reach "
                f"{at_least:,}. Set it to {(at_least + BLOCK_TOKENS) * self.token_bytes} or more."
            )
        notice = f"contexts end at {limit:,} tokens, not {wanted:,}: {cause}"
        return min(wanted, limit), notice if limit < wanted else None


class EngineActor:
    async def start(self, model: Parcel, config: Config, threads: int) -> EngineFacts:
        import torch

        from rollouts.engines.embedded.engine import EmbeddedEngine
        from rollouts.engines.embedded.service import EngineService
        from rollouts.models.loading import best_device

        torch.set_num_threads(threads)
        device, self._pool = best_device(), RemotePool()
        async with fetched(model) as folder:
            engine = self._engine = EmbeddedEngine(folder, config, self._pool, device)
        self._service = EngineService(engine)
        return EngineFacts(
            device.type,
            torch.get_num_threads(),
            engine.capacity_tokens,
            engine.model_context,
            engine.token_bytes,
        )

    async def use_pool(self, pool: Actor | None) -> None:
        self._pool.actor = pool

    async def serve(self) -> None:
        await self._service.serve()

    async def send(self, client: int, messages: list[Message]) -> None:
        await self._service.send(client, messages)

    async def receive(self, client: int) -> list[Reply]:
        return await self._service.receive(client)

    async def drop_client(self, client: int) -> None:
        await self._service.drop_client(client)

    async def pause(self, free_memory: bool) -> None:
        await self._service.pause(free_memory)

    async def load(self, weights: Parcel, version: int) -> None:
        async with fetched(weights) as folder:
            await self._service.load(folder, version)

    async def measure(self, number: int) -> Measurement:
        report = await self._service.report(number)
        return Measurement(report, self._engine.counters, self._engine.meter.step_times)
