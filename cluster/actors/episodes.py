"""An episode worker's process. It talks to the engines directly."""

import asyncio
import gc
import signal
from collections import defaultdict
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from cluster.actors import import_libraries
from cluster.nodes import Actor, this_node
from cluster.supervisor import is_death
from cluster.transfer import RemoteDir, fetched
from rollouts.agent.env_factory import EnvFactory, RunFiles
from rollouts.agent.orders import WorkerContext
from rollouts.agent.reports import Report, Reporter
from rollouts.agent.worker import EpisodeOrder, EpisodeWorker
from rollouts.config.file import with_code_moved
from rollouts.config.schema import Config
from rollouts.driver.checks import check_code, check_needs
from rollouts.inference.client import EngineClient
from rollouts.models.chat import ChatFormat
from rollouts.scheduler.events import EngineLost

GC_THRESHOLD = 10_000
"""The garbage collector's first threshold. Episodes seldom leave cycles, and at Python 3.11's
default of 700, scanning 10,000 live episodes takes a third of the worker's time."""


class Connect(NamedTuple):
    engine: int
    actor: Actor


class EpisodeActor:
    async def start(
        self,
        config: Config,
        tokenizer: RemoteDir,
        code: dict[str, RemoteDir],
        needs: dict[str, int],
        files: RunFiles,
    ) -> None:
        """`code` maps each user file that episodes run to the folder that contains it."""
        self._files = AsyncExitStack()
        local_paths, texts = {}, {}
        for path, remote_dir in code.items():
            folder = await self._files.enter_async_context(fetched(remote_dir))
            local_paths[path] = str(folder / Path(path).relative_to(remote_dir.folder))
            for file, text in files.code.items():
                if Path(file).is_relative_to(remote_dir.folder):
                    texts[str(folder / Path(file).relative_to(remote_dir.folder))] = text
        self._run_files = files._replace(code=texts)
        self._config = with_code_moved(config, local_paths.__getitem__)
        # Other nodes are checked now, since one that lacks a package would fail every attempt.
        if tokenizer.file_server:
            where = f", on node {this_node():.8}"
            await check_code(self._config, where)
            await check_needs(self._config, needs, where)
        async with fetched(tokenizer) as folder:
            self._chat = self.chat_format(folder)

    def chat_format(self, model: Path) -> ChatFormat:
        import_libraries()
        from rollouts.models.loading import end_token_ids, load_tokenizer

        return ChatFormat(load_tokenizer(model), end_token_ids(model))

    async def configure(self, number: int, max_context: int, run_id: str) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, ())  # or children inherit Ray's mask
        gc.set_threshold(GC_THRESHOLD)
        self._number, self._reporter = number, Reporter()
        # An episode that is sent to a lost engine gets a client that never connects.
        self._clients: dict[int, EngineClient] = defaultdict(EngineClient)
        self._channels: set[asyncio.Task[None]] = set()
        sampling = self._config.sampling
        worker_context = WorkerContext(
            self._clients, self._chat, self._reporter, sampling, max_context, number
        )
        self._worker = EpisodeWorker(
            EnvFactory(self._config, self._chat, run_id, self._run_files), worker_context
        )

    async def serve(self) -> None:
        await self._worker.serve()

    async def handle_orders(self, orders: list[EpisodeOrder | Connect]) -> None:
        for order in orders:
            if isinstance(order, Connect):
                self._connect(*order)
            else:
                self._worker.handle_order(order)

    async def collect(self) -> list[Report]:
        return await self._reporter.collect()

    async def stop(self) -> None:
        await self._worker.stop()
        await self._files.aclose()
        self._reporter.close()

    def _connect(self, engine: int, actor: Actor) -> None:
        def report(channel: asyncio.Task[None]) -> None:
            self._channels.remove(channel)
            if error := None if channel.cancelled() else channel.exception():
                if is_death(error):
                    self._reporter.send(EngineLost(engine))
                else:
                    self._worker.fail(error)

        calls = (partial(each.remote, self._number) for each in (actor.send, actor.receive))
        channel = self._clients[engine].connect(*calls)
        channel.add_done_callback(report)
        self._channels.add(channel)
