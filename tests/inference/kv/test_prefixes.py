"""Two engines' caches around one external pool, under any order of use.

In place of KV, each token's slot and each state holds a hash of its version and its whole prefix.
"""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from rollouts.inference.kv import blocks, hits, prefixes
from rollouts.inference.kv.device import DevicePool, KvShape
from rollouts.inference.kv.external import TieredPool
from rollouts.inference.kv.keys import BLOCK_TOKENS
from rollouts.inference.kv.prefixes import PrefixCache

CPU = torch.device("cpu")
STATE = torch.zeros(1, 160, dtype=torch.long)
OWNERS = st.sampled_from("abc")
RUNS = st.builds(
    lambda token, count: [token] * count,
    st.integers(0, 1),
    st.sampled_from([2 * BLOCK_TOKENS + 1, 1, 27, BLOCK_TOKENS]),
)
MAX_LENGTH = 4 * BLOCK_TOKENS


class CountingPool(TieredPool):
    written_bytes, is_near = 0, True

    def open(self, *sizes):
        path = super().open(*sizes)
        return path if self.is_near else None

    def write(self, entries):
        self.written_bytes += sum(map(len, entries.values()))
        super().write(entries)

    def give_back(self, slots, filled, borrower):
        self.written_bytes += len(filled) * self._block_bytes
        super().give_back(slots, filled, borrower)


class LateStream:
    """As a GPU's may be: no copy is made until something waits for it, or for a later one."""

    def __init__(self):
        self.queue = []

    def start(self, pairs):
        self.queue.append(pairs)

        def is_done():
            return not any(each is pairs for each in self.queue)

        def wait():
            while not is_done():
                for target, source in self.queue.pop(0):
                    target.copy_(source)
            return 1e-6

        return SimpleNamespace(is_done=is_done, wait=wait, make_stream_wait=wait)


class Sequence:
    def __init__(self, version):
        self.tokens, self.version, self.engine, self.prefix = [], version, 0, None
        self.left_at = 0

    def mark(self, length):
        return hash((self.version, *self.tokens[:length])) if length else 0


