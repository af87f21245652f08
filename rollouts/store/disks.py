"""Keeps a run's journal off network file systems, and detects a full disk."""

import errno
import os
import resource
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from rollouts.base.durable import remove, replacing, sync
from rollouts.base.errors import InputError
from rollouts.store.run_dir import RunDir

RESERVE_BYTES = 2**20
NETWORK_FILE_SYSTEMS = (
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "lustre", "gpfs", "ceph", "beegfs", "wekafs"),
    *("fuse.sshfs", "fuse.glusterfs", "fuse.ceph-fuse", "fuse.s3fs", "fuse.gcsfuse"),
)
_NO_ROOM = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)))


def check_journal_disk(run_dir: RunDir, journal_dir: str | None) -> None:
    path = Path(journal_dir) if journal_dir else run_dir.path
    mounts = [e for e in psutil.disk_partitions(all=True) if path.is_relative_to(e.mountpoint)]
    kind = max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype if mounts else ""
    if kind in NETWORK_FILE_SYSTEMS:
        raise InputError(
            f"{path}: is on a network file system ({kind}), where LMDB can damage the journal. "
            "Keep the journal on a local disk while the run lasts, with "
            "--set store.journal_dir=/local/folder."
        )


@contextmanager
def journal_kept_in(run_dir: RunDir, journal_dir: str | None) -> Iterator[None]:
    """Keeps the journal in `journal_dir` for the block. `run_dir.journal` is always current."""
    if run_dir.journal_link.is_symlink():  # the driver before this one was killed
        _move_journal_back(run_dir)
    if journal_dir is None:
        yield
        return
    local = Path(journal_dir, f"{run_dir.path.name}-{secrets.token_hex(4)}")
    try:
        _copy(run_dir.resting_journal, local)
    except OSError as error:
        raise InputError(f"store.journal_dir: {journal_dir}: {error.strerror}.") from error
    run_dir.journal_link.symlink_to(local)
    sync(run_dir.path)
    try:
        yield
    finally:
        _move_journal_back(run_dir)


def reserve_room(run_dir: RunDir) -> None:
    run_dir.reserve.write_bytes(bytes(RESERVE_BYTES))


def is_out_of_room(error: BaseException, run_dir: RunDir) -> bool:
    """Whether a full disk caused `error`. Libraries wrap ENOSPC, and LMDB may report EIO."""
    if any(text in str(error) for text in _NO_ROOM):
        return True
    data, (limit, _) = run_dir.journal / "data.mdb", resource.getrlimit(resource.RLIMIT_FSIZE)
    if data.exists() and data.stat().st_size == limit:
        return True
    places = [each for each in (run_dir.path, run_dir.journal) if each.exists()]
    return any(shutil.disk_usage(each).free < RESERVE_BYTES // 16 for each in places)


def _move_journal_back(run_dir: RunDir) -> None:
    local = run_dir.journal_link.readlink()
    _copy(local, run_dir.resting_journal)
    remove(run_dir.journal_link)
    sync(run_dir.path)
    remove(local)


def _copy(source: Path, target: Path) -> None:
    with replacing(target / "data.mdb") as partial:
        partial.touch(0o600)
        shutil.copyfile(source / "data.mdb", partial)
    remove(target / "lock.mdb")
