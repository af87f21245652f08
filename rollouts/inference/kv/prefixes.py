"""The prefix cache: gives sequences KV blocks, filled from the device or from the external pool.

Full blocks are shared. What a sequence writes to is always its own, so a hit's unfilled block and
its recurrent state are copied. A sequence only appends, so what a key names never changes.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from rollouts.inference.kv.blocks import BlockTable
from rollouts.inference.kv.copies import Copy
from rollouts.inference.kv.device import DevicePool
from rollouts.inference.kv.external import ExternalKv
from rollouts.inference.kv.hits import Hit, hit_at, longest_hit
from rollouts.inference.kv.keys import BLOCK_TOKENS, Key, blocks_for, extend_chain, root_key
from rollouts.inference.kv.rates import Rates
from rollouts.inference.kv.transfers import Transfers
from rollouts.types.kv_counters import KvCounters


@dataclass(slots=True)
class Prefix:
    """The device blocks that a running sequence holds."""

    version: int
    """The version that computed its first block. Later blocks may be younger."""
    blocks: list[int]
    state: list[int]
    """The pages of its recurrent state, which is that after `length` tokens."""
    chain: list[Key]
    """The root key, then the key of each full block that has been published."""
    length: int
    """How many tokens have their KV in `blocks`."""
    copy: Copy | None = None
    """A copy in flight to or from these blocks, which may not be used until it is done."""

    def awaited_copy(self) -> Copy | None:
        if self.copy and self.copy.is_done():
            self.copy = None
        return self.copy


@dataclass(slots=True)
class _Retained:
    version: int
    keys: list[Key]
    length: int


class PrefixCache:
    def __init__(self, device: DevicePool, always_restores: bool) -> None:
        self.rates = Rates(always_restores)
        self.counters = KvCounters()
        self.state_pages = device.state_pages
        self.capacity_tokens = max(0, device.blocks - self.state_pages) * BLOCK_TOKENS
        self._device = device
        self._transfers = Transfers(device, self.counters, self.rates)
        self._table = BlockTable(device, self._transfers)
        self._retained: dict[str, _Retained] = {}

    @property
    def free_tokens(self) -> int:
        """The longest context that one more sequence could get blocks for."""
        return max(0, self._table.available - self.state_pages) * BLOCK_TOKENS

    def use_pool(self, external: ExternalKv, most_bytes: int) -> None:
        self._transfers.use(external, most_bytes)
        self._table.forget_offloaded()

    def attach(self, owner: str, version: int, tokens: Sequence[int]) -> Prefix | None:
        """Allocate blocks for `tokens`, filled with their cached KV. None if they do not fit."""
        chain = [root_key(version, self._device.shape.is_fused)]
        extend_chain(chain, tokens, (len(tokens) - 1) // BLOCK_TOKENS)
        if not self._fits(chain, len(tokens)):  # checked first, so that waiting costs no messages
            return None
        lost: set[Key] = set()
        while True:  # retry without each entry that turns out to be gone
            hit, is_shared = self._best_hit(owner, chain, tokens, lost)
            if not self._fits(hit.shared, len(tokens)):
                return None
            prefix = Prefix(version, [], [], [chain[0], *hit.shared], hit.length)
            if (gone := self._fill(prefix, hit, len(tokens), is_shared)) is None:
                break
            lost.add(gone)
            self._release(prefix)
        prefix.copy = self._device.pending_copy(prefix.blocks + prefix.state)
        self.counters.hit_tokens += prefix.length
        if retained := self._retained.get(owner):
            self.counters.recomputed_tokens += max(0, retained.length - prefix.length)
            self._drop_retained_tail(retained)
        return prefix

    def grow(self, prefix: Prefix, length: int) -> bool:
        """Extend the prefix's blocks to hold `length` tokens. Returns False if they do not fit."""
        missing = blocks_for(length) - len(prefix.blocks)
        if missing > self._table.available:
            return False
        if missing > 0:
            prefix.blocks += self._table.allocate(missing)
            prefix.copy = self._device.pending_copy(prefix.blocks + prefix.state)
        return True

    def publish(self, prefix: Prefix, tokens: Sequence[int], length: int) -> None:
        """Add the first `length` tokens of a running sequence to the cache, for others to reuse.

        Its recurrent state is cached too, if that is the state at exactly `length` and it fits.
        """
        state = []
        if length == prefix.length and self.state_pages <= self._table.available:
            state = self._table.allocate(self.state_pages)
            self._device.copy(prefix.state, state)
        self._name(prefix, tokens, length, state)
        for page in state:
            self._table.release(page)

    def detach(self, owner: str, prefix: Prefix, tokens: Sequence[int]) -> None:
        """Let the prefix go idle. It is retained, on the device or outside, until `forget`."""
        keys = self._name(prefix, tokens, prefix.length, prefix.state)
        self._table.want(keys)
        self.forget(owner)
        self._retained[owner] = _Retained(prefix.version, keys, prefix.length)
        self._release(prefix)

    def forget(self, owner: str) -> None:
        if retained := self._retained.pop(owner, None):
            self._table.unwant(retained.keys)

    def hand_over(self, owner: str) -> None:
        """Leave the owner's prefix in the external pool, for another engine to find."""
        if owner in self._retained:
            self._table.hand_over(self._retained[owner].keys)
            self.forget(owner)

    def prefetch(self, owners: Iterable[str]) -> None:
        """Start reading these owners' KV from the external pool, in order, as far as it fits."""
        table = self._table
        retained = filter(None, map(self._retained.get, owners))
        keys = (key for each in retained for key in each.keys)
        self._transfers.settle()
        self._transfers.stage(k for k in keys if table.is_offloaded(k) and table.find(k) is None)

    def write_ahead(self, tokens: int) -> None:
        """Start writing back the blocks that would be evicted to make room for `tokens`."""
        self._table.write_ahead(min(blocks_for(tokens), self._device.blocks // 8))

    def expire(self, oldest_version: int) -> None:
        """Stop retaining the prefixes that began before `oldest_version`."""
        for retained in self._retained.values():
            if retained.version < oldest_version:
                self._table.unwant(retained.keys)
                retained.keys = []

    def offload_all(self) -> None:
        """Write back what is retained and free the device. Every prefix must be detached."""
        self._table.offload_all()

    def _fits(self, shared: list[Key], length: int) -> bool:
        needed = blocks_for(length) + self.state_pages - sum(map(self._table.in_use, shared))
        return needed <= self._table.available

    def _best_hit(
        self, owner: str, chain: list[Key], tokens: Sequence[int], lost: set[Key]
    ) -> tuple[Hit, bool]:
        """The best hit worth restoring, and whether its off-device part is in shared memory."""
        if self._is_resident(owner, chain, tokens):
            return longest_hit(chain, tokens, self.state_pages, self._on_device), True
        held: dict[Key, bool] = {}
        hit = longest_hit(chain, tokens, self.state_pages, partial(self._known, lost, held))
        if not (routes := [held[key] for key in hit.shared + hit.copied if key in held]):
            return hit, True
        near = longest_hit(chain, tokens, self.state_pages, self._on_device)
        shared, sent = (routes.count(each) * self._device.block_bytes for each in (True, False))
        if self.rates.beats_prefill(hit.length - near.length, shared, sent, messages=2):
            return hit, not sent
        return near, True

    def _is_resident(self, owner: str, chain: list[Key], tokens: Sequence[int]) -> bool:
        """Whether the device has all that the owner left, or else all of `tokens` but the last.

        Then the pool is not asked for more: a GPU would stand idle while the answer came.
        """
        left = self._retained[owner].length if owner in self._retained else 0
        hit = hit_at(min(left or len(tokens), len(tokens) - 1), chain, tokens, self.state_pages)
        return all(self._table.find(key) is not None for key in hit.shared + hit.copied)

    def _on_device(self, keys: Sequence[Key]) -> set[Key]:
        return {key for key in keys if self._table.find(key) is not None}

    def _known(self, lost: set[Key], held: dict[Key, bool], keys: Sequence[Key]) -> set[Key]:
        elsewhere = [key for key in keys if self._table.find(key) is None]
        held |= self._transfers.held(elsewhere)
        absent = set(elsewhere) - held.keys()
        for key in absent:
            self._table.note_offloaded(key, False)
        return set(keys) - absent - lost

    def _fill(self, prefix: Prefix, hit: Hit, length: int, is_shared: bool) -> Key | None:
        """Allocate blocks for `length` tokens and load the hit. Returns any key found missing."""
        table = self._table
        found = [table.find(key) for key in hit.shared]
        sources = {key: block for key in hit.copied if (block := table.find(key)) is not None}
        for block in found:
            if block is not None:
                table.acquire(block)
        found += [None] * (blocks_for(length) - len(found))
        new = iter(table.allocate(found.count(None) + self.state_pages))
        prefix.blocks = [next(new) if block is None else block for block in found]
        prefix.state = list(new)
        targets = _places(hit, prefix.blocks, prefix.state)
        # Copies come first: their sources may be among the blocks that were just allocated.
        self._device.copy(list(sources.values()), [targets[key] for key in sources])
        if not hit.length:
            self._device.clear(prefix.state)
        shared = dict.fromkeys(key for key in hit.shared if table.find(key) is None)
        outside = [*shared, *(key for key in hit.copied if key not in sources)]
        count = self._transfers.read({key: targets[key] for key in outside}, is_shared)
        for key in filter(shared.__contains__, outside[:count]):
            table.name(targets[key], key)
        if count < len(outside):
            table.note_offloaded(outside[count], False)
            return outside[count]
        return None

    def _name(
        self, prefix: Prefix, tokens: Sequence[int], length: int, state: list[int]
    ) -> list[Key]:
        extend_chain(prefix.chain, tokens, length // BLOCK_TOKENS)
        places = _places(hit_at(length, prefix.chain, tokens, len(state)), prefix.blocks, state)
        for key, block in places.items():
            self._table.name(block, key)
        return list(places)

    def _release(self, prefix: Prefix) -> None:
        for block in reversed(prefix.blocks + prefix.state):  # so that the end is evicted first
            self._table.release(block)

    def _drop_retained_tail(self, retained: _Retained) -> None:
        """Stop retaining the partial block and state on the device: the owner has copied them."""
        full = retained.length // BLOCK_TOKENS
        end, is_offloaded = retained.keys[full:], self._table.is_offloaded
        retained.keys[full:] = filter(is_offloaded, end)
        self._table.unwant([key for key in end if not is_offloaded(key)])


def _places(hit: Hit, blocks: list[int], state: list[int]) -> dict[Key, int]:
    held = blocks[: blocks_for(hit.length)] + state if hit.length else []
    return dict(zip(hit.shared + hit.copied, held, strict=True))
