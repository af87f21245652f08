"""A file of tasks, as an endless sequence."""

import glob
import os
import random
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from rollouts.base.errors import InputError
from rollouts.base.row_keys import lookup
from rollouts.base.seeds import derive_seed
from rollouts.tasks.files.reader import FileRow, read_rows
from rollouts.types.tasks import Task


class TaskFile:
    def __init__(self, tasks: Sequence[Task], seed: int) -> None:
        self.tasks = tasks
        self._seed = seed
        self._epoch = -1
        self._order: list[Task] = []

    def task(self, index: int) -> Task:
        """Each epoch has every task once, in an order that depends only on the seed and epoch."""
        epoch, place = divmod(index, len(self.tasks))
        if epoch != self._epoch:
            shuffler = random.Random(derive_seed(self._seed, epoch))
            self._epoch, self._order = epoch, shuffler.sample(self.tasks, len(self.tasks))
        return self._order[place]


def read_tasks(
    path: Path, header_keys: Collection[str] = (), check: Callable[[FileRow], None] | None = None
) -> list[Task]:
    """Reads a task file, or all that match a pattern. `check` refuses a row with a `ValueError`.

    A task is named by its row's id if that is unique, else by file and line.
    """
    if not (files := matching_files(path)):
        raise InputError(f"{path}: no file matches it. Check the pattern.")
    rows, root = [], os.path.commonpath([each.parent for each in files])
    for file in files:
        label = file.relative_to(root)
        for place, row in enumerate(read_rows(file, header_keys), 1):
            try:
                if check:
                    check(row)
                rows.append((_id_of(row), f"{label}:{row.number}", f"{label}#{place}", row.text))
            except ValueError as error:
                raise InputError(f"{row.place}: {error}.") from error
    if not rows:
        raise InputError(f"{path}: holds no tasks.")
    uses, lines = Counter(row[0] for row in rows), Counter(row[1] for row in rows)
    return [
        Task(name if name and uses[name] == 1 else line if lines[line] == 1 else place, text)
        for name, line, place, text in rows
    ]


def matching_files(path: Path) -> list[Path]:
    """The part of a path that exists is no pattern, whatever characters it has."""
    fixed = next(each for each in (path, *path.parents) if os.path.lexists(each))
    if not re.search(r"[*?\[]", pattern := str(path.relative_to(fixed))):
        return [path]
    found = (fixed / each for each in glob.iglob(pattern, root_dir=fixed, recursive=True))  # noqa: PTH207
    return sorted(filter(Path.is_file, found))


def _id_of(row: FileRow) -> str:
    ids = (
        row.value[key] if key in row.value else lookup(row.value, key) for key in ("id", "task_id")
    )
    name = next((each for each in ids if each is not None), "")
    return str(name).encode(errors="backslashreplace").decode()
