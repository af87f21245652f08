"""The rows of a CSV or TSV file, as spreadsheets and pandas write them. A cell stays text."""

import ast
import csv
import json
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Any

from rollouts.errors import InputError
from rollouts.rowfiles.keys import plain_key
from rollouts.rowfiles.limits import MAX_ROW_CHARS

HEADER_WITHIN_ROWS = 30
_NESTED = ("reward_model", "extra_info", "metadata", "test_list", "test_imports", "files")
_NESTED_KEYS = frozenset(map(plain_key, (*_NESTED, "test_files")))
_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:""", re.I)

_Record = tuple[int, list[str]]


def read_delimited(
    path: Path, text: str, header_keys: Collection[str]
) -> tuple[str, Iterator[tuple[int, dict[str, Any]]]]:
    """The delimiter, and each row with the line on which it starts."""
    csv.field_size_limit(MAX_ROW_CHARS)
    delimiters = ",;\t|" if ".csv" in map(str.lower, path.suffixes) else "\t,;|"
    if declared := re.match(r'"?sep=(.)"?\n', text, re.I):
        delimiters, text = declared[1], text[declared.end() - 1 :]
    keys = set(map(plain_key, header_keys))
    headers = {each: _header(path, text, each, keys) for each in delimiters}
    delimiter = max(headers, key=lambda each: headers[each][0])
    records = islice(_records(path, text, delimiter), headers[delimiter][1], None)
    return delimiter, _rows(path, records)


def _header(path: Path, text: str, delimiter: str, keys: set[str]) -> tuple[tuple[int, ...], int]:
    """How well the delimiter fits, and how many records of a title stand above the header."""
    records: list[list[str]] = []
    with suppress(InputError):  # it comes again if this is the delimiter
        for _, cells in islice(_records(path, text, delimiter), HEADER_WITHIN_ROWS):
            records.append(cells)
    if not records:
        return (), 0
    named = [n for n, cells in enumerate(records) if keys & set(map(plain_key, cells))]
    wide = [n for n, cells in enumerate(records) if _filled(cells) > 1]
    place = ([n for n in named if n in wide] or named or wide or [0])[0]
    is_even = len({len(cells) for cells in records[place:]}) == 1
    is_table = place in wide and (bool(named) or place + 1 < len(records) or not place)
    if not (named or (is_table and (is_even or not place))):
        return (False, False, -HEADER_WITHIN_ROWS), 0
    return (bool(named), is_table and is_even, -place, _filled(records[place])), place


def _filled(cells: list[str]) -> int:
    return sum(1 for each in cells if each.strip())


def _records(path: Path, text: str, delimiter: str) -> Iterator[_Record]:
    """Without the blank ones."""
    reader, line = csv.reader(StringIO(text), delimiter=delimiter, strict=True), 1
    try:
        for cells in reader:
            if _filled(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        advice = 'Put a cell with quotes in quotes, and double those within it: "a ""b"""'
        advice = "Shorten it" if "limit" in str(error) else advice
        raise InputError(f"{path}, line {line}: cannot be read ({error}). {advice}.") from error


def _rows(path: Path, records: Iterator[_Record]) -> Iterator[tuple[int, dict[str, Any]]]:
    first, header = next(records, (0, []))
    names = [each.strip() for each in header]
    for name in (each for each in names if each and names.count(each) > 1):
        raise InputError(f"{path}, line {first}: the header has {name!r} twice. Rename one.")
    width = max((place for place, name in enumerate(names, 1) if name), default=0)
    for line, cells in records:
        if len(cells) < width or _filled(cells[width:]):
            raise InputError(
                f"{path}, line {line}: has {len(cells)} cells, and the header on line {first} "
                f"names {width}. Put quotes around a cell that holds the delimiter or a line break."
            )
        if [each.strip(" \ufeff") for each in cells] == names:
            raise InputError(f"{path}, line {line}: repeats the header. Remove that line.")
        columns = enumerate(zip(names, cells, strict=False), 1)
        yield line, {n or f"column {at}": _value(n, cell) for at, (n, cell) in columns if n or cell}


def _value(name: str, cell: str) -> Any:
    """Messages, and the lists and objects of known shapes, are read back from JSON or Python."""
    is_nested = plain_key(name) in _NESTED_KEYS and cell.startswith(("[", "{"))
    for read in (json.loads, ast.literal_eval) if is_nested or _MESSAGES.match(cell) else ():
        with (
            suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            return json.loads(json.dumps(read(cell)))
    return cell
