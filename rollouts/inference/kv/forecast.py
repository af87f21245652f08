"""Predicts when tool calls return, to prefetch KV: each takes as long as its stream's last."""

import heapq

LEAD_S = 0.5
"""How long before a tool call's predicted end its KV is prefetched."""


class Forecast:
    def __init__(self) -> None:
        self._began: dict[str, float] = {}
        self._last_wait_s: dict[str, float] = {}
        self._latest_wait_s = 0.0  # the guess for a stream that has not waited yet
        self._coming: list[tuple[float, float, str]] = []  # a heap of (end, beginning, stream)
        self._due: dict[str, float] = {}  # when each stream stops being due

    def wait_began(self, stream: str, now: float) -> None:
        self._began[stream] = now
        wait_s = self._last_wait_s.get(stream, self._latest_wait_s)
        heapq.heappush(self._coming, (now + wait_s, now, stream))

    def wait_ended(self, stream: str, now: float) -> None:
        self._due.pop(stream, None)
        if stream in self._began:
            self._last_wait_s[stream] = self._latest_wait_s = now - self._began.pop(stream)

    def forget(self, stream: str) -> None:
        for table in (self._began, self._last_wait_s, self._due):
            table.pop(stream, None)

    def due(self, now: float) -> list[str]:
        """Streams whose tool call should end soon, soonest first, until twice the guessed time."""
        while self._coming and self._coming[0][0] <= now + LEAD_S:
            end, began, stream = heapq.heappop(self._coming)
            if self._began.get(stream) == began:
                self._due[stream] = 2 * end - began + LEAD_S
        self._due = {stream: until for stream, until in self._due.items() if now <= until}
        return list(self._due)
