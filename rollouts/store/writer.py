"""The one writer of a run's store.

A trajectory is always in exactly one place: its rows leave LMDB in the transaction that lists
their Parquet file, and only after that file is on disk.
"""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

import pyarrow.parquet as pq

from rollouts.base.durable import replacing
from rollouts.config.effort import Budgets
from rollouts.config.schema import Config
from rollouts.scheduler.core import REVISION, Scheduler
from rollouts.scheduler.ledger import Outcome
from rollouts.store.database import Database, open_database
from rollouts.store.records import FORMAT, RewardSetup, SchedulerSnapshot, Status, Timings
from rollouts.store.rows import SCHEMA, row_batches
from rollouts.store.run_dir import RunDir
from rollouts.store.tables import Edit, key
from rollouts.types.tasks import Task

BATCHES_PER_FILE = 2
"""The coordinator commits nothing else while it writes a file, so each is kept small."""


def create_store(
    run_dir: RunDir,
    config: Config,
    config_folder: Path,
    tasks: Mapping[int, Sequence[Task]],
    budgets: Budgets | None = None,
    rewards: RewardSetup | None = None,
) -> None:
    """Creates a run's store. Each file's `tasks` are copied in, so their numbers never change."""
    rewards = rewards or RewardSetup()
    counts = {source: len(each) for source, each in tasks.items()}
    spec = config.scheduler_spec(counts, rewards.by_group)
    # Made aside and moved into place, so that a reader never meets half a store.
    with replacing(run_dir.resting_journal) as partial:
        partial.mkdir()
        with open_database(partial, writable=True) as database, database.edit() as edit:
            meta = {
                "format": FORMAT,
                "scheduler_revision": REVISION,
                "config": config,
                "config_folder": str(config_folder),
                "run_folder": str(run_dir.path.resolve()),
                "rewards": rewards,
                "scheduler_spec": spec,
                "snapshot": SchedulerSnapshot(0, Scheduler(spec).snapshot()),
                "budgets": budgets,
                "checkpoint": [],
                "timings": Timings(),
                "status": Status(updates=config.updates, id=secrets.token_hex(16)),
            }
            for name, record in meta.items():
                edit.put("meta", name.encode(), record)
            for source, each in tasks.items():
                for number, task in enumerate(each):
                    edit.put("tasks", key(source, number), task)


class StoreWriter:
    def __init__(self, run_dir: RunDir, database: Database) -> None:
        self.run_dir = run_dir
        self.view, self.edit = database.view, database.edit
        self.reclaim_readers = database.reclaim_readers

    def archive(self) -> bool:
        """Move trajectories that have an outcome to a new Parquet file. True if more are left."""
        with self.edit() as edit:
            settled = {
                number: record.group
                for number, record in edit.trajectories()
                if record.outcome is not Outcome.PENDING
            }
            if not settled:
                return False
            path, moved = self.run_dir.part(edit.count("files")), 0
            with (
                replacing(path) as partial,
                pq.ParquetWriter(
                    partial, SCHEMA, compression="zstd", write_page_checksum=True
                ) as writer,
            ):
                for batch in islice(row_batches(edit, settled), BATCHES_PER_FILE):
                    writer.write_batch(batch)
                    moved += batch.num_rows
            edit.append("files", self.run_dir.describe(path))
            for number, group in islice(settled.items(), moved):
                _delete(edit, number, group)
        return moved < len(settled)


@contextmanager
def write_run(run_dir: RunDir) -> Iterator[StoreWriter]:
    """Opens the store for the driver that claimed the run, and deletes uncommitted files."""
    with open_database(run_dir.journal, writable=True) as database:
        database.reclaim_readers()
        # Format 1 left the file readable by all users. Only its owner can change that.
        with suppress(PermissionError):
            (run_dir.journal / "data.mdb").chmod(0o600)
        store = StoreWriter(run_dir, database)
        remove_uncommitted(store)
        yield store


def remove_uncommitted(store: StoreWriter) -> None:
    with store.view() as view:
        store.run_dir.remove_uncommitted(view.checkpoint_version(), view.count("files"))


def _delete(edit: Edit, trajectory: int, group: int) -> None:
    edit.delete("trajectories", key(trajectory))
    edit.delete_attempt(trajectory)
    record = edit.group(group)
    record.members.remove(trajectory)
    if record.members:
        edit.put("groups", key(group), record)
    else:
        edit.delete("groups", key(group))
