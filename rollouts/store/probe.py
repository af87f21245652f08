"""Finds out whether a journal is damaged, in a child process.

LMDB maps its file and trusts its pages, so reading a damaged one can kill the reader.
"""

import signal
import subprocess
import sys
from pathlib import Path

import lmdb
import msgspec

from rollouts.errors import RunError
from rollouts.store.database import Database, open_database
from rollouts.store.records import FORMAT
from rollouts.store.tables import TABLES

CHECKED_EVENTS = 2_000_000
"""The newest are checked, so that a long run is not slow to open. Only replay reads the rest."""


def may_be_cut_short(database: Database, folder: Path) -> bool:
    """A sound file can be this short too: pages that a transaction frees are never written."""
    return (folder / "data.mdb").stat().st_size < database.used_bytes


def find_damage(folder: Path, locking: bool) -> str | None:
    command = [sys.executable, "-m", __spec__.name, str(folder.resolve()), str(int(locking))]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    if -done.returncode in (signal.SIGBUS, signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE):
        return "it is cut short, or its pages are overwritten"
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise RunError(f"{folder}: the process that checks it failed ({cause}).")
    return done.stdout.strip() or None


def _read_through(folder: Path, locking: bool) -> None:
    with open_database(folder, writable=False, locking=locking) as database:
        size = (folder / "data.mdb").stat().st_size
        if size % database.page_bytes and size < database.used_bytes:
            raise lmdb.CorruptedError("it is cut short")
        if database.format() <= FORMAT:
            with database.view() as view:
                skipped = max(0, view.count("journal") - CHECKED_EVENTS)
                for table in TABLES:
                    view.verify(table, skipped if table == "journal" else 0)


if __name__ == "__main__":
    try:
        _read_through(Path(sys.argv[1]), bool(int(sys.argv[2])))
    except (lmdb.Error, msgspec.DecodeError, MemoryError) as error:
        print(str(error) or "a record's size is overwritten")
