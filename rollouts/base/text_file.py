"""Reads a user's text file, in UTF-8, or in UTF-16 or UTF-32 with a byte-order mark.

Other encodings are refused, because a library that guesses them can misread a file with no error.
"""

import codecs
from pathlib import Path

from rollouts.base.errors import InputError

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}


def read_text(path: Path) -> str:
    try:
        return decoded(path, path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error


def decoded(path: Path, data: bytes) -> str:
    """Decodes a file's bytes, drops the byte-order mark and makes every line end a line feed."""
    encoding = next((name for marks, name in _MARKS.items() if data.startswith(marks)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{path}: is not UTF-8 text (it holds NUL bytes). Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def json_lines(path: Path) -> dict[int, str]:
    """The lines of a JSONL file that are not blank, by number."""
    # Not splitlines(), which also splits at characters that JSON allows inside a string. A mark
    # inside the file is what joining two files leaves.
    lines = (line.lstrip("\ufeff").strip() for line in read_text(path).split("\n"))
    return {number: line for number, line in enumerate(lines, 1) if line}
