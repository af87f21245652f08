"""Decides from measured speeds whether restoring KV from the pool is faster than prefilling it.

Each rate is the best that has been seen, so one stall does not turn a route off for good.
"""

from math import inf

MIN_SAMPLES = 3
"""The first samples are slow: copies take page faults, and forward passes compile kernels."""
MIN_PREFILL_TOKENS = 32
ASSUMED_SENT_S = 1 / 2e9
"""The assumed seconds per byte read from disk or from another node, until that is measured."""


class _Cost:
    def __init__(self, assumed_s: float) -> None:
        self._assumed_s, self._best_s, self._samples = assumed_s, inf, 0

    @property
    def seconds(self) -> float:
        return self._best_s if self._samples >= MIN_SAMPLES else self._assumed_s

    def note(self, seconds: float, count: int = 1) -> None:
        if count:
            self._best_s, self._samples = min(self._best_s, seconds / count), self._samples + 1


class Rates:
    def __init__(self, always_restores: bool) -> None:
        self.shared_byte = _Cost(0.0)
        self.sent_byte = _Cost(ASSUMED_SENT_S)
        self.message = _Cost(0.0)
        self._token = _Cost(inf)
        self._always_restores = always_restores

    def note_prefill(self, tokens: int, seconds: float) -> None:
        if tokens >= MIN_PREFILL_TOKENS:
            self._token.note(seconds, tokens)

    def beats_prefill(self, tokens: int, shared_bytes: int, sent_bytes: int, messages: int) -> bool:
        seconds = shared_bytes * self.shared_byte.seconds + sent_bytes * self.sent_byte.seconds
        seconds += messages * self.message.seconds
        return self._always_restores or (tokens > 0 and seconds < tokens * self._token.seconds)
