"""Combines a server's own load metrics with those of the turns that are queued for it."""

from collections.abc import Iterable

from msgspec.structs import replace

from rollouts.inference.load import LoadClock
from rollouts.inference.servers.api import Load
from rollouts.inference.turn import EngineTurn
from rollouts.scheduler.events import EngineReported
from rollouts.types.kv_counters import KvCounters


class ServerMeter:
    def __init__(self, kv_tokens: int) -> None:
        self.sampled_tokens = 0
        self.counters = KvCounters()
        self._kv_tokens = kv_tokens
        self._clock = LoadClock()
        self._load: Load | None = None
        self._preemptions = 0
        self._fastest_step_s = 0.0

    def advance(self, paused: bool, sent: int, held_back: int) -> None:
        queued = held_back + min(sent, self._load.waiting if self._load else 0)
        self._clock.advance(paused, sent + held_back, queued)

    def note(self, load: Load) -> None:
        before, self._load = self._load or load, load
        self._preemptions += max(0, load.preemptions - before.preemptions)
        self.counters.hit_tokens += max(0, load.hit_tokens - before.hit_tokens)
        if load.token_gaps > before.token_gaps:
            step_s = (load.token_gaps_s - before.token_gaps_s) / (
                load.token_gaps - before.token_gaps
            )
            self._fastest_step_s = min(step_s, self._fastest_step_s or step_s)

    def report(self, engine: int, waiting: Iterable[EngineTurn], has_place: bool) -> EngineReported:
        load = self._load or Load()
        has_room = has_place and not load.waiting
        return replace(
            self._clock.report(engine, waiting),
            sampled_tokens=self.sampled_tokens,
            preemptions=self._preemptions,
            fastest_step_s=self._fastest_step_s,
            kv_used=load.kv_used,
            free_tokens=int((1 - load.kv_used) * self._kv_tokens) * has_room,
        )
