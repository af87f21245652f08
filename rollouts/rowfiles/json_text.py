"""The rows of JSON text: objects one after another, on any number of lines, or an array of them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollouts.errors import InputError
from rollouts.rowfiles.limits import too_deep

_SPACE = re.compile(r"[\s\ufeff]*")  # a mark inside a file is what joining two leaves
_WRAPPER = re.compile(r'\{\s*"(?:data|rows|tasks|examples|problems)"\s*:\s*(?=\[\s*\{)', re.I)
_WRAPPER_END = re.compile(r"\]\s*\}\s*\Z")
_FORMAT = "Write one JSON object on each line, or one JSON array of them."


def json_rows(path: Path, text: str) -> Iterator[tuple[int, Any, str]]:
    """Each with the line on which it starts, and its own text."""
    cursor = _Cursor(path, text)
    wrapper = path.name.lower().endswith((".json", ".json.gz")) and _WRAPPER.match(text, cursor.at)
    if wrapper and _WRAPPER_END.search(text[-100:]):
        cursor.move(wrapper.end())
        yield from cursor.array()
        cursor.expect("}")
    elif cursor.next == "[":
        yield from cursor.array()
    else:
        while cursor.next:
            yield cursor.value()
    if cursor.next:
        raise cursor.error("more follows the array", cursor.at)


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