class Caches(RuleBasedStateMachine):
    @initialize(
        is_hybrid=st.booleans(),
        room=st.sampled_from([4, 5, 9]),
        host=st.sampled_from([999, 3, 0]),
        both_near=st.booleans(),
    )
    def start(self, is_hybrid, room, host, both_near):
        shape = KvShape((0,), 1, 1, torch.long, {1: [STATE]} if is_hybrid else {})
        self.pool = CountingPool(host * shape.block_bytes, 0, Path())
        size = (room + shape.state_pages) * shape.block_bytes
        self.devices = [DevicePool(shape, size, CPU) for _ in range(2)]
        self.caches = [PrefixCache(device, always_restores=True) for device in self.devices]
        for cache, device in zip(self.caches, self.devices, strict=True):
            device._stream = LateStream()
            cache.use_pool(self.pool, 2**40)
            self.pool.is_near = both_near
        self.sequences, self.version = {}, 0
        self.loses_nothing, self.has_moved = host == 999, False

    @rule(owner=OWNERS, more=RUNS, share=st.sampled_from([1, 0.5, 0]), goes_on=st.booleans())
    def read(self, owner, more, share, goes_on):
        own = self.sequences.setdefault(owner, Sequence(self.version))
        cache = self.caches[own.engine]
        own.tokens += more[: MAX_LENGTH - len(own.tokens)]
        if not own.prefix:
            own.prefix = cache.attach(owner, own.version, own.tokens)
            if not own.prefix:
                assert self.running(own.engine)
                return
            if not (share or goes_on):  # it may lose its room again before its KV has come
                self.go_idle(owner)
                return
            self.check(own)
            assert own.prefix.length < len(own.tokens)
            assert own.prefix.length >= own.left_at or not self.loses_nothing
        if cache.grow(own.prefix, len(own.tokens)):
            missing = len(own.tokens) - 1 - own.prefix.length
            self.compute(own, own.prefix.length + int(share * missing))
        if not goes_on:
            self.go_idle(owner)

    @rule(owner=OWNERS, back=st.integers(0, 3))
    def publish(self, owner, back):
        if (own := self.sequences.get(owner)) and own.prefix and own.prefix.length > back:
            self.caches[own.engine].publish(own.prefix, own.tokens, own.prefix.length - back)

    @rule(owner=OWNERS)
    def go_idle(self, owner):
        if (own := self.sequences.get(owner)) and own.prefix:
            self.caches[own.engine].detach(owner, own.prefix, own.tokens)
            own.left_at, own.prefix = own.prefix.length, None

    @rule(owner=OWNERS)
    def finish(self, owner):
        self.go_idle(owner)
        if own := self.sequences.pop(owner, None):
            self.caches[own.engine].forget(owner)

    @rule(owner=OWNERS)
    def move(self, owner):
        self.go_idle(owner)
        if own := self.sequences.get(owner):
            self.caches[own.engine].hand_over(owner)
            # One engine may discard a shared entry that the other still wants.
            own.engine, self.has_moved, self.loses_nothing = 1 - own.engine, True, False

    @rule()
    def prefetch(self):
        for cache in self.caches:
            cache.prefetch(self.sequences)

    @rule(blocks=st.integers(1, 4))
    def write_ahead(self, blocks):
        for cache in self.caches:
            cache._table.write_ahead(blocks)

    @rule(lifetime=st.integers(1, 2), vacates=st.booleans())
    def update(self, lifetime, vacates):
        self.version += 1
        for owner, own in self.sequences.items():
            self.go_idle(owner)
            if own.version <= self.version - lifetime:
                own.version, own.left_at = self.version, 0
        for cache in self.caches:
            cache.expire(self.version - lifetime + 1)
            if vacates:
                cache.offload_all()

    @precondition(lambda self: self.pool.host_used_bytes and not self.loses_nothing)
    @rule(place=st.integers(0, 9))
    def lose_an_entry(self, place):
        self.pool.discard(list(self.pool._entries)[place : place + 1])

    @invariant()
    def nothing_in_use_is_disturbed_and_the_counts_add_up(self):
        for engine, (cache, device) in enumerate(zip(self.caches, self.devices, strict=True)):
            held = set()
            for own in self.running(engine):
                self.check(own)
                held.update(own.prefix.blocks + own.prefix.state)
            free = max(0, device.blocks - len(held) - device.state_pages)
            assert cache.free_tokens == free * BLOCK_TOKENS
            assert cache.counters.prefetched_bytes <= cache.counters.restored_bytes
        assert sum(e.counters.written_back_bytes for e in self.caches) >= self.pool.written_bytes

    def teardown(self):
        if hasattr(self, "pool") and not self.has_moved:
            for owner in list(self.sequences):
                self.finish(owner)
            for cache in self.caches:
                cache.prefetch(())
                cache.offload_all()
                cache._transfers._call(int)
            assert self.pool.host_used_bytes == 0 and not self.pool._holders
            assert (
                sum(e.counters.written_back_bytes for e in self.caches) == self.pool.written_bytes
            )

    def running(self, engine):
        return [own for own in self.sequences.values() if own.prefix and own.engine == engine]

    def compute(self, own, end):
        device, prefix = self.devices[own.engine], own.prefix
        if copy := prefix.awaited_copy():
            copy.wait()
        for place in range(prefix.length, end):
            block, slot = divmod(place, BLOCK_TOKENS)
            device.kv[prefix.blocks[block], 0, :, 0, slot] = own.mark(place + 1)
        prefix.length = end
        if prefix.state:
            device.write_state(1, torch.tensor([prefix.state]), [STATE + own.mark(end)])

    def check(self, own):
        device, prefix = self.devices[own.engine], own.prefix
        if copy := prefix.awaited_copy():
            copy.wait()
        marks = device.kv[prefix.blocks, 0, 0, 0].flatten()[: prefix.length]
        assert marks.tolist() == [own.mark(place + 1) for place in range(prefix.length)]
        if prefix.state:
            [state] = device.read_state(1, torch.tensor([prefix.state]))
            assert (state == own.mark(prefix.length)).all()


def test_a_hit_is_its_declared_prefix_and_version_and_nothing_in_use_is_evicted():
    run_state_machine_as_test(Caches, settings=settings(max_examples=3 * settings().max_examples))


def keep_idle_when_acquired(self, block):
    self._users[block] += 1


@pytest.mark.parametrize(
    ("where", "name", "fault"),
    [
        (prefixes, "root_key", lambda *_: bytes(16)),
        (hits, "state_key", lambda end, page: bytes([page])),
        (blocks.BlockTable, "acquire", keep_idle_when_acquired),
        (blocks.BlockTable, "_write_back", lambda self, named: None),
        (prefixes.Prefix, "awaited_copy", lambda self: None),
    ],
    ids=[
        "any version",
        "any state",
        "evicts what is in use",
        "writes nothing back",
        "waits for no copy",
    ],
)
def test_those_properties_catch_a_broken_cache(monkeypatch, where, name, fault):
    monkeypatch.setattr(where, name, fault)
    quick = settings(max_examples=3000, phases=["generate"], report_multiple_bugs=False)
    with pytest.raises((AssertionError, KeyError)):
        run_state_machine_as_test(Caches, settings=quick)
