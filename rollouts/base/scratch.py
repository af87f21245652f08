"""Temporary folders that do not pile up when their processes are killed."""

import fcntl
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rollouts.base.durable import remove

_PREFIX = "rollover-"
_MARK = ".scratch"


@contextmanager
def scratch_folder(parent: str | None = None, name: str | None = None) -> Iterator[Path]:
    """Yields a temporary folder. It is locked while in use, so abandoned ones can be removed.

    A folder with a `name` has the same path each time, unless that path is taken.
    """
    folder = _named(Path(parent or tempfile.gettempdir(), f"{_PREFIX}{name}")) if name else None
    folder = folder or Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    try:
        with (folder / "new").open("x") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            (folder / "new").rename(folder / _MARK)  # only now, or it would look abandoned
            for other in () if name else folder.parent.glob(f"{_PREFIX}*"):
                _remove_if_abandoned(other)
            yield folder
    finally:
        remove(folder)


@contextmanager
def removed_at_death(folder: Path) -> Iterator[Path]:
    """Has the folder removed when the block ends or this process does, even if it is killed.

    The remover is no child of ours and inherits nothing, so that what kills our children spares it.
    """
    script = 'exec 3<&0; (read _ <&3; rm -rf -- "$0") &'
    with subprocess.Popen(
        ["/bin/sh", "-c", script, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={"PATH": os.defpath},
        start_new_session=True,
    ) as starter:
        starter.wait()
        yield folder


def _named(folder: Path) -> Path | None:
    _remove_if_abandoned(folder)
    with suppress(FileExistsError):
        folder.mkdir(0o700)
        return folder
    return None


def _remove_if_abandoned(folder: Path) -> None:
    with suppress(OSError), (folder / _MARK).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        if folder.lstat().st_uid == os.getuid():
            remove(folder)
