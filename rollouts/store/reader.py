"""Opens a run for reading, during it or after. A view is a consistent snapshot of the store."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import lmdb
import msgspec

from rollouts.base.errors import InputError, RunError
from rollouts.store.database import Database, open_database
from rollouts.store.probe import find_damage
from rollouts.store.records import FORMAT
from rollouts.store.run_dir import RunDir
from rollouts.store.tables import TABLES, View


@contextmanager
def open_run(
    run_dir: RunDir, verify: Sequence[str] = TABLES, claimed: bool = False
) -> Iterator[Database]:
    """The tables in `verify` are checked first. With `claimed`, nothing else may write."""
    journal = run_dir.find_journal()
    locking = not claimed and os.access(journal, os.W_OK)
    try:
        if not (journal / "data.mdb").stat().st_size:
            raise lmdb.CorruptedError("it is empty")
        with open_database(journal, writable=False, locking=locking) as database:
            damage = find_damage(journal, locking, verify) if verify else None
            if not damage:
                _check_format(run_dir, database)
                yield database
                return
    except (lmdb.MemoryError, lmdb.LockError, lmdb.ReadonlyError, lmdb.ReadersFullError) as error:
        raise RunError(f"the journal cannot be opened: {error}") from error
    except (lmdb.Error, msgspec.DecodeError) as error:
        damage = str(error).removeprefix(f"{journal}: ")
    raise InputError(
        f"{journal / 'data.mdb'}: is damaged ({damage}), and has been left as it is. Restore it "
        "from a copy. The checkpoints and the Parquet files can be read without it."
    )


@contextmanager
def read_run(
    run_dir: RunDir, verify: Sequence[str] = TABLES, claimed: bool = False
) -> Iterator[View]:
    with open_run(run_dir, verify, claimed) as database, database.view() as view:
        yield view


def _check_format(run_dir: RunDir, database: Database) -> None:
    if (found := database.format()) > FORMAT:
        raise InputError(
            f"{run_dir.path}: has store format {found}, and this Rollover reads up to {FORMAT}. "
            "Upgrade Rollover."
        )
