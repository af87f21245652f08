"""Reads the rows of a CSV or TSV file, as spreadsheets and pandas write them. Numbers stay text.

The `csv` module splits the cells, but the delimiter and the header are found here, because
`csv.Sniffer` can take a prompt's punctuation for the delimiter and does not skip title rows.
"""

import csv
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Any

from rollouts.base.errors import InputError
from rollouts.base.row_keys import MESSAGES, plain_key, unpacked
from rollouts.base.row_limits import MAX_ROW_CHARS

HEADER_WITHIN_ROWS = 30
MAX_WIDE_TITLE_ROWS = 3
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?", re.I)
_NESTED = ("reward_model", "extra_info", "metadata", "test_list", "test_imports", "files")
_NESTED_KEYS = frozenset(map(plain_key, (*_NESTED, "test_files")))

_Record = tuple[int, list[str]]


def read_delimited(
    path: Path, text: str, header_keys: Collection[str]
) -> tuple[str, Iterator[tuple[int, dict[str, Any]]]]:
    """Returns the delimiter, and each row with the number of the line on which it starts."""
    csv.field_size_limit(MAX_ROW_CHARS)
    delimiters = ",;\t|" if ".csv" in map(str.lower, path.suffixes) else "\t,;|"
    if declared := re.match(r'"?sep=(.)"?\n', text, re.I):
        delimiters, text = declared[1], text[declared.end() - 1 :]
    keys = set(map(plain_key, header_keys))
    headers = {each: _header(path, text, each, keys) for each in delimiters}
    delimiter = max(headers, key=lambda each: headers[each][0])
    titles = headers[delimiter][1]
    _, header = next(islice(_records(path, text, delimiter), titles, None), (0, []))
    is_spaced = len(header) > 1 and all(each.startswith(" ") for each in header[1:])
    return delimiter, _rows(path, islice(_records(path, text, delimiter, is_spaced), titles, None))


def _header(path: Path, text: str, delimiter: str, keys: set[str]) -> tuple[tuple[int, ...], int]:
    """Returns a score for how well the delimiter fits, and the number of title rows to skip."""
    records: list[_Record] = []
    with suppress(InputError):  # it comes again if this is the delimiter
        for record in islice(_records(path, text, delimiter), HEADER_WITHIN_ROWS):
            records.append(record)
    fits: list[tuple[tuple[int, ...], int]] = [((False, False, -HEADER_WITHIN_ROWS), 0)]
    for place, (_, cells) in enumerate(records):
        is_named, width = bool(keys & set(map(plain_key, cells))), _filled(cells)
        is_even = width > 1 and len({len(each) for _, each in records[place:]}) == 1
        if not place and (is_named or width > 1):
            fits.append(((is_named, is_even, 0, width), 0))
        elif place and (is_named or is_even) and _is_below_a_title(records, place, is_named):
            fits.append(((is_named, is_even, -place, width), place))
    return max(fits)


def _is_below_a_title(records: list[_Record], place: int, is_named: bool) -> bool:
    """Whether the records before `place` are a title. Those that could be data are not."""
    (line, cells), above = records[place], [each for _, each in records[:place]]
    if not is_named and not all(re.match(r"\s*([^\W\d]|$)", each) for each in cells):
        return False
    is_narrower = all(_filled(each) < _filled(cells) for each in above)
    is_apart = line > records[place - 1][0] + 1 + "".join(above[-1]).count("\n")
    if is_named:
        return is_narrower or (is_apart and place <= MAX_WIDE_TITLE_ROWS)
    is_plain = place == 1 and not any(" " in each.strip() for each in cells)
    return is_narrower and place + 1 < len(records) and (is_apart or is_plain)


def _filled(cells: list[str]) -> int:
    return sum(1 for each in cells if each.strip())


def _records(path: Path, text: str, delimiter: str, is_spaced: bool = False) -> Iterator[_Record]:
    """Yields the starting line and the cells of each record that is not blank."""
    reader = csv.reader(
        StringIO(text), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
    )
    line = 1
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
        if _TOTAL.fullmatch(next(each for each in cells if each.strip()).strip()):
            raise InputError(f"{path}, line {line}: is a row of totals. Remove that line.")
        columns = enumerate(zip(names, cells, strict=False), 1)
        yield line, {n or f"column {at}": _value(n, cell) for at, (n, cell) in columns if n or cell}


def _value(name: str, cell: str) -> Any:
    """Parses a cell as JSON or a Python literal if it holds messages or is in a nested column."""
    return unpacked(cell) if plain_key(name) in _NESTED_KEYS or MESSAGES.match(cell) else cell
