import os
import subprocess

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rollouts.base.shared_memory import map_file
from rollouts.inference.kv.external import TieredPool

ME = os.getpid()


def opened(host_bytes, disk_bytes, folder):
    pool = TieredPool(host_bytes, disk_bytes, folder)
    pool.open(10, 2**30)
    return pool


def write(pool, names):
    pool.write({name.encode(): np.full(10, ord(name), np.uint8) for name in names})


def read(pool, names):
    found = pool.read([name.encode() for name in names], None)
    return [None if each is None else each.tobytes() for each in found]


def test_entries_move_from_memory_to_disk_and_then_out_within_both_limits(tmp_path):
    pool = opened(host_bytes=20, disk_bytes=20, folder=tmp_path)
    write(pool, "abcde")
    assert read(pool, "abcde") == [None, b"b" * 10, b"c" * 10, b"d" * 10, b"e" * 10]
    assert sorted(path.read_bytes() for path in tmp_path.iterdir()) == [b"b" * 10, b"c" * 10]


def test_a_damaged_or_missing_file_is_a_miss(tmp_path):
    pool = opened(host_bytes=0, disk_bytes=100, folder=tmp_path)
    write(pool, "abc")
    (tmp_path / b"a".hex()).write_bytes(b"x" * 10)
    (tmp_path / b"b".hex()).unlink()
    assert read(pool, "abc") == [None, None, b"c" * 10]


def test_discarding_frees_room_in_both_tiers(tmp_path):
    pool = opened(host_bytes=10, disk_bytes=10, folder=tmp_path)
    write(pool, "ab")
    pool.discard([b"a", b"b"])
    write(pool, "c")
    assert read(pool, "abc") == [None, None, b"c" * 10]
    assert not list(tmp_path.iterdir())


def test_a_borrowed_slot_keeps_its_bytes_until_it_is_given_back(tmp_path):
    pool = opened(20, 0, tmp_path)
    memory = map_file(pool.open(10, 2**30))
    [slot] = pool.reserve(1, ME, spills=False)
    memory[10 * slot : 10 * slot + 10] = b"a" * 10
    assert not pool.holds([b"a"])
    pool.give_back([slot], {b"a": slot}, ME)
    assert pool.read([b"a"], ME) == [slot]
    pool.discard([b"a"])
    write(pool, "bcd")
    assert (memory[10 * slot : 10 * slot + 10], read(pool, "cd")) == (b"a" * 10, [None, b"d" * 10])
    pool.give_back([slot], {}, ME)
    assert len(pool.reserve(3, ME, spills=False)) == 2


def test_the_slots_of_a_dead_engine_come_back(tmp_path):
    pool = opened(20, 0, tmp_path)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as engine:
        assert len(pool.reserve(2, engine.pid, spills=False)) == 2
        assert pool.reserve(2, ME, spills=False) == []
    assert len(pool.reserve(2, ME, spills=False)) == 2


KEYS = [bytes([number]) for number in range(6)]
MOVES = st.tuples(
    st.sampled_from(["write", "read", "discard"]),
    st.sampled_from(KEYS),
    st.binary(min_size=10, max_size=10),
)


@given(moves=st.lists(MOVES), host_bytes=st.integers(0, 30), disk_bytes=st.integers(0, 30))
def test_the_byte_counts_are_those_of_what_can_be_read(
    tmp_path_factory, moves, host_bytes, disk_bytes
):
    folder = tmp_path_factory.mktemp("kv")
    pool, latest = opened(host_bytes, disk_bytes, folder), {}
    for move, key, content in moves:
        if move == "write":
            latest[key] = content
            pool.write({key: np.frombuffer(content, np.uint8)})
            assert pool.holds([key]) or len(content) > host_bytes
        elif move == "discard":
            latest.pop(key, None)
            pool.discard([key])
        elif (payload := pool.read([key], None)[0]) is not None:
            assert payload.tobytes() == latest[key]
        held = pool.holds(KEYS)
        on_disk = sum(path.stat().st_size for path in folder.iterdir())
        assert on_disk == pool.disk.used_bytes <= disk_bytes
        assert sum(len(latest[key]) for key in held) - on_disk == pool.host_used_bytes <= host_bytes
