"""Continuous batching: which tokens of which turns go through the model next.

Better-ranked turns get batch slots and KV blocks first. A turn that is preempted is only
suspended: its KV stays cached, like that of a trajectory in a tool call.
"""

import heapq
from dataclasses import dataclass
from typing import NamedTuple

from rollouts.inference.kv.copies import Copy
from rollouts.inference.kv.keys import BLOCK_TOKENS
from rollouts.inference.kv.prefixes import Prefix, PrefixCache
from rollouts.inference.turn import EngineTurn


@dataclass(eq=False)
class DeviceTurn(EngineTurn):
    prefix: Prefix | None = None
    found_tokens: int = 0
    """How much of `prefix` came from the cache."""
    unread_row: int | None = None
    """The row of a launched step's samples that has this turn's next token, until it is read."""

    @property
    def length(self) -> int:
        """The turn's tokens, with one that is sampled but still unread."""
        return len(self.tokens) + (self.unread_row is not None)

    @property
    def has_sampled_all(self) -> bool:
        return self.length - len(self.request.token_ids) == self.request.max_tokens

    @property
    def shared_tokens(self) -> int:
        """The prefix that a sibling can reuse: all but the last token, whose logits it needs."""
        return len(self.request.token_ids) - 1


class Chunk(NamedTuple):
    """The tokens of `turn` from `prefix.length` up to `end`."""

    turn: DeviceTurn
    prefix: Prefix
    end: int


class Batcher:
    def __init__(self, cache: PrefixCache, max_batch: int, prefill_tokens: int) -> None:
        """A step prefills at most `prefill_tokens`, so a long prompt never delays a pause."""
        self.turns: dict[str, DeviceTurn] = {}
        self.queued: set[DeviceTurn] = set()
        """The turns that the last step left out for lack of a batch slot or of KV blocks."""
        self.copying: list[Copy] = []
        """The unfinished KV copies that kept turns out of the last step."""
        self.preemptions = 0
        self.max_batch = max_batch
        self._cache = cache
        self._prefill_tokens = prefill_tokens

    def plan(self) -> list[Chunk]:
        """Choose the next step's chunks. Decode chunks (one token) come before prefill ones."""
        queue = sorted(self.turns.values(), key=lambda turn: turn.rank)
        victims = [turn for turn in queue if turn.prefix]
        chunks: list[Chunk] = []
        prefilling: list[DeviceTurn] = []
        budget, full = self._prefill_tokens, False
        self.queued, self.copying = set(), []
        for place, turn in enumerate(queue):
            if len(chunks) + len(self.copying) == self.max_batch:
                self.queued.update(queue[place:])
                break
            if turn.prefix:
                victims.remove(turn)
                if turn.has_sampled_all:
                    continue
            elif full or turn.unread_row is not None:  # just preempted
                full = True
                self.queued.add(turn)
                continue
            elif not budget or any(self._would_repeat(turn, other) for other in prefilling):
                continue  # it waits a step, then finds what they share in the cache
            prefix = self._make_room(turn, victims)
            if prefix is None:
                full = True  # so that shorter turns cannot starve this one
                self.queued.add(turn)
                continue
            if copy := prefix.awaited_copy():
                self.copying.append(copy)
                prefilling.append(turn)
                continue
            count = turn.length - prefix.length
            if count > 1:
                prefilling.append(turn)
                # Recurrent state is saved only at a step's end, and siblings need the prompt's.
                is_prompt = turn.request.kv_version is None and not turn.sampled
                count = min(count - (is_prompt and self._cache.state_pages > 0), budget)
                budget -= count
            if count:
                chunks.append(Chunk(turn, prefix, prefix.length + count))
        return sorted(chunks, key=lambda chunk: chunk.end - chunk.prefix.length > 1)

    def next_streams(self) -> list[str]:
        """The streams of up to one batch of turns that hold no KV blocks, best rank first."""
        waiting = (turn for turn in self.turns.values() if not turn.prefix)
        best = heapq.nsmallest(self.max_batch, waiting, key=lambda turn: turn.rank)
        return [turn.request.stream for turn in best]

    def suspend(self, turn: DeviceTurn) -> None:
        if turn.prefix:
            self._cache.detach(turn.request.stream, turn.prefix, turn.tokens)
            turn.prefix = None

    def remove(self, stream: str) -> None:
        if turn := self.turns.pop(stream, None):
            self.queued.discard(turn)
            self.suspend(turn)

    def _make_room(self, turn: DeviceTurn, victims: list[DeviceTurn]) -> Prefix | None:
        """Get KV blocks for all of the turn's tokens, preempting the worst-ranked `victims`."""
        while True:
            if turn.prefix is None:
                turn.prefix = self._cache.attach(turn.request.stream, turn.kv_version, turn.tokens)
                turn.found_tokens = turn.prefix.length if turn.prefix else 0
            if turn.prefix and self._cache.grow(turn.prefix, turn.length):
                return turn.prefix
            if not victims:
                return None
            self.preemptions += 1
            self.suspend(victims.pop())

    def _would_repeat(self, turn: DeviceTurn, other: DeviceTurn) -> bool:
        """Whether `other` is computing a block of this turn. A recurrent state needs all of it."""
        end = None if self._cache.state_pages else other.found_tokens + BLOCK_TOKENS
        edge = slice(other.found_tokens, end)
        return (
            turn.kv_version == other.kv_version
            and turn.tokens[edge] == other.tokens[edge]
            and turn.tokens[: edge.start] == other.tokens[: edge.start]
        )
