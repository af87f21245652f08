"""Reads the rows of a Parquet file. Values with no JSON type become text, and bytes base64."""

from base64 import b64encode
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rollouts.base.errors import InputError
from rollouts.base.row_limits import MAX_FILE_BYTES, too_large

ROWS_PER_BATCH = 64


def parquet_rows(path: Path, data: bytes) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        if sum(each.total_byte_size for each in groups) > MAX_FILE_BYTES:
            raise too_large(path)
        batches = file.iter_batches(ROWS_PER_BATCH, use_threads=False)
        rows = (row for each in batches for row in each.to_pylist(maps_as_pydicts="strict"))
        yield from enumerate(map(_as_json, rows), 1)
    except (OSError, KeyError, ValueError, RecursionError, pa.ArrowException) as error:
        raise InputError(f"{path}: cannot be read as Parquet ({error!s:.200}).") from error


def _as_json(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {str(key): _as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    return b64encode(value).decode() if isinstance(value, bytes) else str(value)
