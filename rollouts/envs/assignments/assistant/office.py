"""The one SQLite database under all the apps. It holds the whole state of an episode."""

import re
import sqlite3
import zlib
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from rollouts.envs.assignments.protocol import ToolError

DOMAIN = "corp.example"
ME = f"me@{DOMAIN}"
PAGE_LINES = 15
MAX_TEXT_CHARS = 3000

_SCHEMA = """
CREATE TABLE clock (now TEXT, arrived INTEGER, is_evening INTEGER, damage INTEGER);
CREATE TABLE mail (id INTEGER PRIMARY KEY, event INTEGER, at TEXT, sender TEXT, recipients TEXT,
    subject TEXT, body TEXT, folder TEXT, is_read INTEGER, answers INTEGER, forwards INTEGER);
CREATE TABLE chat (id INTEGER PRIMARY KEY, event INTEGER, at TEXT, channel TEXT, sender TEXT,
    text TEXT, answers INTEGER);
CREATE TABLE meetings (id INTEGER PRIMARY KEY, event INTEGER, title TEXT, start TEXT, end TEXT,
    organizer TEXT, attendees TEXT, status TEXT);
CREATE TABLE notes (title TEXT PRIMARY KEY COLLATE NOCASE, text TEXT);
CREATE TABLE projects (title TEXT PRIMARY KEY COLLATE NOCASE);

-- What can be damaged, what each such thing was before today's work, and how past events went.
CREATE VIEW things (kind, id, state) AS
    SELECT 'mail', id, folder FROM mail
    UNION ALL SELECT 'chat', id, '' FROM chat
    UNION ALL SELECT 'meeting', id, status || title || start || end || attendees FROM meetings
    UNION ALL SELECT 'note', projects.title, text FROM projects JOIN notes USING (title);
CREATE TABLE untouched (kind, id, state, PRIMARY KEY (kind, id));
CREATE TABLE verdicts (event INTEGER PRIMARY KEY, verdict TEXT);
"""


class Office:
    def __init__(self, now: str) -> None:
        self._database = sqlite3.connect(":memory:", isolation_level=None)
        self._database.row_factory = sqlite3.Row
        self._database.executescript(_SCHEMA)
        self.add("clock", now=now, arrived=0, is_evening=False, damage=0)
        self._saved_changes = -1

    @property
    def now(self) -> str:
        return str(self.one("SELECT now FROM clock")["now"])

    def rows(self, query: str, *values: object) -> list[Any]:
        return self._database.execute(query, values).fetchall()

    def one(self, query: str, *values: object) -> Any:
        return self._database.execute(query, values).fetchone()

    def add(self, table: str, **values: object) -> int:
        query = f"INSERT INTO {table} ({', '.join(values)}) VALUES ({', '.join('?' * len(values))})"
        return self._database.execute(query, tuple(values.values())).lastrowid or 0

    def numbered(self, table: str, number: int, noun: str) -> Any:
        """The row with an id that the model gave. Raises `ToolError` if there is none."""
        if 0 < number < 2**63 and (row := self.one(f"SELECT * FROM {table} WHERE id = ?", number)):
            return row
        raise ToolError(f"there is no {noun} {number}")

    def snapshot(self) -> bytes | None:
        if self._saved_changes == self._database.total_changes:
            return None
        self._saved_changes = self._database.total_changes
        return zlib.compress(self._database.serialize(), 1)

    def restore(self, snapshot: bytes) -> None:
        self._database.deserialize(zlib.decompress(snapshot))


def paged(lines: Sequence[str], page: int) -> str:
    pages = max(1, -(-len(lines) // PAGE_LINES))
    if not 1 <= page <= pages:
        raise ToolError(f"the pages are 1 to {pages}")
    shown = list(lines[(page - 1) * PAGE_LINES : page * PAGE_LINES])
    return "\n".join(shown + [f"(Page {page} of {pages}.)"] * (pages > 1)) or "(Nothing.)"


def addresses(given: Iterable[str]) -> str:
    """Validate mail addresses, and join them as they are stored: sorted, without duplicates."""
    cleaned = sorted({each.strip().lower() for each in given})
    for each in cleaned:
        if not re.fullmatch(r"[\w.+-]{1,64}@[\w.-]{1,64}", each):
            raise ToolError(f"{each!r:.60} is no mail address")
    return bounded(", ".join(cleaned))


def bounded(text: str, max_chars: int = MAX_TEXT_CHARS) -> str:
    if len(text) > max_chars or "\0" in text:
        raise ToolError(f"that text may have {max_chars:,} characters, and no NUL")
    return text


def stamp(moment: datetime) -> str:
    """Format a time as all stored times are, so that they sort as text."""
    return moment.isoformat(" ", "minutes")
