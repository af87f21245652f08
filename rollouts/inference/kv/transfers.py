"""An engine's KV transfers to and from the external pool. Its calls run in order on one thread.

A slot is given back only once its copy is done. A staged block is one that was prefetched: its slot
is borrowed, or its bytes are read into the engine's own host memory.
"""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice, takewhile
from typing import NamedTuple, TypeVar

import torch

from rollouts.inference.kv.copies import Copy, CopyStream
from rollouts.inference.kv.device import DevicePool
from rollouts.inference.kv.external import ExternalKv, Found
from rollouts.inference.kv.keys import BLOCK_TOKENS, Key
from rollouts.inference.kv.rates import Rates
from rollouts.models.devices import MappedFile
from rollouts.types.kv_counters import KvCounters

T = TypeVar("T")

MESSAGE_BYTES = 48 * 2**20
STAGED_BYTES = 256 * 2**20

_Place = tuple[Future[list[Found]], int]


class _SlotCopy(NamedTuple):
    copy: Copy
    slots: list[int]
    filled: dict[Key, int]


class Transfers:
    def __init__(self, device: DevicePool, counters: KvCounters, rates: Rates) -> None:
        self._device, self._counters, self._rates = device, counters, rates
        self._message_blocks = max(1, MESSAGE_BYTES // device.block_bytes)
        self._thread = ThreadPoolExecutor(1, "kv")
        self._staged: dict[Key, _Place] = {}
        self._in_flight: deque[_SlotCopy] = deque()
        self._external: ExternalKv | None = None
        self._mapped: MappedFile | None = None

    def use(self, external: ExternalKv, most_bytes: int) -> None:
        """Switch to the pool `external`, after finishing all transfers with any earlier pool."""
        self.stage(())
        self.settle(wait=True)
        self._external, size = external, self._device.block_bytes
        path = self._call(lambda: external.open(size, most_bytes))
        self._mapped = None
        with suppress(FileNotFoundError, ProcessLookupError):  # that pool has died already
            self._mapped = MappedFile(path, self._device.device) if path else None
        if self._mapped and not self._slots_work(external):
            self._mapped = None

    def is_worth_writing(self, is_shared: bool | None = None) -> bool:
        """Whether restoring a block from the pool would be faster than prefilling it."""
        size = self._device.block_bytes
        is_shared = bool(self._mapped) if is_shared is None else is_shared
        routes = (size, 0) if is_shared else (0, size)
        return bool(self._external) and self._rates.beats_prefill(BLOCK_TOKENS, *routes, messages=0)

    def write(self, blocks: Mapping[Key, int]) -> list[Key]:
        """Start writing these blocks to the pool. Returns the keys that the pool will have."""
        pool, keys, slots = self._external, list(blocks), []
        if not (pool and keys and self.is_worth_writing()):
            return []
        sends = self.is_worth_writing(is_shared=False)
        if self._mapped:
            slots = self._call(lambda: pool.reserve(len(keys), os.getpid(), sends))
        if filled := dict(zip(keys, slots, strict=False)):
            copy = self._device.copy_out([blocks[key] for key in filled], map(self._slot, slots))
            self._in_flight.append(_SlotCopy(copy, slots, filled))
        for message in self._messages(keys[len(slots) :] if sends else []):
            began, payloads = (
                time.perf_counter(),
                {k: self._device.read(blocks[k]) for k in message},
            )
            self._thread.submit(pool.write, payloads).result()
            self._rates.sent_byte.note(time.perf_counter() - began, self._bytes(len(message)))
        written = keys if sends else list(filled)
        self._counters.written_back_bytes += self._bytes(len(written))
        self.settle()
        return written

    def read(self, targets: Mapping[Key, int], is_shared: bool) -> int:
        """Start filling the target blocks, up to the first missing key. Returns how many.

        Slots are borrowed all at once. Bytes come in messages, each fetched as the last is copied.
        """
        early = {key: self._staged.pop(key) for key in targets if key in self._staged}
        places, done = dict(early), 0
        messages = [list(targets)] if is_shared else self._messages(list(targets))
        for number, message in enumerate(messages):
            for coming in messages[number : number + 2]:
                places |= self._start_fetch([key for key in coming if key not in places])
            answers = ((key, places[key][0].result()[places[key][1]]) for key in message)
            found = dict(takewhile(lambda answer: answer[1] is not None, answers))
            self._copy_to_device({targets[key]: each for key, each in found.items()})
            self._counters.prefetched_bytes += self._bytes(len(found.keys() & early))
            done += len(found)
            for key in found:
                del places[key]
            if len(found) < len(message):
                break
        self._drop(places.values())
        self.settle()
        return done

    def held(self, keys: Sequence[Key]) -> dict[Key, bool]:
        """Map each key that the pool has to whether only a copy remains. It may yet be evicted."""
        held = {key: True for key in keys if key in self._staged}
        asked, pool = [key for key in keys if key not in held], self._external
        if pool and asked:
            self._await_writes(asked)
            began = time.perf_counter()
            answers = self._call(lambda: pool.holds(asked))
            self._rates.message.note(time.perf_counter() - began)
            held |= {key: in_slot and bool(self._mapped) for key, in_slot in answers.items()}
        return held

    def discard(self, keys: Sequence[Key]) -> None:
        if pool := self._external:
            self._await_writes(keys)
            self._call(lambda: pool.discard(keys))

    def stage(self, keys: Iterable[Key]) -> None:
        """Start prefetching as many of the first `keys` as fit, and drop other staged blocks."""
        writing = {key for pending in self._in_flight for key in pending.filled}
        room = STAGED_BYTES // self._device.block_bytes
        wanted = dict.fromkeys(islice((key for key in keys if key not in writing), room))
        self._drop([self._staged.pop(key) for key in self._staged.keys() - wanted.keys()])
        for message in self._messages([key for key in wanted if key not in self._staged]):
            self._staged |= self._start_fetch(message)

    def settle(self, wait: bool = False) -> None:
        """Give back the slots of finished copies. With `wait`, wait for all copies first."""
        slots: list[int] = []
        filled: dict[Key, int] = {}
        while self._in_flight and (wait or self._in_flight[0].copy.is_done()):
            pending = self._in_flight.popleft()
            self._rates.shared_byte.note(pending.copy.wait(), self._bytes(len(pending.slots)))
            slots, filled = slots + pending.slots, filled | pending.filled
        if slots and (pool := self._external):
            self._call(lambda: pool.give_back(slots, filled, os.getpid()))

    def _slots_work(self, pool: ExternalKv) -> bool:
        """Test a round trip through one shared slot. If it fails, bytes are sent as messages."""
        slots, device = self._call(lambda: pool.reserve(1, os.getpid(), True)), self._device.device
        sent = (torch.arange(self._device.block_bytes, device=device) % 251).byte()
        stream, returned = CopyStream(device), torch.zeros_like(sent)
        for slot in map(self._slot, slots):
            stream.start([(slot, sent), (returned, slot)]).wait()
        self._call(lambda: pool.give_back(slots, {}, os.getpid()))
        return not slots or torch.equal(sent, returned)

    def _copy_to_device(self, found: Mapping[int, Found]) -> None:
        slots = {block: each for block, each in found.items() if isinstance(each, int)}
        for block, each in found.items():
            if not (each is None or isinstance(each, int)):
                self._device.write(block, each)
        if slots:
            copy = self._device.copy_in({block: self._slot(e) for block, e in slots.items()})
            self._in_flight.append(_SlotCopy(copy, list(slots.values()), {}))
        self._counters.restored_bytes += self._bytes(len(found))

    def _await_writes(self, keys: Sequence[Key]) -> None:
        if any(not pending.filled.keys().isdisjoint(keys) for pending in self._in_flight):
            self.settle(wait=True)

    def _start_fetch(self, keys: list[Key]) -> dict[Key, _Place]:
        pool, borrower = self._external, os.getpid() if self._mapped else None
        if not (pool and keys):
            return {}

        def fetch() -> list[Found]:
            began, found = time.perf_counter(), pool.read(keys, borrower)
            sent = sum(not isinstance(each, int | None) for each in found)
            self._rates.sent_byte.note(time.perf_counter() - began, self._bytes(sent))
            return found

        future = self._thread.submit(fetch)
        return {key: (future, index) for index, key in enumerate(keys)}

    def _drop(self, places: Iterable[_Place]) -> None:
        pool, unused = self._external, list(places)

        def give_back() -> None:
            found = (future.result()[index] for future, index in unused)
            if pool and (slots := [each for each in found if isinstance(each, int)]):
                pool.give_back(slots, {}, os.getpid())

        if unused:
            self._thread.submit(give_back)

    def _call(self, call: Callable[[], T]) -> T:
        return self._thread.submit(call).result()

    def _messages(self, keys: list[Key]) -> list[list[Key]]:
        size = self._message_blocks
        return [keys[start : start + size] for start in range(0, len(keys), size)]

    def _slot(self, slot: int) -> torch.Tensor:
        assert self._mapped
        return self._mapped.bytes[self._bytes(slot) : self._bytes(slot + 1)]

    def _bytes(self, blocks: int) -> int:
        return blocks * self._device.block_bytes
