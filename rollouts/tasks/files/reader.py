"""Reads a file's rows as JSON objects, each with its place. A bad row is an error, never skipped.

A row has the keys and types that its file gives it, whatever the other rows have.
"""

import gzip
import json
import zlib
from collections.abc import Collection, Iterator
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

from rollouts.base.errors import InputError
from rollouts.base.row_limits import MAX_FILE_BYTES, check_row, too_large
from rollouts.base.text_file import decoded
from rollouts.tasks.files.delimited import read_delimited
from rollouts.tasks.files.json_text import json_rows

_UNREAD = {
    b"PK\x03\x04": "a zip file or a workbook",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ": "xz",
    b"ARROW1": "an Arrow file",
    b"version https://git-lfs": "a Git LFS pointer, and not the data",
}


class FileRow(NamedTuple):
    number: int
    place: str
    """The file and the line or row, for error messages."""
    value: dict[str, Any]
    text: str
    """The row as JSON text."""
    is_comma_decimal: bool = False
    """Whether the file is delimited by semicolons, in which case 3,5 may mean 3.5."""


def read_rows(path: Path, header_keys: Collection[str] = ()) -> Iterator[FileRow]:
    """A table's header is the first line with one of `header_keys`, if any line has one."""
    data, size, has_semicolons = _bytes(path), 0, False
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    rows: Iterator[tuple[int, Any, str | None]]
    if is_parquet := data.startswith(b"PAR1") or suffix == ".parquet":
        from rollouts.tasks.files.parquet import parquet_rows

        rows = ((number, row, None) for number, row in parquet_rows(path, data))
    elif suffix in (".csv", ".tsv", ".tab") or (suffix == ".txt" and b"{" not in data[:8]):
        delimiter, records = read_delimited(path, decoded(path, data), header_keys)
        rows, has_semicolons = ((number, row, None) for number, row in records), delimiter == ";"
    else:
        rows = json_rows(path, decoded(path, data))
    for number, value, text in rows:
        place = f"{path}, {'row' if is_parquet else 'line'} {number}"
        text = text or json.dumps(value, ensure_ascii=False)
        check_row(place, value, text)
        if (size := size + len(text)) > MAX_FILE_BYTES:
            raise too_large(path)
        yield FileRow(number, place, value, text, has_semicolons)


def _bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise too_large(path)
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error
    if data.startswith(b"\x1f\x8b"):
        data = _unpacked(path, data)
    for mark, kind in _UNREAD.items():
        if data.startswith(mark):
            raise InputError(f"{path}: is {kind}. Give JSONL, JSON, Parquet, CSV or TSV.")
    return data


def _unpacked(path: Path, data: bytes) -> bytes:
    try:
        with gzip.open(BytesIO(data)) as file:
            file.seek(MAX_FILE_BYTES)  # which keeps nothing in memory
            if file.read(1):
                raise too_large(path)
        return gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: is a damaged gzip file ({error}). Fetch it again.") from error
