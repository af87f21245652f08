"""The device's block table: reference counts, prefix cache keys, and LRU eviction.

A block in use is never evicted. An idle one stays until its space is needed. It is written back to
the external pool then or shortly before, and only if an unfinished trajectory still wants it.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from itertools import islice

from rollouts.inference.kv.device import DevicePool
from rollouts.inference.kv.keys import Key
from rollouts.inference.kv.transfers import Transfers


class BlockTable:
    def __init__(self, device: DevicePool, transfers: Transfers) -> None:
        self._device = device
        self._transfers = transfers
        self._never_used = 0  # the first of the blocks that have held nothing yet
        self._users: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # the next to be evicted is first
        self._free: list[int] = []
        self._block_of: dict[Key, int] = {}
        self._keys_of: dict[int, list[Key]] = {}  # several: a partial block has its own key
        self._wanted: Counter[Key] = Counter()
        self._offloaded: set[Key] = set()  # wanted keys that were written to the external pool

    @property
    def available(self) -> int:
        return self._device.blocks - len(self._users)

    def find(self, key: Key) -> int | None:
        return self._block_of.get(key)

    def in_use(self, key: Key) -> bool:
        return self._block_of.get(key) in self._users

    def is_offloaded(self, key: Key) -> bool:
        return key in self._offloaded

    def note_offloaded(self, key: Key, is_there: bool) -> None:
        """Record whether the external pool has `key`. If not, eviction writes it again."""
        (self._offloaded.add if is_there else self._offloaded.discard)(key)

    def forget_offloaded(self) -> None:
        self._offloaded.clear()

    def name(self, block: int, key: Key) -> None:
        if key not in self._block_of:
            self._block_of[key] = block
            self._keys_of.setdefault(block, []).append(key)

    def acquire(self, block: int) -> None:
        self._users[block] += 1
        self._idle.pop(block, None)

    def release(self, block: int) -> None:
        self._users[block] -= 1
        if not self._users[block]:
            del self._users[block]
            if block in self._keys_of:
                self._idle[block] = None
            else:
                self._free.append(block)

    def allocate(self, count: int) -> list[int]:
        """Allocate blocks, evicting if needed. Old content stays readable until overwritten."""
        blocks = [self._free.pop() for _ in range(min(count, len(self._free)))]
        unused = min(count - len(blocks), self._device.blocks - self._never_used)
        blocks += range(self._never_used, self._never_used + unused)
        self._never_used += unused
        blocks += self._evict(count - len(blocks))
        self._users.update(blocks)
        return blocks

    def write_ahead(self, count: int) -> None:
        """Write back idle blocks early, so that allocating `count` blocks waits for no copy."""
        empty = len(self._free) + self._device.blocks - self._never_used
        self._write_back(islice(self._idle, max(0, count - empty)))

    def want(self, keys: Sequence[Key]) -> None:
        self._wanted.update(keys)

    def unwant(self, keys: Sequence[Key]) -> None:
        unwanted = []
        for key in keys:
            self._wanted[key] -= 1
            if self._wanted[key]:
                continue
            del self._wanted[key]
            block = self.find(key)
            if block is not None and block in self._idle and not self._wanted_keys(block):
                self._idle.move_to_end(block, last=False)
            if key in self._offloaded:
                self._offloaded.remove(key)
                unwanted.append(key)
        if unwanted:
            self._transfers.discard(unwanted)

    def hand_over(self, keys: Sequence[Key]) -> None:
        """Write these keys to the external pool, and leave them there even after `unwant`."""
        here = filter(self._block_of.__contains__, reversed(keys))
        self._write({key: self._block_of[key] for key in here})
        self._transfers.settle(wait=True)
        self._offloaded.difference_update(keys)

    def offload_all(self) -> None:
        """Evict every block, none of which may be in use, and give up the device's memory."""
        self._evict(len(self._idle))
        self._transfers.settle(wait=True)
        self._free, self._never_used = [], 0
        self._device.free()

    def _wanted_keys(self, block: int) -> list[Key]:
        return [key for key in self._keys_of[block] if key in self._wanted]

    def _evict(self, count: int) -> list[int]:
        blocks = [self._idle.popitem(last=False)[0] for _ in range(count)]
        self._write_back(blocks)
        for block in blocks:
            for key in self._keys_of.pop(block):
                del self._block_of[key]
        return blocks

    def _write_back(self, blocks: Iterable[int]) -> None:
        self._write({key: block for block in blocks for key in self._wanted_keys(block)})

    def _write(self, blocks: dict[Key, int]) -> None:
        new = {key: block for key, block in blocks.items() if key not in self._offloaded}
        self._offloaded.update(self._transfers.write(new))
