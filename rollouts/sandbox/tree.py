"""A workspace's files on the host, with incremental snapshots and restoring from them.

No symlink is ever followed. Nothing runs in a workspace while it is read or written, so none can
appear meanwhile. Plain files, folders and links are kept, with their modes and times.
"""

import os
import stat
import subprocess
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from pathlib import Path

import msgspec
from msgspec import Struct

from rollouts.sandbox.bubblewrap import NOBODY, is_root
from rollouts.sandbox.protocol import MAX_PATH_BYTES, PathError, SandboxError, Snapshot, path_parts

ENTRY_BYTES = 4096
"""What each file, folder and link costs besides its content, which also bounds their number."""
CLOCK_TICK_NS = 20_000_000
"""A file that is changed twice within this interval may keep the same timestamps."""
SLACK_BYTES = 2**16


class FileEntry(Struct, frozen=True, array_like=True):
    mode: int
    mtime_ns: int
    data: bytes
    """A file's content, or a link's target."""


_Changes = dict[bytes, FileEntry | None]
_DECODER = msgspec.msgpack.Decoder(_Changes)


class FileTree:
    def __init__(self, root: Path, max_bytes: int) -> None:
        root.mkdir()
        root.chmod(0o755)  # whatever the umask, or bubblewrap could not enter it
        self.root, self._max_bytes = root, max_bytes
        self._prefix = os.fsencode(root) + b"/"
        self._own(self._prefix)
        self._stamps: dict[bytes, int] = {}
        self._unsure: dict[bytes, int] = {}  # checksums of files that changed within a clock tick
        self._chain_bytes = 0

    def snapshot(self) -> Snapshot:
        """Snapshot the changes, or all files once the chain of changes is too slow to restore."""
        began, found = time.time_ns(), dict(self._scan(opening=True))
        whole_bytes = sum(len(path) + 16 + _content_bytes(each) for path, each in found.items())
        is_whole = not 0 < self._chain_bytes <= 2 * whole_bytes + SLACK_BYTES
        if is_whole:
            self._stamps, self._unsure, self._chain_bytes = {}, {}, 0
        changes: _Changes = dict.fromkeys(self._stamps.keys() - found.keys())
        stamps, unsure = {path: _stamp(each) for path, each in found.items()}, {}
        for path, status in found.items():
            is_new = stamps[path] != self._stamps.get(path)
            if is_new or path in self._unsure:
                entry = self._entry(path, status)
                checksum = zlib.crc32(entry.data)
                if is_new or checksum != self._unsure[path]:
                    changes[path] = entry
                if status.st_ctime_ns > began - CLOCK_TICK_NS:
                    unsure[path] = checksum
        data = msgspec.msgpack.encode(changes)
        self._stamps, self._unsure = stamps, unsure
        self._chain_bytes += len(data)
        return Snapshot(data, is_whole)

    def restore(self, snapshots: Sequence[bytes]) -> None:
        """Restore snapshots into an empty tree. Its next snapshot continues their chain."""
        entries: _Changes = {}
        for each in snapshots:
            entries |= _DECODER.decode(each)
        kept = sorted((path, entry) for path, entry in entries.items() if entry)
        statuses, began = self._fill(kept), time.time_ns()
        for (path, entry), status in zip(kept, statuses, strict=True):
            self._stamps[path] = _stamp(status)
            if status.st_ctime_ns > began - CLOCK_TICK_NS:
                self._unsure[path] = zlib.crc32(entry.data)
        self._chain_bytes = sum(map(len, snapshots))

    def copy_to(self, other: "FileTree") -> None:
        other._fill((path, self._entry(path, each)) for path, each in self._scan(opening=True))

    def copy_from(self, folder: Path) -> None:
        """Fill an empty tree from a folder, which is left as it is, and may not exist."""
        source = copy(self)
        source._prefix = os.fsencode(folder) + b"/"
        if source.is_over():
            raise SandboxError(
                "the image's workdir is larger than sandbox.disk_bytes, or unreadable"
            )
        self._fill((path, source._entry(path, each)) for path, each in source._scan(opening=False))

    def read(self, path: str, max_bytes: int) -> bytes:
        try:
            status = os.lstat(target := self._inside(path, making=False))
            if not stat.S_ISREG(status.st_mode):
                raise PathError(f"{path} is not a plain file")
            if status.st_size > max_bytes:
                raise PathError(f"{path} has more than {max_bytes:,} bytes")
            return target.read_bytes()
        except OSError as error:
            raise PathError(f"{path}: {error.strerror}") from error

    def write(self, files: Mapping[str, bytes]) -> None:
        """Write the files. A symlink at a file's path is replaced, not followed."""
        if files and self.is_over(sum(ENTRY_BYTES + len(each) for each in files.values())):
            raise PathError(f"the workspace may hold {self._max_bytes:,} bytes")
        for path, data in files.items():
            try:
                target, mode = self._inside(path, making=True), 0o644
                with suppress(FileNotFoundError):
                    mode = old.st_mode if stat.S_ISREG((old := target.lstat()).st_mode) else mode
                    target.unlink()
                self._create(os.fsencode(target), mode, data, time.time_ns())
            except OSError as error:
                raise PathError(f"{path}: {error.strerror}") from error

    def is_over(self, more_bytes: int = 0) -> bool:
        """Whether the tree is over its limits, or unreadable. Safe while a command is running."""
        try:
            for path, status in self._scan(opening=False):
                more_bytes += ENTRY_BYTES + _content_bytes(status)
                if more_bytes > self._max_bytes or len(path) > MAX_PATH_BYTES:
                    return True
        except PermissionError:
            return True
        return more_bytes > self._max_bytes

    def trim(self, since_ns: int) -> bool:
        """Remove files written since `since_ns`, largest first, to fit. True if it was over."""
        found = list(self._scan(opening=True))
        deep = [path for path, _ in found if len(path) > MAX_PATH_BYTES]
        excess = sum(ENTRY_BYTES + _content_bytes(each) for _, each in found) - self._max_bytes
        is_over = bool(deep) or excess > 0
        for path in deep:
            remove_tree(Path(os.fsdecode(self._prefix + path)))
        recent = [each for each in found if each[1].st_ctime_ns > since_ns - CLOCK_TICK_NS]
        recent.sort(key=lambda each: (_content_bytes(each[1]), len(each[0])), reverse=True)
        for path, status in recent:
            if excess <= 0:
                break
            with suppress(OSError):  # a folder that has older files in it
                (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(self._prefix + path)
                excess -= ENTRY_BYTES + _content_bytes(status)
        return is_over

    def _scan(self, opening: bool) -> Iterator[tuple[bytes, os.stat_result]]:
        """List entries, parents first. With `opening`, restore the owner's access to each."""
        folders = [b""]
        if opening:
            self.root.chmod(0o755)
        while folders:
            folder = folders.pop()
            with (
                suppress(FileNotFoundError, NotADirectoryError),
                os.scandir(self._prefix + folder) as listed,
            ):
                for each in listed:
                    path, status = folder + each.name, each.stat(follow_symlinks=False)
                    is_folder = stat.S_ISDIR(status.st_mode)
                    access = 0o700 if is_folder else 0o400
                    if opening and status.st_mode & access != access:
                        os.chmod(each.path, status.st_mode | access)  # noqa: PTH101
                        status = os.lstat(each.path)
                    if is_folder and len(path) <= MAX_PATH_BYTES:
                        folders.append(path + b"/")
                    yield path, status

    def _entry(self, path: bytes, status: os.stat_result) -> FileEntry:
        data = b""
        if stat.S_ISLNK(status.st_mode):
            data = os.readlink(self._prefix + path)  # noqa: PTH115
        elif stat.S_ISREG(status.st_mode):
            with open(self._prefix + path, "rb", buffering=0) as file:  # noqa: PTH123
                data = file.readall()
        return FileEntry(status.st_mode, min(max(0, status.st_mtime_ns), 2**62), data)

    def _fill(self, entries: Iterable[tuple[bytes, FileEntry]]) -> list[os.stat_result]:
        folders, statuses = {b""}, []
        for path, entry in entries:
            folder, _, name = path.rpartition(b"/")
            if folder not in folders or name in (b"", b".", b".."):
                raise SandboxError(f"a snapshot is damaged, at {path!r}")
            target = self._prefix + path
            if stat.S_ISREG(entry.mode):
                statuses.append(self._create(target, entry.mode, entry.data, entry.mtime_ns))
                continue
            if stat.S_ISLNK(entry.mode):
                os.symlink(entry.data, target)  # noqa: PTH211
            elif stat.S_ISDIR(entry.mode):
                os.mkdir(target)  # noqa: PTH102
                os.chmod(target, entry.mode & 0o777)  # noqa: PTH101
                folders.add(path)
            else:
                os.mkfifo(target)  # in place of a socket too, which nothing listens on
            self._own(target)
            statuses.append(os.lstat(target))
        return statuses

    def _inside(self, path: str, making: bool) -> Path:
        *folders, name = path_parts(path)
        place = self.root
        for each in folders:
            if (place := place / each).is_symlink():
                raise PathError(f"{path}: {each} is a link, and links are not followed")
            if making and not place.exists():
                place.mkdir()
                self._own(os.fsencode(place))
        return place / name

    def _create(self, target: bytes, mode: int, data: bytes, mtime_ns: int) -> os.stat_result:
        descriptor = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        try:
            left = memoryview(data)
            while left:
                left = left[os.write(descriptor, left) :]
            if is_root():
                os.fchown(descriptor, NOBODY, NOBODY)
            os.fchmod(descriptor, mode & 0o777)
            os.utime(descriptor, ns=(mtime_ns, mtime_ns))
            return os.fstat(descriptor)
        finally:
            os.close(descriptor)

    def _own(self, target: bytes) -> None:
        if is_root():
            os.lchown(target, NOBODY, NOBODY)


def remove_tree(path: Path) -> None:
    """Remove a tree with `rm`, which handles any depth of nesting."""
    script = 'rm -rf -- "$0" 2>&- || { chmod -R u+rwx -- "$0"; rm -rf -- "$0"; }'
    subprocess.run(["/bin/sh", "-c", script, path], check=False)


def _content_bytes(status: os.stat_result) -> int:
    return 0 if stat.S_ISDIR(status.st_mode) else status.st_size


def _stamp(status: os.stat_result) -> int:
    """A value that changes when a file does. It uses ctime, which a command cannot forge."""
    if stat.S_ISDIR(status.st_mode):
        return status.st_mode
    return hash((status.st_mode, status.st_ino, status.st_size, status.st_ctime_ns))
