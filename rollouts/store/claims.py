"""Who may write in a run's directory: one driver, whose lock ends with its process."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollouts.base.errors import InputError
from rollouts.store.run_dir import RunDir

LOCK_TIMEOUT_S = 1.0
"""How long to wait for the lock, which `has_driver` also holds for a moment."""


@contextmanager
def claim_new(path: Path) -> Iterator[RunDir]:
    """Locks a new or empty directory for a run.

    If the block fails before there is a checkpoint, nothing has been trained or sampled, and the
    directory is left as it was found, so that the same command can be tried again.
    """
    run_dir, existed = RunDir(path.resolve()), path.exists()
    try:
        run_dir.path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--run-dir {path}: {error.strerror}. Name another directory.") from error
    _require_empty(run_dir)
    with _locked(run_dir):
        _require_empty(run_dir)  # again, in case another run has come and gone
        try:
            yield run_dir
        except BaseException:
            if not run_dir.checkpoint(0).exists():
                run_dir.remove_unstarted_run()
                if not existed and not any(path.iterdir()):
                    run_dir.path.rmdir()
            raise


@contextmanager
def claim_existing(path: Path) -> Iterator[RunDir]:
    run_dir = RunDir(path.resolve())
    run_dir.find_journal()
    with _locked(run_dir):
        yield run_dir


def has_driver(run_dir: RunDir) -> bool:
    if not run_dir.lock.exists():
        return False
    with run_dir.lock.open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _require_empty(run_dir: RunDir) -> None:
    """Refuses a directory with files, except those of a driver killed before it made a store."""
    path = run_dir.path
    if run_dir.resting_journal.exists():
        advice = "its driver is running" if has_driver(run_dir) else "`rollover resume` can go on"
        raise InputError(f"--run-dir {path}: is not empty. It holds a run, and {advice}.")
    leftovers = {run_dir.lock, run_dir.demo_config, run_dir.bundles, *run_dir.partials()}
    if set(path.iterdir()) - (leftovers if run_dir.lock.exists() else set()):
        raise InputError(f"--run-dir {path}: is not empty. Name a new or empty directory.")


@contextmanager
def _locked(run_dir: RunDir) -> Iterator[None]:
    try:
        lock = run_dir.lock.open("a")
    except OSError as error:
        raise InputError(f"{run_dir.path}: cannot be written ({error.strerror}).") from error
    with lock:
        deadline = time.monotonic() + LOCK_TIMEOUT_S
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise InputError(
                        f"{run_dir.path}: another driver is running this run. Stop that one first."
                    ) from None
                time.sleep(0.02)
        yield
