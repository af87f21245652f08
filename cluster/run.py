"""Starts or resumes a run. However the run ends, its store is left consistent."""

import asyncio
import gc
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

import lmdb
from ray.exceptions import RayError, RayTaskError

from cluster.connection import connect
from cluster.context import ActorClasses, DriverContext
from cluster.driver import Driver
from cluster.feed import TaskFeed
from cluster.publishing import publishing
from cluster.supervisor import Supervisor
from rollouts.analysis.progress import Progress
from rollouts.base.errors import InputError, RunError
from rollouts.config.schema import Config
from rollouts.driver.coordinator import Coordinator
from rollouts.driver.metrics.boards import MetricsLoggers
from rollouts.driver.preparation import Prepared
from rollouts.driver.trainer_link import OwnTrainer
from rollouts.models.files import model_folder, teacher_folders
from rollouts.sandbox.protocol import SandboxError
from rollouts.sandbox.providers import reap_sandboxes
from rollouts.scheduler.commands import Command
from rollouts.store.disks import is_out_of_room, journal_kept_in, reserve_room
from rollouts.store.keeping import prune
from rollouts.store.records import RunState
from rollouts.store.run_dir import RunDir
from rollouts.store.writer import StoreWriter, remove_uncommitted, write_run

Prelude = Callable[[RunDir, TaskFeed, Progress], Awaitable[None]]


async def _no_prelude(run_dir: RunDir, feed: TaskFeed, progress: Progress) -> None:
    """Most runs need no prelude."""


@dataclass(frozen=True)
class Runner:
    run_dir: RunDir
    prepared: Prepared
    address: str | None = None
    prelude: Prelude = _no_prelude
    """A hook that runs once Ray is up, before any task is drawn."""
    cast: ActorClasses = field(default_factory=ActorClasses)
    own_trainer: OwnTrainer | None = None

    def run(self) -> None:
        """Returns only if the run has reached its last update."""
        try:
            with (
                Progress() as progress,
                journal_kept_in(self.run_dir, self.prepared.config.store.journal_dir),
                write_run(self.run_dir) as store,
            ):
                self._on_store(store, progress)
        except (OSError, lmdb.Error) as error:
            raise self._explain(error) from None

    def _on_store(self, store: StoreWriter, progress: Progress) -> None:
        config, resumed = self.prepared.config, self.prepared.resumed_config
        for notice in self.prepared.notices:
            progress.say(notice)
        reserve_room(self.run_dir)
        coordinator = Coordinator(config, store, self.prepared.ranking)
        with store.view() as view:
            old_config, old = view.config(), view.status()
        state, reason = RunState.STOPPED, "interrupted"
        try:
            pending = coordinator.resume(resumed, self.prepared.reward_changes) if resumed else []
            state, reason = RunState.FINISHED, self._on_ray(coordinator, progress, pending)
        except Exception as error:
            explained = self._explain(error)
            state, reason = RunState.FAILED, str(explained)
            if resumed and isinstance(explained, InputError) and not coordinator.has_started:
                coordinator.put_back(old_config)
                if old.state is RunState.FINISHED:
                    state, reason = old.state, old.reason or ""
            raise explained from None
        finally:
            _close(store, coordinator, config, state, reason)
            try:
                reap_sandboxes(config.sandbox, coordinator.run_id)
            except SandboxError as error:
                progress.warn(f"some of the run's sandboxes may be left: {error}")

    def _on_ray(self, coordinator: Coordinator, progress: Progress, pending: list[Command]) -> str:
        run_dir, config = self.run_dir, self.prepared.config
        feed = TaskFeed(config, self.prepared.files, run_dir.bundles)

        def announce(activity: str) -> None:
            progress.activity = activity
            coordinator.record_status(activity, {})

        announce(f"fetching {config.model.name}")
        has_checkpoint = coordinator.has_checkpoint
        model = run_dir.checkpoint(0) if has_checkpoint else model_folder(config.model.name)
        teachers = teacher_folders(config)

        async def drive() -> str:
            supervisor = Supervisor(progress, coordinator.status.replaced, config.cluster.silence_s)
            context = DriverContext(
                *(config, run_dir, model, coordinator, supervisor, progress, self.cast),
                *(self.prepared.sft_data, teachers, self.own_trainer),
                needs=self.prepared.needs,
                code=self.prepared.code,
                boards=boards,
                published=published,
            )
            prelude = partial(self.prelude, run_dir, feed, progress)
            end = await Driver(context, feed).run(prelude, pending)
            if not end.complete:
                raise RunError(end.reason)
            status = coordinator.status
            if config.is_collecting and not status.ledger.collected:
                raise RunError(f"every trajectory failed, the last: {status.last_failure}")
            return end.reason

        announce("starting Ray")
        with (
            closing(MetricsLoggers(progress.warn)) as boards,
            publishing(config, run_dir) as published,
            connect(self.address, config.metrics.prometheus_port),
            short_collections(),
        ):
            return asyncio.run(drive())

    def _explain(self, error: Exception) -> Exception:
        """Converts expected failures to plain messages. A bug in Rollover keeps its traceback."""
        cause: BaseException = error
        while isinstance(cause, RayTaskError):
            cause = cause.cause
        if isinstance(cause, InputError | RunError):
            return cause
        if is_out_of_room(cause, self.run_dir):
            return RunError(
                f"the disk is full, or a limit on it is reached ({cause}). Nothing stored is lost: "
                "make room, and resume."
            )
        if isinstance(cause, RayError | OSError | lmdb.Error):
            return RunError(str(cause))
        return error


@contextmanager
def short_collections() -> Iterator[None]:
    """Hides what exists so far from the garbage collector, whose search of it takes 0.1 s."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _close(
    store: StoreWriter, coordinator: Coordinator, config: Config, state: RunState, reason: str
) -> None:
    remove_uncommitted(store)  # first, because it frees disk space
    if state is RunState.FAILED:
        with suppress(OSError, lmdb.Error):  # the failure may be the disk's
            coordinator.end(state, reason)
            _prune_and_archive(store, config)
    else:
        _prune_and_archive(store, config)
        coordinator.end(state, reason)


def _prune_and_archive(store: StoreWriter, config: Config) -> None:
    with store.view() as view:
        prune(store.run_dir, view.checkpoint_version(), config, view.status())
    asyncio.run(store.archive())
