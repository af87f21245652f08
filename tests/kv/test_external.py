import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rollouts.kv.external import TieredPool


def write(pool, names):
    pool.write({name.encode(): np.full(10, ord(name), np.uint8) for name in names})


def read(pool, names):
    found = pool.read([name.encode() for name in names])
    return [None if each is None else each.tobytes() for each in found]


def test_entries_move_from_memory_to_disk_and_then_out_within_both_limits(tmp_path):
    pool = TieredPool(host_bytes=20, disk_bytes=20, folder=tmp_path)
    write(pool, "abcde")
    assert read(pool, "abcde") == [None, b"b" * 10, b"c" * 10, b"d" * 10, b"e" * 10]
    assert sorted(path.read_bytes() for path in tmp_path.iterdir()) == [b"b" * 10, b"c" * 10]


def test_a_damaged_or_missing_file_is_a_miss(tmp_path):
    pool = TieredPool(host_bytes=0, disk_bytes=100, folder=tmp_path)
    write(pool, "abc")
    (tmp_path / b"a".hex()).write_bytes(b"x" * 10)
    (tmp_path / b"b".hex()).unlink()
    assert read(pool, "abc") == [None, None, b"c" * 10]


def test_discarding_frees_room_in_both_tiers(tmp_path):
    pool = TieredPool(host_bytes=10, disk_bytes=10, folder=tmp_path)
    write(pool, "ab")
    pool.discard([b"a", b"b"])
    write(pool, "c")
    assert read(pool, "abc") == [None, None, b"c" * 10]
    assert not list(tmp_path.iterdir())


KEYS = [bytes([number]) for number in range(6)]
MOVES = st.tuples(
    st.sampled_from(["write", "read", "discard"]), st.sampled_from(KEYS), st.binary(min_size=1)
)


@given(moves=st.lists(MOVES), host_bytes=st.integers(0, 30), disk_bytes=st.integers(0, 30))
def test_the_byte_counts_are_those_of_what_can_be_read(
    tmp_path_factory, moves, host_bytes, disk_bytes
):
    folder = tmp_path_factory.mktemp("kv")
    pool, latest = TieredPool(host_bytes, disk_bytes, folder), {}
    for move, key, content in moves:
        if move == "write":
            latest[key] = content
            pool.write({key: np.frombuffer(content, np.uint8)})
            assert pool.holds([key])[0] or len(content) > host_bytes
        elif move == "discard":
            latest.pop(key, None)
            pool.discard([key])
        elif (payload := pool.read([key])[0]) is not None:
            assert payload.tobytes() == latest[key]
        held = [key for key, is_held in zip(KEYS, pool.holds(KEYS), strict=True) if is_held]
        on_disk = sum(path.stat().st_size for path in folder.iterdir())
        assert on_disk == pool.disk.used_bytes <= disk_bytes
        assert sum(len(latest[key]) for key in held) - on_disk == pool.host_used_bytes <= host_bytes
