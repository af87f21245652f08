"""Finds the one trajectory that a user has named."""

from typing import Any

from rollouts.errors import InputError
from rollouts.store.database import Database
from rollouts.store.run_dir import RunDir
from rollouts.store.scan import all_batches


def find_row(run_dir: RunDir, database: Database, name: str, option: str) -> dict[str, Any]:
    wanted, count = f"t{name.removeprefix('t')}", 0
    for batch in all_batches(run_dir, database):
        names = batch["trajectory_id"].to_pylist()
        if wanted in names:
            row: dict[str, Any] = batch.slice(names.index(wanted), 1).to_pylist()[0]
            return row
        count += len(names)
    raise InputError(
        f"{option} {name}: the run has no such trajectory. It has {count:,}, named t0, t1 and so "
        "on, as in the trajectory_id column."
    )
