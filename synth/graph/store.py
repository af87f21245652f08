"""A graph's directory: visits, pages, findings and the graph itself, in LMDB.

A build replaces the graph in one transaction, so a reader sees the old one or the new one.
"""

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import lmdb
import msgspec
from msgspec import Struct
from msgspec.msgpack import decode, encode

from rollouts.base.errors import InputError, RunError
from synth.graph.concepts import Concept, Edge, Finding, Graph
from synth.graph.naming import site_names
from synth.web.crawl import Visit
from synth.web.pages import Page, digest

T = TypeVar("T")

FORMAT = 1
_MAP_BYTES = 2**38
_TABLES = ("meta", "visits", "pages", "findings", "concepts", "edges")


class Crawls(Struct):
    finished: int = 0
    """The count of finished crawls, which is also the number of the next or interrupted one."""
    seeds: list[str] = []


class _Title(Struct):
    title: str


class _Titled(Struct):
    """The part of a `Visit` that names its site."""

    url: str
    summary: _Title | None = None


class GraphStore:
    def __init__(self, folder: Path, database: lmdb.Environment, writable: bool) -> None:
        self.folder, self._database = folder, database
        self._tables = {name: database.open_db(name.encode(), create=writable) for name in _TABLES}

    def crawls(self) -> Crawls:
        return decode(self._get("meta", b"crawls") or encode(Crawls()), type=Crawls)

    def set_crawls(self, crawls: Crawls) -> None:
        with self._database.begin(self._tables["meta"], write=True) as transaction:
            transaction.put(b"format", encode(FORMAT))
            transaction.put(b"crawls", encode(crawls))
        self._database.sync(True)

    def visit(self, url: str) -> Visit | None:
        data = self._get("visits", _key(url))
        return decode(data, type=Visit) if data else None

    def record(self, visit: Visit, page: bytes) -> None:
        with self._database.begin(write=True) as transaction:
            transaction.put(_key(visit.url), encode(visit), db=self._tables["visits"])
            if page:
                transaction.put(_key(visit.url), page, db=self._tables["pages"])
            elif not visit.summary:
                transaction.delete(_key(visit.url), db=self._tables["pages"])

    def encoded_page(self, url: str) -> bytes:
        return self._get("pages", _key(url))

    def page_text(self, url: str) -> str:
        data = self.encoded_page(url)
        return decode(data, type=Page).text if data else ""

    def add_findings(self, findings: Sequence[Finding]) -> None:
        known = list(self.all("findings", Finding))
        with self._database.begin(self._tables["findings"], write=True) as transaction:
            for number, finding in enumerate(dict.fromkeys([*known, *findings])):
                transaction.put(number.to_bytes(8), encode(finding))

    def all(self, table: str, kind: type[T]) -> Iterator[T]:
        decoder = msgspec.msgpack.Decoder(kind)
        with self._database.begin(self._tables[table]) as transaction:
            yield from map(decoder.decode, transaction.cursor().iternext(keys=False))

    def graph(self) -> Graph:
        def read(table: str, kind: type[T]) -> list[T]:
            values = transaction.cursor(self._tables[table]).iternext(keys=False)
            return list(map(msgspec.msgpack.Decoder(kind).decode, values))

        with self._database.begin() as transaction:
            titles = {e.url: e.summary.title for e in read("visits", _Titled) if e.summary}
            return Graph(read("concepts", Concept), read("edges", Edge), site_names(titles))

    @contextmanager
    def rebuilding(self) -> Iterator["GraphDraft"]:
        with self._database.begin(write=True) as transaction:
            for table in ("concepts", "edges"):
                transaction.drop(self._tables[table], delete=False)
            yield GraphDraft(transaction, self._tables)

    def _get(self, table: str, key: bytes) -> bytes:
        with self._database.begin(self._tables[table]) as transaction:
            return bytes(transaction.get(key) or b"")


class GraphDraft:
    """The graph under construction. It stays in LMDB, since a large one would fill the memory."""

    def __init__(self, transaction: lmdb.Transaction, tables: dict[str, Any]) -> None:
        self._transaction, self._tables = transaction, tables

    def put(self, table: str, number: int, record: Struct) -> None:
        self._transaction.put(number.to_bytes(8), encode(record), db=self._tables[table])

    def get(self, table: str, number: int, kind: type[T]) -> T:
        data = self._transaction.get(number.to_bytes(8), db=self._tables[table])
        return decode(data or b"", type=kind)


@contextmanager
def write_graph(folder: Path) -> Iterator[GraphStore]:
    """Lock a graph directory and open it for writing. It must be new, empty or hold a graph."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if any(folder.iterdir()) and not (folder / "crawl.lock").exists():
                raise InputError(f"--graph {folder}: holds other files. Name a new directory.")
            lock = stack.enter_context((folder / "crawl.lock").open("a"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"--graph {folder}: another crawl is writing to it.") from None
        except OSError as error:
            raise InputError(f"--graph {folder}: {error.strerror}. Name another.") from error
        database = stack.enter_context(closing(_open(folder, metasync=False)))
        try:
            yield GraphStore(folder, database, writable=True)
        except (OSError, lmdb.Error) as error:
            raise RunError(f"--graph {folder}: {error}. The same command goes on.") from error


def read_graph(folder: Path) -> Graph:
    if not (folder / "data.mdb").is_file():
        raise InputError(f"{folder}: holds no concept graph. Make one with `rollover crawl`.")
    with closing(_open(folder, readonly=True, lock=os.access(folder, os.W_OK))) as database:
        try:
            graph = GraphStore(folder, database, writable=False).graph()
        except (lmdb.Error, msgspec.DecodeError) as error:
            raise InputError(f"{folder}: holds no concept graph, or a damaged one.") from error
    if not graph.concepts:
        raise InputError(f"{folder}: has no concept yet. Let its `rollover crawl` finish.")
    return graph


def _open(folder: Path, **options: Any) -> lmdb.Environment:
    try:
        database = lmdb.open(
            str(folder), map_size=_MAP_BYTES, max_dbs=32, readahead=False, **options
        )
    except lmdb.Error as error:
        raise InputError(f"{folder}: holds no concept graph ({error}).") from error
    try:
        with database.begin(database.open_db(b"meta", create=False)) as transaction:
            found = transaction.get(b"format")
    except lmdb.NotFoundError:
        found = None
    if found not in (None, encode(FORMAT)):
        database.close()
        raise InputError(f"{folder}: is a graph of a later format. Upgrade Rollover.")
    return database


def _key(url: str) -> bytes:
    """Hash a URL, as it may be longer than an LMDB key can be."""
    return digest(url.encode()).encode()
