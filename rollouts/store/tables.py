"""The LMDB tables of a run, and how to read them within one transaction.

A value is a MessagePack record, followed by a CRC-32 of its key and that record.
"""

import struct
from collections.abc import Iterator
from itertools import takewhile
from typing import Any, TypeVar
from zlib import crc32

import lmdb
import msgspec

from rollouts.config.schema import Config
from rollouts.config.sources.kinds import with_kind
from rollouts.store.records import (
    GroupRecord,
    JournalEntry,
    RewardSetup,
    Status,
    StoredFile,
    TrajectoryRecord,
    UpdateRecord,
)
from rollouts.types.pieces import Piece
from rollouts.types.tasks import Task

T = TypeVar("T")

TABLES = (
    *("meta", "journal", "updates", "files", "tasks"),
    *("groups", "trajectories", "pieces", "env_snapshots"),
)
_ENCODE = msgspec.msgpack.Encoder().encode
_PIECE = msgspec.msgpack.Decoder(Piece)


def key(*numbers: int) -> bytes:
    """Big-endian, so that LMDB's order is the numbers' order."""
    return struct.pack(f">{len(numbers)}Q", *numbers)


def _with_crc(name: bytes, record: object) -> bytes:
    body = _ENCODE(record)
    return body + crc32(body, crc32(name)).to_bytes(4)


def _check_crc(name: bytes, value: bytes) -> bytes:
    body = value[:-4]
    if crc32(body, crc32(name)).to_bytes(4) != value[-4:]:
        raise lmdb.CorruptedError("a record fails its checksum")
    return body


def _bytes(name: bytes, value: bytes) -> bytes:
    return msgspec.msgpack.decode(_check_crc(name, value), type=bytes)


class View:
    """The run as one transaction sees it."""

    def __init__(self, transaction: lmdb.Transaction, tables: dict[str, Any]) -> None:
        self._transaction = transaction
        self._tables = tables

    def meta(self, name: str, kind: type[T]) -> T:
        return self._get("meta", name.encode(), kind)

    def has_meta(self, name: str) -> bool:
        return self._transaction.get(name.encode(), db=self._tables["meta"]) is not None

    def config(self) -> Config:
        """The run's config. Format 1 had every key in each source, and no tags.

        An agent from before confinement keeps the settings that its run was made with.
        """
        table = self.meta("config", dict[str, Any])
        table["tasks"] = [each if "kind" in each else with_kind(each) for each in table["tasks"]]
        for source in table["tasks"]:
            if source["kind"] == "agent" and "confined" not in source:
                source |= {"confined": False, "agent_env": ["*"]}
        return msgspec.convert(table, Config)

    def rewards(self) -> RewardSetup:
        return self.meta("rewards", RewardSetup) if self.has_meta("rewards") else RewardSetup()

    def status(self) -> Status:
        return self.meta("status", Status)

    def group(self, number: int) -> GroupRecord:
        return self._get("groups", key(number), GroupRecord)

    def trajectory(self, number: int) -> TrajectoryRecord:
        return self._get("trajectories", key(number), TrajectoryRecord)

    def trajectories(self) -> Iterator[tuple[int, TrajectoryRecord]]:
        """The trajectories that are in no Parquet file yet."""
        return self._scan("trajectories", TrajectoryRecord)

    def pieces(self, trajectory: int) -> list[Piece]:
        return [_PIECE.decode(_check_crc(*item)) for item in self._items_of("pieces", trajectory)]

    def env_snapshot(self, trajectory: int) -> bytes | None:
        """The environment's snapshot from after its last committed call."""
        items = self._items_of("env_snapshots", trajectory)
        return next((_bytes(*item) for item in items if item[0] == key(trajectory)), None)

    def workspace(self, trajectory: int) -> list[bytes]:
        """The sandbox's last full snapshot and the increments since, in the order of pieces."""
        items = self._items_of("env_snapshots", trajectory)
        return [_bytes(*item) for item in items if item[0] != key(trajectory)]

    def tasks(self, source: int) -> list[Task]:
        items = self._items_of("tasks", source)
        return [msgspec.msgpack.decode(_check_crc(*item), type=Task) for item in items]

    def journal(self, start: int = 0) -> Iterator[tuple[int, JournalEntry]]:
        return self._scan("journal", JournalEntry, start)

    def updates(self) -> list[UpdateRecord]:
        return [record for _, record in self._scan("updates", UpdateRecord)]

    def files(self, start: int = 0) -> list[StoredFile]:
        """The committed Parquet files."""
        return [file for _, file in self._scan("files", StoredFile, start)]

    def checkpoint(self) -> list[StoredFile]:
        """The files of version 0, and of the newest checkpoint and optimizer. At first none."""
        return self.meta("checkpoint", list[StoredFile])

    def checkpoint_version(self) -> int:
        """The newest checkpoint's version, or -1. Later versions are stored only as batches."""
        return max((int(each.path.split("/")[1][1:]) for each in self.checkpoint()), default=-1)

    def verify(self, table: str, start: int = 0) -> None:
        """Raise `lmdb.CorruptedError` unless its records from `start` on are all there."""
        found = 0
        for name, value in self._items_from(table, key(start) if start else b""):
            _check_crc(name, value)
            found += 1
        if start + found != self.count(table):
            raise lmdb.CorruptedError(f"the table {table} has lost records")

    def count(self, table: str) -> int:
        return self._transaction.stat(self._tables[table])["entries"]

    def _get(self, table: str, name: bytes, kind: type[T]) -> T:
        value: Any = self._transaction.get(name, db=self._tables[table])
        if value is None:
            raise lmdb.CorruptedError(f"the table {table} lacks {name!r}")
        return msgspec.msgpack.decode(_check_crc(name, value), type=kind)

    def _scan(self, table: str, kind: type[T], start: int = 0) -> Iterator[tuple[int, T]]:
        decode = msgspec.msgpack.Decoder(kind).decode
        for name, value in self._items_from(table, key(start)):
            yield int.from_bytes(name), decode(_check_crc(name, value))

    def _items_of(self, table: str, number: int) -> Iterator[tuple[bytes, bytes]]:
        start = key(number)
        return takewhile(lambda item: item[0].startswith(start), self._items_from(table, start))

    def _items_from(self, table: str, start: bytes) -> Iterator[tuple[bytes, bytes]]:
        cursor: Any = self._transaction.cursor(self._tables[table])
        return iter(cursor if cursor.set_range(start) else ())


class Edit(View):
    """A transaction that writes. All of it is committed, or none."""

    def put(self, table: str, name: bytes, record: object) -> None:
        self._transaction.put(name, _with_crc(name, record), db=self._tables[table])

    def append(self, table: str, record: object) -> None:
        name = key(self.count(table))
        self._transaction.put(name, _with_crc(name, record), append=True, db=self._tables[table])

    def delete(self, table: str, name: bytes) -> None:
        self._transaction.delete(name, db=self._tables[table])

    def delete_attempt(self, trajectory: int) -> None:
        self.delete("env_snapshots", key(trajectory))
        self.delete_workspace(trajectory)
        for name, _ in list(self._items_of("pieces", trajectory)):
            self.delete("pieces", name)

    def delete_workspace(self, trajectory: int) -> None:
        for name in [name for name, _ in self._items_of("env_snapshots", trajectory)]:
            if name != key(trajectory):
                self.delete("env_snapshots", name)
