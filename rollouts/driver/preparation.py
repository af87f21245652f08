"""What a driver does before Ray is needed: it makes a run's store, or checks the one it finds."""

import asyncio
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import lmdb

from rollouts.base.errors import InputError, RunError
from rollouts.config.advantage import load_estimator
from rollouts.config.code_versions import read_code, reward_code
from rollouts.config.file import code_paths
from rollouts.config.ranking import load_ranking
from rollouts.config.schema import Config
from rollouts.driver.budgets import estimate_budgets
from rollouts.driver.checks import check_code, check_needs, check_training_code, standing_notices
from rollouts.driver.metrics.boards import check_metrics
from rollouts.driver.reward_changes import RewardChanges, reward_changes
from rollouts.scheduler.ranking import Ranking
from rollouts.store.disks import check_journal_disk
from rollouts.store.reader import read_run
from rollouts.store.records import RewardSetup, RunState
from rollouts.store.recovery import restore_scheduler
from rollouts.store.run_dir import RunDir
from rollouts.store.stored_config import CHANGEABLE_ON_RESUME, JOB_FOLDER, located, stored_config
from rollouts.store.tables import View
from rollouts.store.writer import create_store
from rollouts.tasks.loading import TaskFiles, changed_files, keep_bundles, needs_of, read_task_files
from rollouts.trainer.cold_start.batches import SftData, read_sft_data


class Prepared(NamedTuple):
    config: Config
    files: TaskFiles
    ranking: Ranking | None
    needs: dict[str, int]
    """The types of assignment that each node must be able to grade."""
    sft_data: SftData = SftData()
    notices: Sequence[str] = ()
    resumed_config: Config | None = None
    """The config to store on a resume. It keeps the paths as given, to be located again later."""
    code: Mapping[str, bytes] = {}
    """The texts of the files that give rewards, by path."""
    reward_changes: RewardChanges | None = None


def check_trainer(config: Config, own_trainer: object) -> None:
    if config.train.kind == "own" and not own_trainer:
        raise InputError(
            'train.kind is "own", so the run belongs to a trainer of yours. Start that program: '
            "its rollouts.live.LiveRun starts or resumes the run."
        )


def prepare_start(run_dir: RunDir, config: Config, config_folder: Path) -> Prepared:
    if JOB_FOLDER in run_dir.path.parts:
        raise InputError(
            f"--run-dir {run_dir.path}: Ray deletes a job's working directory. Name a directory "
            "outside it, by its absolute path."
        )
    check_journal_disk(run_dir, config.store.journal_dir)
    files, budgets = read_task_files(config), estimate_budgets(config)
    sft_data = read_sft_data(config, files)
    needs, code = _checked_needs(config, files), read_code(config)
    rewards = _checked_rewards(config, files, code)
    try:
        keep_bundles(config, files, run_dir.bundles)
        create_store(run_dir, config, config_folder, files, budgets, rewards)
    except (OSError, lmdb.Error) as error:
        raise RunError(f"{run_dir.path}: the store cannot be made: {error}") from error
    ranking, notices = load_ranking(config.schedule.ranking), _notices(config, rewards)
    return Prepared(config, files, ranking, needs, sft_data, notices, code=code)


def prepare_resumption(run_dir: RunDir, overrides: Sequence[str]) -> Prepared | None:
    """Checks a stored run for resuming, and writes nothing. Returns None if it has finished."""
    with read_run(run_dir, claimed=True) as view:
        to_store = stored_config(view, overrides, CHANGEABLE_ON_RESUME)
        config, status = located(to_store, view, run_dir), view.status()
        _check_files(run_dir, view)
        is_at_rest = status.state is RunState.FINISHED and not run_dir.journal_link.is_symlink()
        if is_at_rest and config.updates == status.version:
            return None
        ranking = load_ranking(config.schedule.ranking)
        scheduler = restore_scheduler(view, ranking, load_estimator(config.train.advantage))
        files = {number: view.tasks(number) for number in config.task_files}
        sft_data = SftData() if view.checkpoint() else read_sft_data(config, files)
    if config.updates < (begun := scheduler.version + scheduler.is_training):
        raise InputError(f"--set: updates cannot be under {begun}, as the run has got that far.")
    check_journal_disk(run_dir, config.store.journal_dir)
    try:
        rewards = _checked_rewards(config, files, code := read_code(config))
    except InputError as error:
        advice = "If it has moved, resume from the config's new folder, or --set tasks.N.env."
        raise InputError(f"{error} {advice}") from error
    needs = _checked_needs(config, files)
    with read_run(run_dir, verify=(), claimed=True) as view:
        changes = asyncio.run(reward_changes(view, config, scheduler, rewards, code))
    running = len(scheduler.running())
    notices = [
        f"resuming at version {scheduler.version}, with {running:,} trajectories under way",
        *(
            f"{file} has changed, and the run goes on with the tasks that it began with"
            for file in changed_files(config, files)
        ),
        *(
            f"{then} is now read from {now}"
            for then, now in zip(code_paths(to_store), code_paths(config), strict=False)
            if then != now
        ),
        *changes.notices,
        *_notices(config, rewards),
    ]
    return Prepared(config, files, ranking, needs, sft_data, notices, to_store, code, changes)


def _checked_rewards(config: Config, files: TaskFiles, code: Mapping[str, bytes]) -> RewardSetup:
    by_group = asyncio.run(check_code(config, files=files))
    return RewardSetup(tuple(reward_code(each, code) for each in config.tasks), by_group)


def _notices(config: Config, rewards: RewardSetup) -> list[str]:
    return [
        f"{source.name}: {notice}"
        for number, source in enumerate(config.tasks)
        for notice in standing_notices(source, number in rewards.by_group)
    ]


def _checked_needs(config: Config, files: TaskFiles) -> dict[str, int]:
    asyncio.run(check_needs(config, needs := needs_of(config, files)))
    check_metrics(config.metrics)
    check_training_code(config.train)
    return needs


def _check_files(run_dir: RunDir, view: View) -> None:
    version = view.status().version if view.checkpoint() else -1
    if newer := run_dir.newer_than(version, view.count("files")):
        raise InputError(
            f"{run_dir.journal}: is older than {newer}, which going on from it would delete. Put "
            "the newest journal back, or start a new run from a checkpoint, with model.name."
        )
    for file in (*view.checkpoint(), *view.files()):
        run_dir.check(file)
