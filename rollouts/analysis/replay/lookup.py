"""Finds the one trajectory that a user has named."""

from typing import Any

from rollouts.base.errors import InputError
from rollouts.store.database import Database
from rollouts.store.run_dir import RunDir
from rollouts.store.scan import all_batches


def number_of(name: str, admitted: int, option: str) -> int:
    """Parses a name such as "t12". It does not check that the run has that trajectory."""
    digits = name.removeprefix("t")
    if not (digits.isascii() and digits.isdecimal() and len(digits) < 19):
        raise unknown(name, admitted, option)
    return int(digits)


def unknown(name: str, admitted: int, option: str) -> InputError:
    return InputError(
        f"{option} {name}: the run has no such trajectory. It has {admitted:,}, named t0, t1 and "
        "so on, as in the trajectory_id column."
    )


def find_row(run_dir: RunDir, database: Database, name: str, option: str) -> dict[str, Any]:
    with database.view() as view:
        admitted = view.status().ledger.admitted
    for batch in all_batches(run_dir, database, only={number_of(name, admitted, option)}):
        row: dict[str, Any] = batch.to_pylist()[0]
        return row
    raise unknown(name, admitted, option)
