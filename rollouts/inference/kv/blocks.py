"""Who holds each device block, which keys lead to it, and what happens when its room is needed.

A block in use is never evicted. An idle one stays until its room is needed. It is written back
then or shortly before, and only if some unfinished trajectory still wants it.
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
        self._keys_of: dict[int, list[Key]] = {}  # several, as a block is named while it fills
        self._wanted: Counter[Key] = Counter()
        self._outside: set[Key] = set()  # wanted keys of which the external pool has had a copy

    @property
    def available(self) -> int:
        return self._device.blocks - len(self._users)

    def find(self, key: Key) -> int | None:
        return self._block_of.get(key)

    def in_use(self, key: Key) -> bool:
        return self._block_of.get(key) in self._users

    def is_outside(self, key: Key) -> bool:
        return key in self._outside

    def note_outside(self, key: Key, is_there: bool) -> None:
        """What is not there is written again when it is next evicted."""
        (self._outside.add if is_there else self._outside.discard)(key)

    def forget_outside(self) -> None:
        self._outside.clear()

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
        """Blocks for one user. Their old content stays readable until it is overwritten."""
        blocks = [self._free.pop() for _ in range(min(count, len(self._free)))]
        unused = min(count - len(blocks), self._device.blocks - self._never_used)
        blocks += range(self._never_used, self._never_used + unused)
        self._never_used += unused
        blocks += self._evict(count - len(blocks))
        self._users.update(blocks)
        return blocks

    def write_ahead(self, count: int) -> None:
        """So that this many blocks can be allocated with no copy to wait for."""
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
            if key in self._outside:
                self._outside.remove(key)
                unwanted.append(key)
        if unwanted:
            self._transfers.discard(unwanted)

    def give_away(self, keys: Sequence[Key]) -> None:
        """Have the external pool hold these keys, and keep them when they are unwanted here."""
        here = filter(self._block_of.__contains__, reversed(keys))
        self._write({key: self._block_of[key] for key in here})
        self._transfers.settle(wait=True)
        self._outside.difference_update(keys)

    def vacate(self) -> None:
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
        new = {key: block for key, block in blocks.items() if key not in self._outside}
        self._outside.update(self._transfers.write(new))
