"""Grades a run's finished trajectories again, with another function."""

import asyncio
import math
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import pyarrow as pa
from msgspec import Struct

from rollouts.analysis.replay.graders import GradeError, Rescorer
from rollouts.base.user_code import load_function
from rollouts.store.export import write_table
from rollouts.store.reader import open_run, read_run
from rollouts.store.run_dir import RunDir
from rollouts.store.scan import all_batches
from rollouts.store.trajectories import read_trajectories
from rollouts.types.messages import as_text
from rollouts.types.trajectory import Trajectory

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


class RescoreCounts(Struct):
    """The totals for one source. The sums leave out trajectories that could not be graded."""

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


def rescore(run_dir: RunDir, function: str, out: Path | None) -> dict[str, RescoreCounts]:
    tallies: dict[str, RescoreCounts] = {}
    with read_run(run_dir) as view:
        config = view.config()
    with asyncio.Runner() as loop:
        rows = _rows(
            run_dir,
            Rescorer(load_function(function, "--rescore"), config, run_dir.checkpoint(0), loop),
            tallies,
        )
        batches = iter(lambda: list(islice(rows, ROWS_PER_BATCH)), [])
        if out:
            tables = (pa.RecordBatch.from_pylist(batch, SCHEMA) for batch in batches)
            write_table(run_dir, out, SCHEMA, tables)
        else:
            for _ in rows:
                pass
    return tallies


def _rows(
    run_dir: RunDir, grader: Rescorer, tallies: dict[str, RescoreCounts]
) -> Iterator[dict[str, object]]:
    for each, new, error in _graded(run_dir, grader):
        assert each.raw_reward is not None
        tally = tallies.setdefault(each.source, RescoreCounts())
        if new is None:
            tally.failed += 1
            tally.first_failure = tally.first_failure or f"{each.trajectory_id}: {error}"
        else:
            tally.graded += 1
            tally.changed += not math.isclose(new, each.raw_reward, abs_tol=1e-12)
            tally.old_total += each.raw_reward
            tally.new_total += new
        values = (each.trajectory_id, each.task_id, each.source, each.raw_reward, new, error)
        yield dict(zip(SCHEMA.names, values, strict=True))


def _graded(
    run_dir: RunDir, grader: Rescorer
) -> Iterator[tuple[Trajectory, float | None, str | None]]:
    """Yields each trajectory with its new reward, or with the reason that it has none."""
    for batch in _batches(run_dir, grader.takes_batches):
        rewards: list[float | None]
        try:
            rewards, error = grader.grade(batch), "the function returned None, not a finite number"
        except GradeError as failure:
            rewards, error = [None] * len(batch), as_text(str(failure))
        for each, reward in zip(batch, rewards, strict=True):
            yield each, reward, error if reward is None else None


def _batches(run_dir: RunDir, by_group: bool) -> Iterator[list[Trajectory]]:
    """Yields rewarded trajectories, singly or by group. A group is held only until it is whole."""
    sizes: Counter[str] = Counter()
    if by_group:
        with open_run(run_dir) as database:
            for batch in all_batches(run_dir, database, ["group_id"]):
                sizes.update(batch["group_id"].to_pylist())
    groups: dict[str, list[Trajectory]] = {}
    for each in read_trajectories(run_dir.path):
        if each.raw_reward is not None:
            groups.setdefault(each.group_id, []).append(each)
        sizes[each.group_id] -= 1
        if sizes[each.group_id] <= 0:
            del sizes[each.group_id]
            yield from filter(None, [groups.pop(each.group_id, None)])
    yield from groups.values()
