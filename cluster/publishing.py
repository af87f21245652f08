"""Where engines find each version: in shared memory on the driver's node, or else its checkpoint.

Two places take turns. An update begins only after the loads before it, so no engine can still be
reading the place that it publishes to.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollouts.base.scratch import scratch_folder
from rollouts.base.shared_memory import SharedMemory
from rollouts.config.schema import Config
from rollouts.models.files import PUBLISHED_FILE, copy_model
from rollouts.store.run_dir import RunDir


class Published:
    def __init__(self, config: Config, run_dir: RunDir, scratch: Path) -> None:
        self.is_used = config.train.kind == "embedded" and not config.engine.urls
        """A server that Rollover did not start may be on any machine, so it reads checkpoints."""
        self._is_for_server = config.engine.kind != "embedded"
        self._run_dir, self._scratch = run_dir, scratch
        self._memory: dict[Path, SharedMemory] = {}
        self._versions: dict[Path, int] = {}

    def folder(self, version: int) -> Path:
        place = self._place(version)
        return place if self._versions.get(place) == version else self._run_dir.checkpoint(version)

    @contextmanager
    def writing(self, version: int) -> Iterator[Path]:
        """Yields the file that the trainer is to write."""
        place = self._place(version)
        file = place / ("model.safetensors" if self._is_for_server else PUBLISHED_FILE)
        if place not in self._memory:
            place.mkdir()
            if self._is_for_server:
                copy_model(self._run_dir.checkpoint(0), place, weights=False)
            self._memory[place] = SharedMemory()
            file.symlink_to(self._memory[place].path)
        self._versions.pop(place, None)
        yield file
        self._versions[place] = version

    def _place(self, version: int) -> Path:
        return self._scratch / ("odd" if version % 2 else "even")


@contextmanager
def publishing(config: Config, run_dir: RunDir) -> Iterator[Published]:
    with scratch_folder() as scratch:
        yield Published(config, run_dir, scratch)
