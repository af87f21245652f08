"""Streams a run's trajectories and batches as typed records."""

from collections.abc import Collection, Iterator, Sequence
from os import PathLike
from pathlib import Path

from rollouts.base.errors import InputError
from rollouts.store.database import Database
from rollouts.store.reader import open_run, read_run
from rollouts.store.records import UpdateRecord
from rollouts.store.rows import decoded
from rollouts.store.run_dir import RunDir
from rollouts.store.scan import all_batches
from rollouts.types.trajectory import Batch, Trajectory


def read_trajectories(run_dir: str | PathLike[str]) -> Iterator[Trajectory]:
    """Every trajectory once, pending ones too. Raises `InputError` if the run cannot be read."""
    place = RunDir(Path(run_dir))
    with open_run(place) as database:
        yield from _trajectories(place, database)


def read_batches(run_dir: str | PathLike[str]) -> Iterator[Batch]:
    """Yields, in order, the batch of each update that was committed when reading began."""
    place = RunDir(Path(run_dir))
    with read_run(place) as view:
        updates = view.updates()
    yield from batches_of(place, updates)


def batches_of(run_dir: RunDir, updates: Sequence[UpdateRecord]) -> Iterator[Batch]:
    with open_run(run_dir, verify=()) as database:
        wanted = {number for update in updates for number in update.trajectories}
        stream = _trajectories(run_dir, database, wanted)
        early: dict[str, Trajectory] = {}  # files follow the updates, so few come before their turn
        for update in updates:
            names = [f"t{number}" for number in update.trajectories]
            for name in names:
                while name not in early:
                    if (found := next(stream, None)) is None:
                        raise InputError(f"{run_dir.path}: {name} was trained, but is not stored.")
                    early[found.trajectory_id] = found
            yield Batch(
                version=update.version - 1,
                trajectories=[early.pop(name) for name in names],
                sampled_tokens=update.sampled_tokens,
            )


def _trajectories(
    run_dir: RunDir, database: Database, only: Collection[int] | None = None
) -> Iterator[Trajectory]:
    for batch in all_batches(run_dir, database, list(Trajectory.__struct_fields__), only):
        for row in batch.to_pylist():
            yield Trajectory(**decoded(row))
