"""Reads a real run for the report. The run may still be going on."""

from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollouts.analysis.report.protocol import Overview, Row, Trace, UpdateSpan
from rollouts.analysis.status import by_source, gated_by_age, read_status, summary
from rollouts.driver.metrics.scalars import detailed_scalars, update_scalars
from rollouts.scheduler.policies import choose_policy
from rollouts.scheduler.state import Phase
from rollouts.store.database import Database
from rollouts.store.run_dir import RunDir
from rollouts.store.scan import all_batches

_COLUMNS = ["trajectory_id", "source", "trained_at", "group_id", "task_id", "reward", "versions"]


class RealRun:
    def __init__(self, run_dir: RunDir, database: Database) -> None:
        self._run_dir, self._database = run_dir, database
        status, updates, timings = read_status(run_dir)
        with database.view() as view:
            config = view.config()
        self._evaluated = {e.name for e in config.tasks if e.eval and not config.is_collecting}
        pauses = not choose_policy(config.schedule).samples_while_training()
        tokenizer = run_dir.checkpoint(0) / "tokenizer.json"
        self.tokenizer = tokenizer if tokenizer.is_file() else None
        self._batched = {number for update in updates for number in update.trajectories}
        steps = [
            UpdateSpan(e.elapsed_s - e.train_s, e.elapsed_s, pauses, e.mean_reward) for e in updates
        ]
        if (pace := status.pace) and pace.outlook.phase is Phase.TRAINING:
            start_s = pace.whole.end_s - pace.phase_s
            if not steps or start_s >= steps[-1].end_s:  # it is under way, or was cut short
                steps.append(UpdateSpan(start_s, pace.whole.end_s, pauses))
        self.overview = Overview(
            is_simulated=False,
            lines=summary(status, updates),
            ledger=status.ledger,
            release_age=config.schedule.overdue_age,
            elapsed_s=status.elapsed_s,
            steps=steps,
            periods=timings.periods,
            evaluations=status.evaluations,
            restarts=timings.setups[1:],
            scalars=[update_scalars(each) | detailed_scalars(each) for each in updates],
            gated_by_age=gated_by_age(updates),
            by_source={name: each.means() for name, each in by_source(status, updates).items()},
            pass_reward=config.curriculum.pass_reward,
        )

    def traces(self) -> Iterator[Trace]:
        for batch in all_batches(self._run_dir, self._database, _COLUMNS):
            columns = [batch[name].to_pylist() for name in _COLUMNS[:-1]]
            for name, source, version, group, task, reward, counts in zip(
                *columns, _counts(batch["versions"]), strict=True
            ):
                number, length = int(name[1:]), sum(count for _, count in counts)
                trained_at = version if number in self._batched else None
                yield Trace(
                    number,
                    source,
                    source in self._evaluated,
                    trained_at,
                    length,
                    counts,
                    group,
                    task,
                    reward,
                )

    def rows(self, numbers: Collection[int], columns: list[str]) -> Iterator[Row]:
        for batch in all_batches(self._run_dir, self._database, columns, numbers):
            yield from batch.to_pylist()


def _counts(versions: pa.ListArray) -> list[list[tuple[int, int]]]:
    """For each row, how many tokens each version sampled."""
    counts: list[list[tuple[int, int]]] = [[] for _ in range(len(versions))]
    flat = pc.list_flatten(versions)
    rows = pc.list_parent_indices(versions).filter(flat.is_valid()).to_numpy().astype(np.int64)
    pairs, sizes = np.unique(rows << 32 | flat.drop_null().to_numpy(), return_counts=True)
    for pair, size in zip(pairs.tolist(), sizes.tolist(), strict=True):
        counts[pair >> 32].append((pair & 0xFFFFFFFF, size))
    return counts
