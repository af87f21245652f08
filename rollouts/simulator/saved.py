"""A simulated run in a directory: its figures as JSON, and a Parquet table of its trajectories."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import Struct

from rollouts.base.durable import replacing
from rollouts.base.errors import InputError
from rollouts.scheduler.ledger import Outcome
from rollouts.simulator.engine import Sequence
from rollouts.simulator.score import SimulationResult
from rollouts.store.pace import Pace, Period, Span
from rollouts.store.rows import TIMELINE
from rollouts.store.run_dir import RunDir

FORMAT = 1
ROWS_PER_GROUP = 2048
SCHEMA = pa.schema(
    {
        **dict.fromkeys(("trajectory_id", "group_id", "task_id", "source", "outcome"), pa.string()),
        "trained_at": pa.int64(),
        "length": pa.int64(),
        "tokens_by_version": pa.map_(pa.int32(), pa.int64()),
        "timeline": TIMELINE,
    }
)


class Update(Struct):
    start_s: float
    end_s: float
    pauses: bool


class SavedSimulation(Struct, frozen=True):
    format: int
    result: SimulationResult
    updates: list[Update]
    periods: list[Period]
    pace: Pace


class SimulationWriter:
    def __init__(self, writer: pq.ParquetWriter, sources: list[str]) -> None:
        self.ending: tuple[list[Update], list[Period], Pace]
        self._writer, self._sources = writer, sources
        self._rows: list[dict[str, Any]] = []

    def add(
        self, sequence: Sequence, outcome: Outcome, trained_at: int | None, timeline: list[Span]
    ) -> None:
        row = {
            "trajectory_id": f"t{sequence.id}",
            "group_id": f"g{sequence.group}",
            "task_id": str(sequence.episode.group),
            "source": self._sources[sequence.source],
            "outcome": outcome.value,
            "trained_at": trained_at,
            "length": sequence.episode.sampled_tokens,
            "tokens_by_version": list(sequence.by_version.items()),
            "timeline": msgspec.to_builtins(timeline),
        }
        self._rows.append(row)
        if len(self._rows) == ROWS_PER_GROUP:
            self._flush()

    def end(self, updates: list[Update], periods: list[Period], pace: Pace) -> None:
        self._flush()
        self.ending = (updates, periods, pace)

    def _flush(self) -> None:
        if self._rows:
            self._writer.write_batch(pa.RecordBatch.from_pylist(self._rows, SCHEMA))
        self._rows = []


def require_empty_dir(path: Path) -> None:
    """Called before the simulation, so that a long one does not end with nowhere to be saved."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"--run-dir {path}: is not empty. Name a new or empty directory.")


def save(
    path: Path, sources: list[str], run: Callable[[SimulationWriter], SimulationResult]
) -> SimulationResult:
    """Runs a simulation and saves it. The JSON file is written last, and marks it as complete."""
    run_dir = RunDir(path)
    try:
        with _table(run_dir) as writer:
            result = run(simulation_writer := SimulationWriter(writer, sources))
        with replacing(run_dir.simulation) as partial:
            partial.write_bytes(
                msgspec.json.encode(SavedSimulation(FORMAT, result, *simulation_writer.ending))
            )
    except OSError as error:
        raise InputError(f"--run-dir {path}: cannot be written ({error.strerror}).") from error
    return result


def read_saved(run_dir: RunDir) -> SavedSimulation:
    try:
        figures = msgspec.json.decode(run_dir.simulation.read_bytes(), type=dict[str, Any])
        if figures.get("format", FORMAT) != FORMAT:
            raise InputError(f"{run_dir.simulation}: has a newer format. Upgrade Rollover.")
        return msgspec.convert(figures, SavedSimulation)
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"{run_dir.simulation}: is damaged ({error}). Simulate again.") from error


@contextmanager
def _table(run_dir: RunDir) -> Iterator[pq.ParquetWriter]:
    with (
        replacing(run_dir.simulated_trajectories) as partial,
        pq.ParquetWriter(partial, SCHEMA, compression="zstd", write_page_checksum=True) as writer,
    ):
        yield writer
