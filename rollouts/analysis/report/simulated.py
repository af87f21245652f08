"""Reads a saved simulation for the report. It has no text, and its rewards are random."""

from collections.abc import Collection, Iterator
from pathlib import Path

from rollouts.analysis.diagnosis import diagnose
from rollouts.analysis.report.protocol import Overview, Row, Trace, UpdateSpan
from rollouts.analysis.simulate.text import result_lines
from rollouts.simulator.saved import read_saved
from rollouts.store.run_dir import RunDir
from rollouts.store.scan import file_batches

_COLUMNS = ["trajectory_id", "source", "trained_at", "length", "tokens_by_version"]


class SimulatedRun:
    tokenizer: Path | None = None

    def __init__(self, run_dir: RunDir) -> None:
        saved, self._table = read_saved(run_dir), run_dir.simulated_trajectories
        self.overview = Overview(
            is_simulated=True,
            lines=result_lines(saved.result) | diagnose(saved.pace, is_running=False),
            ledger=saved.result.ledger,
            release_age=saved.result.release_age,
            elapsed_s=saved.result.elapsed_s,
            steps=[UpdateSpan(each.start_s, each.end_s, each.pauses) for each in saved.updates],
            periods=saved.periods,
        )

    def traces(self) -> Iterator[Trace]:
        for batch in file_batches(self._table, _COLUMNS):
            columns = (batch[name].to_pylist() for name in _COLUMNS)
            for name, source, trained_at, length, counts in zip(*columns, strict=True):
                yield Trace(int(name[1:]), source, False, trained_at, length, counts)

    def rows(self, numbers: Collection[int], columns: list[str]) -> Iterator[Row]:
        for batch in file_batches(self._table, columns, numbers):
            yield from batch.to_pylist()
