"""Virtual time. Timers that are due at the same moment fire in the order that they were set."""

import heapq
from collections.abc import Callable
from itertools import count
from typing import Any, TypeVar

T = TypeVar("T")


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._timers: list[tuple[float, int, Callable[[Any], None], Any]] = []
        self._order = count()

    def after(self, seconds: float, action: Callable[[T], None], argument: T) -> None:
        heapq.heappush(self._timers, (self.now + seconds, next(self._order), action, argument))

    def run(self) -> None:
        """Fires timers until none is left, or until `stop` is called."""
        while self._timers:
            self.now, _, action, argument = heapq.heappop(self._timers)
            action(argument)

    def stop(self) -> None:
        self._timers.clear()
