"""Writes checkpoints in the background, one at a time, and decides when the next is due.

The trainer writes to hidden folders, and only the driver renames them to a version. If the trainer
dies while writing, that checkpoint is discarded, and the next trainer loads the previous one.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

from ray.exceptions import RayError

from cluster.context import DriverContext
from cluster.supervisor import is_death
from cluster.trainer_group import RankActors
from rollouts.base.durable import replacing, sync_tree
from rollouts.config.schema import CHECKPOINT_SHARE
from rollouts.store.keeping import may_be_kept


class Checkpoints:
    def __init__(self, context: DriverContext) -> None:
        self._context = context
        self._writing: asyncio.Task[None] | None = None
        self._opened_at = time.monotonic()
        self._spent_s = self._last_s = 0.0

    def is_required(self, version: int) -> bool:
        config, every = self._context.config, self._context.config.train.checkpoint_every
        keeps_all = config.train.keep_checkpoints == "all" or not self._context.published.is_used
        is_kept = keeps_all or version == config.updates or may_be_kept(config, version)
        return is_kept or bool(every and not version % every)

    def is_due(self, version: int) -> bool:
        if self._context.config.train.checkpoint_every or self._is_writing:
            return self.is_required(version)
        allowed_s = CHECKPOINT_SHARE * (time.monotonic() - self._opened_at)
        return self.is_required(version) or self._spent_s + self._last_s <= allowed_s

    async def until_written(self) -> None:
        if self._writing:
            await asyncio.shield(self._writing)

    async def snapshot(self, ranks: RankActors) -> None:
        """Waits for the last write, which delays only a config that asks for too many writes."""
        await self.until_written()
        await ranks.all("snapshot", str(self._context.run_dir.checkpoint(0).resolve()))

    def write_in_background(self, ranks: RankActors, version: int) -> None:
        """Starts saving the ranks' snapshot, which must be of a committed version."""

        async def write() -> None:
            try:
                await self.write(ranks, version)
            except RayError as error:
                if not is_death(error):
                    raise
            else:
                self._context.coordinator.checkpoint_saved(version)

        self._writing = self._context.supervisor.start(write())

    async def write(self, ranks: RankActors, version: int) -> None:
        remote_dir = self._context.transfer.remote_dir
        async with self.new_folders(version) as folders:
            seconds = await ranks.each(
                lambda _, actor, slot: actor.write.remote(*(remote_dir(slot, e) for e in folders))
            )
            written_at = time.monotonic()
        self._last_s = max(seconds) + time.monotonic() - written_at
        self._spent_s += self._last_s

    @asynccontextmanager
    async def new_folders(self, version: int) -> AsyncIterator[list[Path]]:
        """Yields hidden folders for the version's weights and, after version 0, its optimizer."""
        run_dir = self._context.run_dir
        folders = [run_dir.checkpoint(version), *([run_dir.optimizer(version)] if version else [])]
        with ExitStack() as stack:
            partials = [stack.enter_context(replacing(folder)) for folder in folders]
            for partial in partials:
                partial.mkdir()
            yield partials
            for partial in partials:  # on a thread, so that pieces can be committed meanwhile
                await asyncio.to_thread(sync_tree, partial)

    @property
    def _is_writing(self) -> bool:
        return bool(self._writing and not self._writing.done())
