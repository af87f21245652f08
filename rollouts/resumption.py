"""Checks, without changing a byte, that a stored run can go on, and gathers what that takes."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from rollouts.config import Config
from rollouts.envs.sources import TaskFiles, changed_files, check_classes
from rollouts.errors import InputError
from rollouts.scheduler.ranking import Ranking
from rollouts.store.disks import check_journal_disk
from rollouts.store.reader import read_run
from rollouts.store.records import RunState
from rollouts.store.recovery import restore_scheduler
from rollouts.store.run_dir import RunDir
from rollouts.store.tables import View
from rollouts.stored_config import CHANGEABLE_ON_RESUME, located, stored_config
from rollouts.user_ranking import load_ranking


class Resumption(NamedTuple):
    config: Config
    config_to_store: Config
    """The same, with its paths as they were given, so that they can be looked for again."""
    files: TaskFiles
    ranking: Ranking | None
    notices: list[str]


def prepare_resumption(run_dir: RunDir, overrides: Sequence[str]) -> Resumption | None:
    """For the driver that has claimed the directory. None if the run has nothing left to do."""
    with read_run(run_dir, verify=True, claimed=True) as view:
        to_store = stored_config(view, overrides, CHANGEABLE_ON_RESUME)
        config, status = located(to_store, view, run_dir), view.status()
        _check_files(run_dir, view)
        is_at_rest = status.state is RunState.FINISHED and not run_dir.journal_link.is_symlink()
        if is_at_rest and config.updates == status.version:
            return None
        ranking = load_ranking(config.schedule.ranking)
        scheduler = restore_scheduler(view, ranking)
        files = {n: view.tasks(n) for n, source in enumerate(config.tasks) if source.file}
    if config.updates < (begun := scheduler.version + scheduler.is_training):
        raise InputError(f"--set: updates cannot be under {begun}, as the run has got that far.")
    check_journal_disk(run_dir, config.store.journal_dir)
    asyncio.run(check_classes(config))
    running = len(scheduler.running())
    notices = [
        f"resuming at version {scheduler.version}, with {running:,} trajectories under way",
        *(
            f"{file} has changed, and the run goes on with the tasks that it began with"
            for file in changed_files(config, files)
        ),
    ]
    return Resumption(config, to_store, files, ranking, notices)


def _check_files(run_dir: RunDir, view: View) -> None:
    version = view.status().version if view.checkpoint() else -1
    if newer := run_dir.newer_than(version, view.count("files")):
        raise InputError(
            f"{run_dir.journal}: is older than {newer}, which going on from it would delete. Put "
            "the newest journal back, or start a new run from a checkpoint, with model.name."
        )
    for file in (*view.checkpoint(), *view.files()):
        run_dir.check(file)
