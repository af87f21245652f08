"""The file that `rollover synth` writes, with its bundles in a folder beside it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Protocol

from msgspec import Struct

from rollouts.analysis.progress import Progress
from rollouts.base.durable import replacing
from rollouts.base.errors import InputError
from rollouts.tasks.bundles import bundles_beside, write_bundle


class OutputRequest(Protocol):
    @property
    def out(self) -> Path: ...

    @property
    def tasks(self) -> int: ...


class Written(Struct):
    asked: int
    tasks: dict[str, int]
    multi_hop: int
    rejections: dict[str, dict[str, int]]
    """The number of rejected drafts, by task type and gate."""
    ran_out: list[str]
    """The parts of the mix that ran out of distinct tasks."""
    notices: list[str]
    model: dict[str, int]
    policy: dict[str, int] = {}


class Output:
    def __init__(self, asked: OutputRequest, file: BinaryIO, progress: Progress) -> None:
        self.tasks: Counter[str] = Counter()
        """The number of tasks written, by type."""
        self._asked, self._file, self._progress = asked, file, progress

    @property
    def has_room(self) -> bool:
        return self.tasks.total() < self._asked.tasks

    def add(self, kind: str, row: bytes, bundle: bytes) -> None:
        asked, tasks, progress = self._asked, self.tasks, self._progress
        write_bundle(bundles_beside(asked.out), bundle)
        self._file.write(row + b"\n")
        tasks[kind] += 1
        progress.count("writing tasks", tasks.total(), asked.tasks)


@contextmanager
def writing(asked: OutputRequest, progress: Progress) -> Iterator[Output]:
    """The file appears only if the block succeeds."""
    try:
        with replacing(asked.out) as partial, partial.open("wb") as file:
            yield Output(asked, file, progress)
    except OSError as error:
        raise InputError(f"{error.filename or asked.out}: {error.strerror}.") from error
