"""Reads every trajectory of a run, a bounded batch at a time, while the run may go on."""

from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rollouts.base.errors import InputError
from rollouts.store.database import Database
from rollouts.store.rows import SCHEMA, row_batches
from rollouts.store.run_dir import RunDir

Count = Callable[[int, int], None]
"""A progress callback, which is given the number done and the total."""


def all_batches(
    run_dir: RunDir,
    database: Database,
    columns: list[str] | None = None,
    only: Collection[int] | None = None,
) -> Iterator[pa.RecordBatch]:
    """Each trajectory once, as of the moment at which the last Parquet file has been read.

    No transaction is open until then, since an open one makes the journal's file grow.
    """
    done = 0
    while True:
        with database.view() as view:
            if not (files := view.files(done)):
                live = (n for n, _ in view.trajectories() if only is None or n in only)
                for batch in row_batches(view, live):
                    yield batch.select(columns or SCHEMA.names)
                return
        for file in files:
            yield from file_batches(run_dir.check(file), columns, only)
        done += len(files)


def counted(
    database: Database, batches: Iterable[pa.RecordBatch], count: Count
) -> Iterator[pa.RecordBatch]:
    """Passes on batches that cover the whole run, and reports progress to `count`."""
    with database.view() as view:
        done, total = 0, view.status().ledger.admitted
    for batch in batches:
        yield batch
        done += batch.num_rows
        count(done, max(done, total))


def file_batches(
    path: Path, columns: list[str] | None = None, only: Collection[int] | None = None
) -> Iterator[pa.RecordBatch]:
    """With `only`, row groups that hold none of those trajectories are passed over."""
    names = pa.array([f"t{each}" for each in only or ()], pa.string())
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            for group in range(file.num_row_groups):
                if only is not None:
                    ids = file.read_row_group(group, ["trajectory_id"], use_threads=False)[0]
                    if not pc.any(wanted := pc.is_in(ids, names)).as_py():
                        continue
                table = file.read_row_group(group, columns, use_threads=False)
                for name in columns or SCHEMA.names:
                    if name not in table.column_names:  # the file is older than the column
                        field = SCHEMA.field(name)
                        table = table.append_column(field, pa.nulls(len(table), field.type))
                yield from (table if only is None else table.filter(wanted)).to_batches()
    except (OSError, pa.ArrowInvalid) as error:
        raise InputError(f"{path}: is damaged ({error}). Restore it from a copy.") from error
