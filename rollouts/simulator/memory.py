"""Tracks which tier holds simulated KV. Methods that move KV return the seconds that it takes."""

from collections import OrderedDict
from dataclasses import dataclass, field

from rollouts.simulator.costs import Costs


@dataclass(slots=True, eq=False, repr=False)
class KvSpan:
    """The KV of a group's prompt, or of what one trajectory has added to it."""

    version: int
    tokens: int = 0
    holders: int = 1
    """The number of trajectories that still need this KV."""
    users: int = 0
    """The number of holders that are in the running batch."""
    tier: "Tier | None" = None
    saved_tokens: int = 0


@dataclass(slots=True, eq=False, repr=False)
class Tier:
    capacity_tokens: int
    token_s: float
    below: "Tier | None" = None
    used_tokens: int = 0
    spans: OrderedDict[KvSpan, None] = field(default_factory=OrderedDict)

    def put(self, span: KvSpan, tokens: int) -> None:
        """Stores a span. Evictions to the tier below are in the background, and cost no time."""
        remove_from_tier(span)
        span.tier, span.saved_tokens = self, tokens
        self.spans[span] = None
        self.used_tokens += tokens
        while self.used_tokens > self.capacity_tokens:
            oldest = next(iter(self.spans))
            if self.below:
                self.below.put(oldest, oldest.saved_tokens)
            else:
                remove_from_tier(oldest)


def external_pool(costs: Costs) -> Tier:
    disk = Tier(costs.disk_tokens, costs.host_token_s + costs.disk_token_s)
    return Tier(costs.host_tokens, costs.host_token_s, below=disk)


def remove_from_tier(span: KvSpan) -> None:
    if tier := span.tier:
        del tier.spans[span]
        tier.used_tokens -= span.saved_tokens
        span.tier, span.saved_tokens = None, 0


class IdleKv:
    """The spans on one device that no turn is using. They stay until their room is needed."""

    def __init__(self, pool: Tier) -> None:
        self.tokens = 0
        self._spans: OrderedDict[KvSpan, None] = OrderedDict()
        self._pool = pool

    def add(self, span: KvSpan) -> None:
        self._spans[span] = None
        self.tokens += span.tokens

    def take(self, span: KvSpan) -> float:
        """Claims a span, restoring it if need be. `span.tokens` becomes the number found."""
        if self._remove(span):
            return 0.0
        span.tokens = span.saved_tokens
        return span.tokens * span.tier.token_s if span.tier else 0.0

    def release(self, span: KvSpan) -> None:
        span.holders -= 1
        if not span.holders:
            self._remove(span)
            remove_from_tier(span)

    def shrink(self, limit_tokens: float) -> float:
        seconds = 0.0
        while self._spans and self.tokens > limit_tokens:
            seconds += self.write_back(next(iter(self._spans)))
        return seconds

    def write_back(self, span: KvSpan) -> float:
        return self.save(span) if self._remove(span) else 0.0

    def save(self, span: KvSpan) -> float:
        written = span.tokens - span.saved_tokens
        self._pool.put(span, span.tokens)
        return written * self._pool.token_s if span.tier else 0.0

    def _remove(self, span: KvSpan) -> bool:
        if span not in self._spans:
            return False
        del self._spans[span]
        self.tokens -= span.tokens
        return True
