"""Reads JSON rows: objects one after another, on any number of lines, or an array of them.

The `json` module parses each row, but the rows are stepped through here, because neither it nor
msgspec reports the line on which a row starts, which error messages name.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollouts.base.errors import InputError
from rollouts.base.row_limits import too_deep

_SPACE = re.compile(r"[\s\ufeff]*")  # a mark inside a file is what joining two leaves
_WRAPPING_KEYS = ("data", "rows", "tasks", "examples", "problems")
_FORMAT = "Write one JSON object on each line, or one JSON array of them."


def json_rows(path: Path, text: str) -> Iterator[tuple[int, Any, str]]:
    """Yields each row's starting line, its value and its source text."""
    cursor = _Cursor(path, text)
    is_json = path.name.lower().endswith((".json", ".json.gz"))
    if is_json and cursor.next == "{" and (key := _wrapping_key(_Cursor(path, text))):
        cursor.expect("{")
        while cursor.value()[1] != key:
            cursor.expect(":")
            cursor.value()
            cursor.expect(",")
        cursor.expect(":")
        yield from cursor.array()
    elif cursor.next == "[":
        yield from cursor.array()
        if cursor.next:
            raise cursor.error("more follows the array", cursor.at)
    else:
        while cursor.next:
            yield cursor.value()


def _wrapping_key(cursor: "_Cursor") -> str | None:
    """The key that holds the rows, if the whole text is one object such as `{"data": [...]}`."""
    _, whole, _ = cursor.value()
    for key, value in whole.items() if not cursor.next else ():
        if (
            key.lower() in _WRAPPING_KEYS
            and value
            and isinstance(value, list)
            and isinstance(value[0], dict)
        ):
            return str(key)
    return None


class _Cursor:
    def __init__(self, path: Path, text: str) -> None:
        self._path, self._text, self._decoder = path, text, json.JSONDecoder()
        self.at, self._line = 0, 1
        self.move(0)

    @property
    def next(self) -> str:
        return self._text[self.at : self.at + 1]

    def move(self, to: int) -> None:
        space = _SPACE.match(self._text, to)
        assert space, "it matches nothing, too"
        self._line += self._text.count("\n", self.at, space.end())
        self.at = space.end()

    def expect(self, mark: str) -> None:
        if self.next != mark:
            raise self.error(f"Expecting {mark!r}", self.at)
        self.move(self.at + 1)

    def array(self) -> Iterator[tuple[int, Any, str]]:
        self.expect("[")
        while self.next != "]":
            yield self.value()
            if self.next != "]":
                self.expect(",")
        self.expect("]")

    def value(self) -> tuple[int, Any, str]:
        start, line = self.at, self._line
        try:
            value, end = self._decoder.raw_decode(self._text, start)
        except json.JSONDecodeError as error:
            raise self.error(error.msg, error.pos) from error
        except RecursionError:
            raise too_deep(f"{self._path}, line {line}") from None
        except ValueError as error:
            raise InputError(f"{self._path}, line {line}: has too long a number.") from error
        self.move(end)
        return line, value, self._text[start:end]

    def error(self, problem: str, at: int) -> InputError:
        line = self._line + self._text.count("\n", self.at, at)
        where = f"column {at - self._text.rfind(chr(10), 0, at)}"
        if line != self._line:
            where = f"in the row that begins there, at line {line}, {where}"
        near = self._text[max(0, at - 20) : at + 20]
        place = f"{self._path}, line {self._line}, {where}"
        return InputError(f"{place}: is not valid JSON ({problem}, near {near!r}). {_FORMAT}")
