"""Where things lie in a run's directory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rollouts.base.durable import PARTIAL_PATTERN, fingerprint, remove
from rollouts.base.errors import InputError
from rollouts.store.records import StoredFile


@dataclass(frozen=True)
class RunDir:
    path: Path

    @property
    def journal(self) -> Path:
        return self.journal_link if self.journal_link.is_symlink() else self.resting_journal

    @property
    def resting_journal(self) -> Path:
        return self.path / "journal"

    @property
    def journal_link(self) -> Path:
        """A link to the journal on a local disk. While it exists, `resting_journal` is stale."""
        return self.path / "journal.local"

    @property
    def trajectories(self) -> Path:
        return self.path / "trajectories"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def optimizers(self) -> Path:
        return self.path / "optimizer"

    @property
    def bundles(self) -> Path:
        return self.path / "bundles"

    @property
    def kv(self) -> Path:
        return self.path / "kv"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def simulation(self) -> Path:
        """This file exists only in the directory of a simulated run."""
        return self.path / "simulation.json"

    @property
    def simulated_trajectories(self) -> Path:
        return self.path / "simulation.parquet"

    @property
    def demo_config(self) -> Path:
        return self.path / "demo.toml"

    @property
    def demo_graph(self) -> Path:
        return self.path / "graph"

    @property
    def lock(self) -> Path:
        return self.path / ".lock"

    @property
    def reserve(self) -> Path:
        """A file that reserves disk space for recording that the disk is full."""
        return self.path / ".reserve"

    def checkpoint(self, version: int) -> Path:
        return self.checkpoints / f"v{version}"

    def optimizer(self, version: int) -> Path:
        return self.optimizers / f"v{version}"

    def newest_checkpoint(self, version: int) -> Path | None:
        """Returns the newest checkpoint at or before `version`."""
        found = (each for each in _versions(self.checkpoints) if each[0] <= version)
        return max(found, default=(0, None))[1]

    def part(self, number: int) -> Path:
        return self.trajectories / f"part-{number:06d}.parquet"

    def find_journal(self) -> Path:
        if (self.journal / "data.mdb").is_file():
            return self.journal
        if self.journal_link.is_symlink():
            raise InputError(
                f"{self.path}: its journal is in {self.journal_link.readlink()}, on the machine "
                "that runs it or was running it. Use it there, or copy that folder to this one."
            )
        if self.simulation.exists():
            raise InputError(
                f"{self.path}: holds a simulated run, which only `rollover report` reads."
            )
        if self.checkpoints.exists():
            raise InputError(f"{self.path}: has checkpoints, but no {self.journal / 'data.mdb'}.")
        if self.lock.exists():
            raise InputError(
                f"{self.path}: holds no run yet. If its driver was killed, that was before it had "
                "stored anything: give the command that began it again."
            )
        raise InputError(f"{self.path}: holds no run. Name a directory that was a --run-dir.")

    def describe(self, file: Path) -> StoredFile:
        return StoredFile(str(file.relative_to(self.path)), fingerprint(file))

    def describe_version(self, version: int) -> list[StoredFile]:
        folders = (self.checkpoint(version), self.optimizer(version))
        files = (file for folder in folders for file in sorted(folder.rglob("*")))
        return [self.describe(file) for file in files if file.is_file()]

    def check(self, stored: StoredFile) -> Path:
        file = self.path / stored.path
        if not (file.is_file() and fingerprint(file) == stored.fingerprint):
            raise InputError(f"{file}: is missing or damaged. Restore it from a copy.")
        return file

    def prune(
        self, version: int, keep: int | str, is_spared: Callable[[int], bool] = lambda _: False
    ) -> None:
        """Up to `version`, keeps v0, the newest `keep`, the spared and the newest optimizer."""
        found = sorted(each for each in _versions(self.checkpoints) if 0 < each[0] <= version)
        for number, folder in found[:-keep] if isinstance(keep, int) else ():
            if not is_spared(number):
                remove(folder)
        version = found[-1][0] if found else 0
        for number, folder in _versions(self.optimizers):
            if number < version:
                remove(folder)

    def newer_than(self, version: int, parts: int) -> Path | None:
        """Returns a file too new for a crash at this version and part count to explain."""
        later = [folder for number, folder in _versions(self.checkpoints) if number > version + 1]
        return next((each for each in (*later, self.part(parts + 1)) if each.exists()), None)

    def remove_uncommitted(self, version: int, parts: int) -> None:
        for number, folder in [*_versions(self.checkpoints), *_versions(self.optimizers)]:
            if number > version:
                remove(folder)
        for leftover in (self.part(parts), self.kv, self.reserve, *self.partials()):
            remove(leftover)

    def partials(self) -> list[Path]:
        folders = (self.resting_journal, self.trajectories, self.checkpoints, self.optimizers)
        everywhere = (self.path, *folders, self.bundles)
        return [each for folder in everywhere for each in folder.glob(PARTIAL_PATTERN)]

    def remove_unstarted_run(self) -> None:
        """Removes the run's files by name, so that anything else in the directory stays."""
        stored = (self.resting_journal, self.checkpoints, self.bundles, self.reserve)
        for part in (*stored, self.demo_config, self.demo_graph, self.lock):
            remove(part)


def _versions(parent: Path) -> Iterator[tuple[int, Path]]:
    for folder in sorted(parent.glob("v*")):
        if folder.name[1:].isdecimal():
            yield int(folder.name[1:]), folder
