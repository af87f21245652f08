"""The one writer of a run's store.

A trajectory is always in exactly one place: its rows leave LMDB in the transaction that lists
their Parquet file, and only after that file is on disk.
"""

import asyncio
import secrets
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rollouts.base.durable import replacing
from rollouts.config.effort import Budgets
from rollouts.config.schema import Config
from rollouts.scheduler.core import REVISION, Scheduler
from rollouts.scheduler.ledger import Outcome
from rollouts.store.database import Database, open_database
from rollouts.store.records import FORMAT, RewardSetup, SchedulerSnapshot, Status, Timings
from rollouts.store.rows import BATCH_TOKENS, ROW_TOKENS, SCHEMA, row_chunks
from rollouts.store.run_dir import RunDir
from rollouts.store.tables import Edit, key
from rollouts.types.tasks import Task

FILE_TOKENS = 1_000_000
SLICE_TOKENS = 30_000
"""About how many tokens are made into rows before the coordinator may commit something else."""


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

    async def archive(self) -> None:
        """Move the trajectories that have an outcome to new Parquet files. Calls must not overlap.

        It gives way often, with no transaction open, so that other commits go on meanwhile.
        """
        with self.view() as view:
            settled = deque(
                (number, record.group)
                for number, record in view.trajectories()
                if record.outcome is not Outcome.PENDING
            )
        while settled:
            batches, moved, tokens = [], list[tuple[int, int]](), 0
            while settled and tokens < FILE_TOKENS:
                with self.view() as view:
                    path = self.run_dir.part(view.count("files"))
                    rows = next(row_chunks(view, (number for number, _ in settled), SLICE_TOKENS))
                await asyncio.sleep(0)
                batches.append(batch := pa.RecordBatch.from_pylist(rows, SCHEMA))
                moved += [settled.popleft() for _ in range(batch.num_rows)]
                tokens += len(batch["token_ids"].values) + ROW_TOKENS * batch.num_rows
                await asyncio.sleep(0)
            await asyncio.to_thread(_write_part, path, pa.Table.from_batches(batches))
            with self.edit() as edit:
                edit.append("files", self.run_dir.describe(path))
                for number, group in moved:
                    _delete(edit, number, group)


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


def _write_part(path: Path, table: pa.Table) -> None:
    with replacing(path) as partial:
        groups = -(-len(table["token_ids"].combine_chunks().values) // BATCH_TOKENS) or 1
        rows = -(-table.num_rows // groups)  # a reader holds one row group at a time
        pq.write_table(table, partial, rows, compression="zstd", write_page_checksum=True)


def _delete(edit: Edit, trajectory: int, group: int) -> None:
    edit.delete("trajectories", key(trajectory))
    edit.delete_attempt(trajectory)
    record = edit.group(group)
    record.members.remove(trajectory)
    if record.members:
        edit.put("groups", key(group), record)
    else:
        edit.delete("groups", key(group))
