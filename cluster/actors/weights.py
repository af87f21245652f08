"""The actor that holds a node's copy of the published weights, for all the engines there."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from rollouts.base.scratch import scratch_folder
from rollouts.base.shared_memory import SharedMemory


class WeightsActor:
    """Each buffer is a folder of links to shared memory.

    A file keeps its memory from version to version, so that engines can leave it pinned.
    """

    def __init__(self) -> None:
        self._resources = ExitStack()
        self._folder = self._resources.enter_context(scratch_folder())
        self._memory: dict[Path, SharedMemory] = {}

    def begin(self, buffer: str, names: Sequence[str], sizes: Sequence[int]) -> Path:
        """Gives the buffer exactly these files, to be filled by `write`. Returns its folder."""
        folder = self._folder / buffer
        folder.mkdir(exist_ok=True)
        for file in [each for each in folder.iterdir() if each.name not in names]:
            file.unlink()
            del self._memory[file]
        for file, size in zip((folder / each for each in names), sizes, strict=True):
            if file not in self._memory:
                self._memory[file] = SharedMemory()
                file.symlink_to(self._memory[file].path)
            with file.open("r+b") as opened:
                opened.truncate(size)
        return folder

    def write(
        self, buffer: str, name: str, offset: int, chunk: bytes, passes_on: bool
    ) -> tuple[int, bytes]:
        """Returns the chunk's size and, for the next node to take from this one, the chunk."""
        with (self._folder / buffer / name).open("r+b") as file:
            file.seek(offset)
            return file.write(chunk), chunk if passes_on else b""
