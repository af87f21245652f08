"""A run, from its start or from its store. However it ends, what it has stored is whole."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import lmdb
from ray.exceptions import RayError, RayTaskError

from cluster.connection import check_outlives_job, connect
from cluster.context import Cast, Context
from cluster.driver import Driver
from cluster.feed import TaskFeed
from cluster.supervisor import Supervisor
from rollouts.config import Config
from rollouts.coordinator import Coordinator
from rollouts.envs.sources import TaskFiles, check_classes, read_task_files
from rollouts.errors import InputError, RunError
from rollouts.models.files import model_folder
from rollouts.report.progress import Progress
from rollouts.resumption import Resumption
from rollouts.scheduler.commands import Command
from rollouts.scheduler.ranking import Ranking
from rollouts.store.disks import check_journal_disk, is_out_of_room, journal_kept_in, reserve_room
from rollouts.store.records import RunState
from rollouts.store.run_dir import RunDir
from rollouts.store.writer import StoreWriter, create_store, remove_uncommitted, write_run
from rollouts.user_ranking import load_ranking

Preparation = Callable[[RunDir, TaskFeed, Progress], Awaitable[None]]


async def _nothing(run_dir: RunDir, feed: TaskFeed, progress: Progress) -> None:
    """Most runs need no preparation."""


@dataclass(frozen=True)
class Runner:
    """Both of its ways to run return only if the run has reached its last update."""

    run_dir: RunDir
    address: str | None = None
    prepare: Preparation = _nothing
    """It runs once Ray is up, and before any task is drawn."""
    cast: Cast = field(default_factory=Cast)

    def start(self, config: Config, config_folder: Path) -> None:
        check_outlives_job(self.run_dir.path)
        check_journal_disk(self.run_dir, config.store.journal_dir)
        files, ranking = read_task_files(config), load_ranking(config.schedule.ranking)
        try:
            create_store(self.run_dir, config, config_folder, files)
        except (OSError, lmdb.Error) as error:
            raise self._explain(error) from None
        asyncio.run(check_classes(config))
        self._run(config, files, ranking, lambda _: [], [])

    def resume(self, found: Resumption) -> None:
        def take_up(coordinator: Coordinator) -> list[Command]:
            return coordinator.resume(found.config_to_store)

        self._run(found.config, found.files, found.ranking, take_up, found.notices)

    def _run(
        self,
        config: Config,
        files: TaskFiles,
        ranking: Ranking | None,
        take_up: Callable[[Coordinator], list[Command]],
        notices: Sequence[str],
    ) -> None:
        run_dir = self.run_dir
        try:
            with (
                Progress() as progress,
                journal_kept_in(run_dir, config.store.journal_dir),
                write_run(run_dir) as store,
            ):
                for notice in notices:
                    progress.say(notice)
                reserve_room(run_dir)
                coordinator = Coordinator(config, store, ranking)
                state, reason = RunState.STOPPED, "interrupted"
                try:
                    owed = take_up(coordinator)
                    reason = self._on_ray(config, files, coordinator, progress, owed)
                    state = RunState.FINISHED
                except Exception as error:
                    explained = self._explain(error)
                    state, reason = RunState.FAILED, str(explained)
                    raise explained from None
                finally:
                    _close(store, coordinator, config, state, reason)
        except (OSError, lmdb.Error) as error:
            raise self._explain(error) from None

    def _on_ray(
        self,
        config: Config,
        files: TaskFiles,
        coordinator: Coordinator,
        progress: Progress,
        owed: list[Command],
    ) -> str:
        run_dir, feed = self.run_dir, TaskFeed(config, files, self.run_dir.bundles)
        progress.activity = f"fetching {config.model.name}"
        has_own = coordinator.has_checkpoint
        model = run_dir.checkpoint(0) if has_own else model_folder(config.model.name)

        async def drive() -> str:
            supervisor = Supervisor(progress, coordinator.status.replaced)
            context = Context(config, run_dir, model, coordinator, supervisor, progress, self.cast)
            prepare = partial(self.prepare, run_dir, feed, progress)
            end = await Driver(context, feed).run(prepare, owed)
            if not end.complete:
                raise RunError(end.reason)
            return end.reason

        progress.activity = "starting Ray"
        with connect(self.address):
            return asyncio.run(drive())

    def _explain(self, error: Exception) -> Exception:
        """The error as a message, where it is not a fault in Rollover whose traceback is wanted."""
        cause: BaseException = error
        while isinstance(cause, RayTaskError):
            cause = cause.cause
        if isinstance(cause, InputError | RunError):
            return cause
        if is_out_of_room(cause, self.run_dir):
            return RunError(f"the disk is full ({cause}). Nothing stored is lost: make room.")
        if isinstance(cause, RayError | OSError | lmdb.Error):
            return RunError(str(cause))
        return error


def _close(
    store: StoreWriter, coordinator: Coordinator, config: Config, state: RunState, reason: str
) -> None:
    remove_uncommitted(store)  # first, as it makes room
    if state is RunState.FAILED:
        with suppress(OSError, lmdb.Error):  # the failure may be the disk's
            coordinator.end(state, reason)
            _tidy(store, config)
    else:
        _tidy(store, config)
        coordinator.end(state, reason)


def _tidy(store: StoreWriter, config: Config) -> None:
    with store.view() as view:
        store.run_dir.prune(view.status().version, config.train.keep_checkpoints)
    while store.archive():
        pass
