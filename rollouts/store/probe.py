"""Finds out whether a journal is damaged, in a child process.

LMDB maps its file and trusts its pages, so reading a damaged one can kill the reader.
"""

import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import lmdb
import msgspec

from rollouts.base.errors import RunError
from rollouts.store.database import open_database
from rollouts.store.records import FORMAT

CHECKED_EVENTS = 2_000_000
"""How many of the newest events are checked, so a long run opens fast. Replay reads the rest."""


def find_damage(folder: Path, locking: bool, tables: Sequence[str]) -> str | None:
    command = [sys.executable, "-m", __spec__.name, str(folder.resolve()), str(int(locking))]
    done = subprocess.run(
        [*command, *tables], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    if -done.returncode in (signal.SIGBUS, signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE):
        return "it is cut short, or its pages are overwritten"
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise RunError(f"{folder}: the process that checks it failed ({cause}).")
    return done.stdout.strip() or None


def _read_through(folder: Path, locking: bool, tables: Sequence[str]) -> None:
    with open_database(folder, writable=False, locking=locking) as database:
        size = (folder / "data.mdb").stat().st_size
        # A sound file can end before its last page: pages that a commit frees are not written.
        if size % database.page_bytes and size < database.used_bytes:
            raise lmdb.CorruptedError("it is cut short")
        if database.format() <= FORMAT:
            with database.view() as view:
                skipped = max(0, view.count("journal") - CHECKED_EVENTS)
                for table in tables:
                    view.verify(table, skipped if table == "journal" else 0)


if __name__ == "__main__":
    try:
        _read_through(Path(sys.argv[1]), bool(int(sys.argv[2])), sys.argv[3:])
    except (lmdb.Error, msgspec.DecodeError, MemoryError) as error:
        print(str(error) or "a record's size is overwritten")
