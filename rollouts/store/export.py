"""Writes every trajectory of a run to one file, a batch at a time."""

from collections.abc import Iterable
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from rollouts.base.durable import replacing
from rollouts.base.errors import InputError
from rollouts.store.reader import open_run
from rollouts.store.rows import SCHEMA
from rollouts.store.run_dir import RunDir
from rollouts.store.scan import Count, all_batches, counted


def export(run_dir: RunDir, out: Path, count: Count = lambda done, total: None) -> int:
    with open_run(run_dir) as database:
        batches = counted(database, all_batches(run_dir, database), count)
        return write_table(run_dir, out, SCHEMA, batches)


def write_table(
    run_dir: RunDir, out: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch]
) -> int:
    """Returns the number of rows. `out` is replaced only by a complete file."""
    write = {".parquet": _write_parquet, ".jsonl": _write_jsonl}.get(out.suffix.lower())
    if write is None:
        raise InputError(f"--out {out}: name a file that ends in .parquet or .jsonl.")
    if out.resolve().parent == run_dir.trajectories.resolve():
        raise InputError(f"--out {out}: that folder holds the run's own files. Name another.")
    try:
        with replacing(out) as partial:
            return write(partial, schema, batches)
    except OSError as error:
        raise InputError(f"--out {out}: cannot be written ({error.strerror}).") from error


def _write_parquet(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> int:
    rows = 0
    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        for batch in batches:
            writer.write_batch(batch.cast(schema))
            rows += batch.num_rows
    return rows


def _write_jsonl(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> int:
    rows, encoder = 0, msgspec.json.Encoder()
    with path.open("wb") as file:
        for batch in batches:
            file.write(encoder.encode_lines(batch.to_pylist()))
            rows += batch.num_rows
    return rows
