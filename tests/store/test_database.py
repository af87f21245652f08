"""LMDB's own hazards: a full map, dead readers, a second open, a network disk, and damage."""

import asyncio
import random
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from rollouts.base.errors import InputError
from rollouts.base.scratch import scratch_folder
from rollouts.driver.preparation import prepare_resumption
from rollouts.runs import read_trajectories
from rollouts.store import database
from rollouts.store.disks import check_journal_disk, journal_kept_in
from rollouts.store.reader import read_run
from rollouts.store.tables import key
from rollouts.store.writer import write_run
from tests.project import contents
from tests.store.feeding import tampering

SMALL_MAP = 2**20
READER = f"""
import sys
from contextlib import ExitStack
from pathlib import Path
from rollouts.store import database

database.HEADROOM_BYTES = {SMALL_MAP}
with database.open_database(Path(sys.argv[1]), writable=False) as opened, ExitStack() as held:
    for _ in range(int(sys.argv[2])):
        view = held.enter_context(opened.view())
    print(view.count("tasks"), flush=True)
    input()
    print(view.count("tasks"), flush=True)
    held.close()
    with opened.view() as view:
        print(len(view.tasks(0)))
"""


def start_reader(run_dir, transactions):
    command = [sys.executable, "-c", READER, run_dir.journal, str(transactions)]
    reader = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert reader.stdout.readline() == "0\n"
    return reader


def test_a_map_that_fills_grows_while_another_process_reads_on(run_dir, monkeypatch):
    monkeypatch.setattr(database, "HEADROOM_BYTES", SMALL_MAP)
    reader = start_reader(run_dir, 1)
    with write_run(run_dir) as store:
        for number in range(50):
            with store.edit() as edit:
                edit.put("tasks", key(0, number), {"id": "", "row": "x" * (SMALL_MAP // 5)})
    assert reader.communicate("\n")[0].split() == ["0", "50"]


def test_the_slots_of_killed_readers_are_reclaimed(run_dir):
    with write_run(run_dir) as store:  # open throughout, or LMDB would clear its table anyway
        for _ in range(2):
            reader = start_reader(run_dir, database.MAX_READERS - 1)
            reader.kill()
            reader.communicate()
            with store.view(), store.view() as view:
                assert view.status().version == 3


def test_a_store_can_be_opened_again_in_the_process_that_has_it_open(run_dir):
    with write_run(run_dir) as store:
        first, second = read_trajectories(run_dir.path), read_trajectories(run_dir.path)
        pairs = list(zip(first, second, strict=True))
        with store.edit() as edit:
            assert len(pairs) == edit.status().ledger.admitted
    assert all(one == other for one, other in pairs)


def test_a_reader_sees_each_trajectory_once_while_they_move_to_parquet(run_dir):
    with write_run(run_dir) as store:
        stream = read_trajectories(run_dir.path)
        names = [next(stream).trajectory_id]
        asyncio.run(store.archive())
        names += [each.trajectory_id for each in stream]
        with store.view() as view:
            assert sorted(names) == sorted(f"t{n}" for n in range(view.status().ledger.admitted))


def test_a_network_disk_is_refused_unless_the_journal_is_kept_off_it(run_dir, monkeypatch):
    """The mount table is a stand-in."""
    mounts = {"/": "ext4", str(run_dir.path): "nfs4", f"{run_dir.path}/local": "xfs"}
    table = [SimpleNamespace(mountpoint=path, fstype=kind) for path, kind in mounts.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: table)
    for journal_dir in (None, f"{run_dir.path}/localish"):
        with pytest.raises(InputError, match=r"\(nfs4\).*store.journal_dir"):
            check_journal_disk(run_dir, journal_dir)
    check_journal_disk(run_dir, f"{run_dir.path}/local")


def test_a_journal_on_a_local_disk_comes_back_even_after_a_kill(run_dir, tmp_path_factory):
    local = tmp_path_factory.mktemp("local")
    killed = journal_kept_in(run_dir, str(local))
    killed.__enter__()
    with tampering(run_dir) as edit:
        edit.put("meta", b"note", 1)
    local.rename(local.with_name("elsewhere"))
    with pytest.raises(InputError, match="on the machine that"):
        list(read_trajectories(run_dir.path))
    local.with_name("elsewhere").rename(local)
    with journal_kept_in(run_dir, None), read_run(run_dir) as view:
        assert view.meta("note", int) == 1
    assert run_dir.journal == run_dir.resting_journal and not list(local.iterdir())
    with pytest.raises(FileNotFoundError):
        killed.__exit__(None, None, None)


def test_an_overwritten_journal_is_refused_and_untouched_or_else_reads_the_same(run_dir):
    data, rng, refused = run_dir.journal / "data.mdb", random.Random(0), 0
    sound, rows = data.read_bytes(), list(read_trajectories(run_dir.path))
    for page in rng.sample(range(2, len(sound) // 4096), 12):
        start = 4096 * page + rng.choice([0, 16, 4000])
        data.write_bytes(sound[:start] + rng.randbytes(64) + sound[start + 64 :])
        try:
            assert list(read_trajectories(run_dir.path)) == rows  # the bytes were not in use
        except InputError:
            before, refused = contents(run_dir.path), refused + 1
            with pytest.raises(InputError, match=r"data\.mdb: is damaged"):
                prepare_resumption(run_dir, [])
            assert contents(run_dir.path) == before
    assert refused


def test_a_newer_store_is_not_resumed_and_not_touched(run_dir):
    with tampering(run_dir) as edit:
        edit.put("meta", b"format", 3)
    before = contents(run_dir.path)
    with pytest.raises(InputError, match=r"format 3.*Upgrade"):
        prepare_resumption(run_dir, [])
    assert contents(run_dir.path) == before


def test_only_an_abandoned_scratch_folder_is_swept(tmp_path):
    (tmp_path / "rollover-mine").mkdir()
    (tmp_path / "rollover-abandoned").mkdir()
    (tmp_path / "rollover-abandoned/.scratch").touch()
    with scratch_folder(tmp_path) as one, scratch_folder(tmp_path) as other:
        assert set(tmp_path.iterdir()) == {one, other, tmp_path / "rollover-mine"}
