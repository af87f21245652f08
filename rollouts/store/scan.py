"""Reads every trajectory of a run, a bounded batch at a time, while the run may go on."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rollouts.errors import InputError
from rollouts.store.database import Database
from rollouts.store.rows import SCHEMA, row_batches
from rollouts.store.run_dir import RunDir


def all_batches(
    run_dir: RunDir, database: Database, columns: list[str] | None = None
) -> Iterator[pa.RecordBatch]:
    """Each trajectory once, as of the moment at which the last Parquet file has been read.

    No transaction is open until then, since an open one makes the journal's file grow.
    """
    done = 0
    while True:
        with database.view() as view:
            if not (files := view.files(done)):
                for batch in row_batches(view, (number for number, _ in view.trajectories())):
                    yield batch.select(columns or SCHEMA.names)
                return
        for file in files:
            yield from file_batches(run_dir.check(file), columns)
        done += len(files)


def file_batches(path: Path, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            for group in range(file.num_row_groups):
                table = file.read_row_group(group, columns, use_threads=False)
                for name in columns or SCHEMA.names:
                    if name not in table.column_names:  # the file is older than the column
                        field = SCHEMA.field(name)
                        table = table.append_column(field, pa.nulls(len(table), field.type))
                yield from table.to_batches()
    except (OSError, pa.ArrowInvalid) as error:
        raise InputError(f"{path}: is damaged ({error}). Restore it from a copy.") from error
