"""Temporary folders that do not pile up when their processes are killed."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rollouts.durable import remove

_PREFIX = "rollover-"
_MARK = ".scratch"


@contextmanager
def scratch_folder(parent: str | None = None) -> Iterator[Path]:
    """Each is locked while it is in use, so the next one to be made can remove the abandoned."""
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    try:
        with (folder / "new").open("x") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            (folder / "new").rename(folder / _MARK)  # only now, or it would look abandoned
            _sweep(folder.parent)
            yield folder
    finally:
        remove(folder)


def _sweep(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError), (folder / _MARK).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if folder.lstat().st_uid == os.getuid():
                remove(folder)
