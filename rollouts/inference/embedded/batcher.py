"""Continuous batching: which tokens of which turns go through the model next.

Better ranks get places in the batch and room on the device first. A turn that loses its room is
only suspended: its KV goes idle, like that of a trajectory in a tool call.
"""

import heapq
from dataclasses import dataclass
from typing import NamedTuple

from rollouts.inference.kv.copies import Copy
from rollouts.inference.kv.prefixes import Prefix, PrefixCache
from rollouts.inference.turn import EngineTurn


@dataclass(eq=False)
class DeviceTurn(EngineTurn):
    prefix: Prefix | None = None

    @property
    def shared_tokens(self) -> int:
        """What a sibling with the same context can use: it has to read the last token itself."""
        return len(self.request.token_ids) - 1


class Chunk(NamedTuple):
    """The tokens of `turn` from `prefix.length` up to `end`."""

    turn: DeviceTurn
    prefix: Prefix
    end: int


class Batcher:
    def __init__(self, cache: PrefixCache, max_batch: int, prefill_tokens: int) -> None:
        """A step reads at most `prefill_tokens` of context, so no pause waits for a long prompt."""
        self.turns: dict[str, DeviceTurn] = {}
        self.shut_out: set[DeviceTurn] = set()
        """Those for which the last step had no place or no room."""
        self.copying: list[Copy] = []
        """What kept turns that had room out of the last step."""
        self.preemptions = 0
        self.max_batch = max_batch
        self._cache = cache
        self._prefill_tokens = prefill_tokens

    def plan(self) -> list[Chunk]:
        """Those of one token come first."""
        queue = sorted(self.turns.values(), key=lambda turn: turn.rank)
        victims = [turn for turn in queue if turn.prefix]
        chunks: list[Chunk] = []
        reading: list[DeviceTurn] = []
        budget, full = self._prefill_tokens, False
        self.shut_out, self.copying = set(), []
        for place, turn in enumerate(queue):
            if len(chunks) + len(self.copying) == self.max_batch:
                self.shut_out.update(queue[place:])
                break
            if turn.prefix:
                victims.remove(turn)
            elif full:
                self.shut_out.add(turn)
                continue
            elif not budget or any(_same_context(turn, other) for other in reading):
                continue  # a twin waits one step, and then finds its whole context computed
            prefix = self._make_room(turn, victims)
            if prefix is None:
                full = True  # so that smaller turns cannot pass this one for ever
                self.shut_out.add(turn)
                continue
            if copy := prefix.awaited_copy():
                self.copying.append(copy)
                reading.append(turn)
                continue
            count = len(turn.tokens) - prefix.length
            if count > 1:
                reading.append(turn)
                # A state exists only where a step ends, and a prompt's is wanted by the siblings.
                is_prompt = turn.request.kv_version is None and not turn.sampled
                count = min(count - (is_prompt and self._cache.state_pages > 0), budget)
                budget -= count
            if count:
                chunks.append(Chunk(turn, prefix, prefix.length + count))
        return sorted(chunks, key=lambda chunk: chunk.end - chunk.prefix.length > 1)

    def next_streams(self) -> list[str]:
        """A batch of the turns that are not on the device, the best rank first."""
        waiting = (turn for turn in self.turns.values() if not turn.prefix)
        best = heapq.nsmallest(self.max_batch, waiting, key=lambda turn: turn.rank)
        return [turn.request.stream for turn in best]

    def suspend(self, turn: DeviceTurn) -> None:
        if turn.prefix:
            self._cache.detach(turn.request.stream, turn.prefix, turn.tokens)
            turn.prefix = None

    def remove(self, stream: str) -> None:
        if turn := self.turns.pop(stream, None):
            self.shut_out.discard(turn)
            self.suspend(turn)

    def _make_room(self, turn: DeviceTurn, victims: list[DeviceTurn]) -> Prefix | None:
        """Get room for all of the turn's tokens, at the cost of the worst-ranked `victims`."""
        while True:
            if turn.prefix is None:
                turn.prefix = self._cache.attach(turn.request.stream, turn.kv_version, turn.tokens)
            if turn.prefix and self._cache.grow(turn.prefix, len(turn.tokens)):
                return turn.prefix
            if not victims:
                return None
            self.preemptions += 1
            self.suspend(victims.pop())


def _same_context(one: DeviceTurn, other: DeviceTurn) -> bool:
    return one.kv_version == other.kv_version and one.tokens == other.tokens
