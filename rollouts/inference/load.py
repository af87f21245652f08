"""Adds up the time that an engine's turns spend in it, for admission."""

import heapq
import time
from collections.abc import Iterable

from rollouts.inference.turn import EngineTurn
from rollouts.scheduler.events import REPORTED_QUEUE, EngineReported


class LoadClock:
    def __init__(self) -> None:
        self._started_at = self._time = time.monotonic()
        self._paused_s = self._request_s = self._queued_s = 0.0

    def advance(self, paused: bool, turns: int, queued: int) -> float:
        """Charge the time since the last call to the given state. Returns that time in seconds."""
        before, self._time = self._time, time.monotonic()
        seconds = self._time - before
        if paused:
            self._paused_s += seconds
        else:
            self._request_s += seconds * turns
            self._queued_s += seconds * queued
        return seconds

    def report(self, engine: int, waiting: Iterable[EngineTurn]) -> EngineReported:
        last = heapq.nlargest(REPORTED_QUEUE, waiting, key=lambda turn: turn.rank)
        return EngineReported(
            engine=engine,
            uptime_s=self._time - self._started_at,
            paused_s=self._paused_s,
            request_s=self._request_s,
            queued_s=self._queued_s,
            queued=tuple(dict.fromkeys(turn.request.trajectory for turn in last)),
        )
