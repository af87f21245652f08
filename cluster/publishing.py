"""Where engines find each version: in shared memory on the driver's node, or else its checkpoint.

Versions alternate between two buffers. An update begins only after all earlier loads have ended, so
no engine can still be reading the buffer that it overwrites.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollouts.base.scratch import scratch_folder
from rollouts.base.shared_memory import SharedMemory
from rollouts.config.schema import Config
from rollouts.models.files import ADAPTER_FILE, PUBLISHED_FILE, copy_model
from rollouts.store.run_dir import RunDir

_MODEL_FILE = "model.safetensors"


class Published:
    def __init__(self, config: Config, run_dir: RunDir, scratch: Path) -> None:
        self.is_used = config.train.kind == "embedded"
        """False for a user's trainer, and once an attached server has proved to need the disk."""
        self._file_name = PUBLISHED_FILE if config.engine.kind == "embedded" else _MODEL_FILE
        if config.train.lora_rank:
            self._file_name = ADAPTER_FILE
        self._run_dir, self._scratch = run_dir, scratch
        self._memory: dict[Path, SharedMemory] = {}
        self._versions: dict[Path, int] = {}

    def folder(self, version: int) -> Path:
        if self.is_used and self._versions.get(path := self._buffer(version)) == version:
            return path
        return self._run_dir.checkpoint(version)

    @contextmanager
    def writing(self, version: int) -> Iterator[Path]:
        """Yields the file that the trainer is to write."""
        buffer = self._buffer(version)
        file = buffer / self._file_name
        if buffer not in self._memory:
            buffer.mkdir()
            if self._file_name == _MODEL_FILE:
                copy_model(self._run_dir.checkpoint(0), buffer, weights=False)
            self._memory[buffer] = SharedMemory()
            file.symlink_to(self._memory[buffer].path)
        self._versions.pop(buffer, None)
        yield file
        self._versions[buffer] = version

    def _buffer(self, version: int) -> Path:
        return self._scratch / ("odd" if version % 2 else "even")


@contextmanager
def publishing(config: Config, run_dir: RunDir) -> Iterator[Published]:
    with scratch_folder() as scratch:
        yield Published(config, run_dir, scratch)
