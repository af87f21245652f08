"""The files that an environment's class may need on another machine."""

import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from rollouts.base.user_code import import_root

MAX_FOLDERS = 2_000
MAX_DATA_FILES_IN_A_FOLDER = 1_000
MAX_DATA_FILE_BYTES = 10 * 2**20
MAX_BYTES = 100 * 2**20
_FOREIGN = ("pyvenv.cfg", "conda-meta", "journal/data.mdb")
"""Paths that mark a folder as a Python installation or a run, which is not searched."""


def code_files(file: Path) -> Iterator[Path]:
    """Yields the Python files and small data files under `import_root(file)`, nearest first."""
    root = import_root(file)
    own = [folder for folder in file.parents if folder.is_relative_to(root)]
    folders, size = deque(own), 0
    for _ in range(MAX_FOLDERS):
        if not folders:
            return
        paths = [e for e in sorted(folders.popleft().glob("[!.]*")) if os.access(e, os.R_OK)]
        folders.extend(each for each in paths if each not in own and _is_searched(each))
        files = list(filter(Path.is_file, paths))
        yield from (each for each in files if each.suffix == ".py")
        for data in [each for each in files if each.suffix != ".py"][:MAX_DATA_FILES_IN_A_FOLDER]:
            if (data_bytes := data.stat().st_size) <= min(MAX_DATA_FILE_BYTES, MAX_BYTES - size):
                size += data_bytes
                yield data


def _is_searched(path: Path) -> bool:
    is_plain = path.is_dir() and path.name != "__pycache__"
    return is_plain and not any(os.access(path / mark, os.F_OK) for mark in _FOREIGN)
