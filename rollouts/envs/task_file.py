"""A JSONL file of tasks, as an endless sequence. A bad row is an error, never skipped."""

import json
import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rollouts.envs.protocol import Task
from rollouts.errors import InputError
from rollouts.seeds import derive_seed
from rollouts.text_file import json_lines

_FORMAT = "A task file is JSONL: one JSON object on each line."


class TaskFile:
    def __init__(self, tasks: Sequence[Task], seed: int) -> None:
        self.tasks = tasks
        self._seed = seed
        self._epoch = -1
        self._order: list[Task] = []

    def task(self, index: int) -> Task:
        """Each pass over the file has every task once, in an order that only the seed decides."""
        epoch, place = divmod(index, len(self.tasks))
        if epoch != self._epoch:
            shuffler = random.Random(derive_seed(self._seed, epoch))
            self._epoch, self._order = epoch, shuffler.sample(self.tasks, len(self.tasks))
        return self._order[place]


def read_tasks(path: Path) -> list[Task]:
    """A task is named by its row's `id` where no other row has it, and else by file and line."""
    if path.suffix.lower() in (".parquet", ".gz", ".csv", ".tsv"):
        raise InputError(f"{path}: {path.suffix} files cannot be read. {_FORMAT}")
    rows = json_lines(path)
    if not rows:
        raise InputError(f"{path}: holds no tasks. {_FORMAT}")
    ids = {number: _id_of(row, f"{path}, line {number}") for number, row in rows.items()}
    uses = Counter(ids.values())
    return [
        Task(name if name and uses[name] == 1 else f"{path.name}:{number}", rows[number])
        for number, name in ids.items()
    ]


def first_shared(some: Sequence[Task], others: Sequence[Task]) -> Task | None:
    """The first of `some` whose row is among `others`, whatever its `id` and its keys' order."""

    def content(task: Task) -> str:
        row = json.loads(task.row)
        if len(row) > 1:
            row.pop("id", None)
        return json.dumps(row, sort_keys=True)

    known = set(map(content, others))
    return next((task for task in some if content(task) in known), None)


def _id_of(line: str, place: str) -> str:
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        near = line[max(0, error.pos - 20) : error.pos + 20]
        problem = f"column {error.colno}: {error.msg}, near {near!r}"
        raise InputError(f"{place}, {problem}. {_FORMAT}") from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{place}: is nested too deeply, or has too long a number.") from error
    if not isinstance(row, dict):
        raise InputError(f"{place}: is a JSON {type(row).__name__}, not an object. {_FORMAT}")
    name = row.get("id")
    return "" if name is None else str(name).encode(errors="backslashreplace").decode()
