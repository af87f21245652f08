"""The actor that holds a node's copy of the published weights, for all the engines there."""

import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from rollouts.base.errors import RunError
from rollouts.base.scratch import removed_at_death, scratch_folder
from rollouts.base.shared_memory import SharedMemory

SHARED_FOLDER = "/dev/shm"


class WeightsActor:
    """Each buffer is a folder of links to shared memory.

    A file keeps its memory from version to version, so that engines can leave it pinned.
    """

    def __init__(self) -> None:
        self._resources = ExitStack()
        self._folder = self._new_folder()
        self._memory: dict[Path, SharedMemory] = {}

    def file(self, buffer: str, name: str) -> Path:
        """A file of the buffer, which is empty if it is new. A trainer's rank may write it."""
        file = self._folder / buffer / name
        file.parent.mkdir(exist_ok=True)
        if not file.exists():
            self._create(file)
        return file

    def begin(self, buffer: str, names: Sequence[str], sizes: Sequence[int]) -> Path:
        """Gives the buffer exactly these files, to be filled by `write`. Returns its folder."""
        folder = self._folder / buffer
        for file in [each for each in folder.glob("*") if each.name not in names]:
            file.unlink()
            self._memory.pop(file, None)
        for name, size in zip(names, sizes, strict=True):
            os.truncate(self.file(buffer, name), size)
        return folder

    def write(
        self, buffer: str, name: str, offset: int, chunk: bytes, passes_on: bool
    ) -> tuple[int, bytes]:
        """Returns the chunk's size and, for the next node to take from this one, the chunk."""
        with (self._folder / buffer / name).open("r+b") as file:
            file.seek(offset)
            return file.write(chunk), chunk if passes_on else b""

    def _new_folder(self) -> Path:
        return self._resources.enter_context(scratch_folder())

    def _create(self, file: Path) -> None:
        self._memory[file] = SharedMemory()
        file.symlink_to(self._memory[file].path)


class ServerWeightsActor(WeightsActor):
    """For attached servers. Its files are in `/dev/shm`, which a container can share."""

    def room(self) -> int:
        return shutil.disk_usage(SHARED_FOLDER).free

    def begin(self, buffer: str, names: Sequence[str], sizes: Sequence[int]) -> Path:
        folder = super().begin(buffer, names, sizes)
        if sum(sizes) > self.room() + sum(512 * e.stat().st_blocks for e in folder.iterdir()):
            raise RunError(f"{SHARED_FOLDER} has no room for a server's weights. Make some.")
        return folder

    def _new_folder(self) -> Path:
        folder = self._resources.enter_context(scratch_folder(SHARED_FOLDER))
        return self._resources.enter_context(removed_at_death(folder))

    def _create(self, file: Path) -> None:
        file.touch()
