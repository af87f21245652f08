"""Grades a run's finished trajectories again, with another function."""

import asyncio
import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import pyarrow as pa
from msgspec import Struct

from rollouts.config import Config
from rollouts.envs.messages import as_text
from rollouts.replay.graders import GradeError, Grader
from rollouts.runs import read_trajectories
from rollouts.store.export import write_table
from rollouts.store.reader import read_run
from rollouts.store.run_dir import RunDir
from rollouts.user_code import load_function

ROWS_PER_BATCH = 4096
SCHEMA = pa.schema(
    {
        "trajectory_id": pa.string(),
        "task_id": pa.string(),
        "source": pa.string(),
        "raw_reward": pa.float64(),
        "new_reward": pa.float64(),
        "error": pa.string(),
    }
)


class Tally(Struct):
    """Of one source. The sums leave out the failures."""

    graded: int = 0
    changed: int = 0
    old_total: float = 0.0
    new_total: float = 0.0
    failed: int = 0
    first_failure: str = ""

    def line(self) -> str:
        parts = []
        if self.graded:
            old, new = self.old_total / self.graded, self.new_total / self.graded
            parts.append(
                f"mean reward {old:.4g} in the run and {new:.4g} now, over {self.graded:,} "
                f"trajectories, of which {self.changed:,} changed"
            )
        if self.failed:
            parts.append(f"{self.failed:,} could not be graded, the first {self.first_failure}")
        return "; ".join(parts)


def rescore(run_dir: RunDir, function: str, out: Path | None) -> dict[str, Tally]:
    tallies: dict[str, Tally] = {}
    with read_run(run_dir) as view:
        config = view.meta("config", Config)
    with asyncio.Runner() as loop:
        rows = _rows(run_dir, Grader(load_function(function, "--rescore"), config, loop), tallies)
        batches = iter(lambda: list(islice(rows, ROWS_PER_BATCH)), [])
        if out:
            tables = (pa.RecordBatch.from_pylist(batch, SCHEMA) for batch in batches)
            write_table(run_dir, out, SCHEMA, tables)
        else:
            for _ in rows:
                pass
    return tallies


def _rows(
    run_dir: RunDir, grader: Grader, tallies: dict[str, Tally]
) -> Iterator[dict[str, object]]:
    for each in read_trajectories(run_dir.path):
        if each.raw_reward is None:
            continue
        tally, new, error = tallies.setdefault(each.source, Tally()), None, None
        try:
            new = grader.grade(each)
        except GradeError as failure:
            error = as_text(str(failure))
            tally.failed += 1
            tally.first_failure = tally.first_failure or f"{each.trajectory_id}: {error}"
        else:
            tally.graded += 1
            tally.changed += not math.isclose(new, each.raw_reward, abs_tol=1e-12)
            tally.old_total += each.raw_reward
            tally.new_total += new
        values = (each.trajectory_id, each.task_id, each.source, each.raw_reward, new, error)
        yield dict(zip(SCHEMA.names, values, strict=True))
