"""A journal's LMDB environment. A process opens each one once, however many users it has."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import lmdb

from rollouts.store.tables import TABLES, Edit, View

HEADROOM_BYTES = 2**34
"""How far the map reaches past the data. It is address space only, and bounds one transaction."""
MAX_READERS = 126


class Database:
    def __init__(self, folder: Path, writable: bool, locking: bool) -> None:
        self.writable = writable
        self.users = 0
        self._data = folder / "data.mdb"
        self._lmdb = lmdb.open(
            str(folder),
            map_size=self._wanted_map_bytes(),
            max_dbs=32,
            max_readers=MAX_READERS,
            max_spare_txns=0,  # a spare transaction would keep its reader slot
            readonly=not writable,
            create=False,
            mode=0o600,  # the config may hold an API key
            lock=locking,
        )
        self.page_bytes: int = self._lmdb.stat()["psize"]
        self._tables: dict[str, object] = {}

    @property
    def used_bytes(self) -> int:
        return (self._lmdb.info()["last_pgno"] + 1) * self.page_bytes

    def format(self) -> int:
        """Reads the store's format. It opens only `meta`, as a newer format's tables may differ."""
        self.reclaim_readers()
        tables = {"meta": self._lmdb.open_db(b"meta", create=False)}
        with self._lmdb.begin() as transaction:
            return View(transaction, tables).meta("format", int)

    @contextmanager
    def view(self) -> Iterator[View]:
        try:
            transaction = self._begin(write=False)
        except (lmdb.MapResizedError, lmdb.ReadersFullError):
            self.reclaim_readers()
            self._grow()
            transaction = self._begin(write=False)
        with transaction:
            yield View(transaction, self._tables)

    @contextmanager
    def edit(self) -> Iterator[Edit]:
        self._grow()
        with self._begin(write=True) as transaction:
            yield Edit(transaction, self._tables)

    def reclaim_readers(self) -> None:
        """Frees the slots of killed readers, which would stop freed pages from being reused."""
        self._lmdb.reader_check()

    def close(self) -> None:
        self._lmdb.close()

    def _begin(self, write: bool) -> lmdb.Transaction:
        if not self._tables:
            open_table = self._lmdb.open_db
            self._tables = {name: open_table(name.encode(), create=write) for name in TABLES}
        return self._lmdb.begin(write=write)

    def _grow(self) -> None:
        if self._lmdb.info()["map_size"] < self.used_bytes + HEADROOM_BYTES // 2:
            self._lmdb.set_mapsize(self.used_bytes + HEADROOM_BYTES)

    def _wanted_map_bytes(self) -> int:
        return (self._data.stat().st_size if self._data.exists() else 0) + HEADROOM_BYTES


_open: dict[tuple[int, int, int], Database] = {}
_opening = threading.Lock()


@contextmanager
def open_database(folder: Path, writable: bool, locking: bool = True) -> Iterator[Database]:
    """Shares one environment per process: closing a second would drop the first's LMDB locks.

    Without `locking`, no byte is written, and the caller must know that nothing else writes.
    """
    found = folder.stat()
    name = (os.getpid(), found.st_dev, found.st_ino)
    with _opening:
        database = _open.get(name) or Database(folder, writable, locking)
        if writable and not database.writable:
            raise lmdb.ReadonlyError(f"{folder} is being read by this process")
        _open[name] = database
        database.users += 1
    try:
        yield database
    finally:
        with _opening:
            database.users -= 1
            if not database.users:
                _open.pop(name).close()
