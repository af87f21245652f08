"""The engines, and which of them each running trajectory is on.

A group starts on one engine, so that its prompt is computed once, and a trajectory stays where
its prefix is. It leaves only when that engine is lost, or keeps it waiting while another has room.
Work goes only to an engine that has loaded the newest version, so no trajectory's versions go back.
"""

import heapq
from itertools import islice

from msgspec import Struct

from rollouts.scheduler.commands import Emit, LoadWeights
from rollouts.scheduler.events import EngineReported

GROWTH_ROOM = 2
"""A trajectory moves only to an engine with room for this many times its context, to grow in."""
ENGINES_TRIED = 8


class EngineState(Struct):
    report: EngineReported
    is_open: bool = False
    """Whether it has loaded the newest version, and is not paused."""
    trajectories: dict[int, None] = {}
    takes_turns: bool = True


class Fleet(Struct):
    engines: dict[int, EngineState] = {}
    lost: dict[int, None] = {}
    loading: dict[int, None] = {}
    stranded: dict[int, None] = {}
    """Trajectories whose engine is lost, while no other is open."""
    by_load: list[tuple[int, int]] = []
    """A heap of (trajectories, engine). Entries that are out of date are passed over."""
    room: dict[int, None] = {}
    """Open engines that had room and no queue at their last report, and took no move since."""

    def join(self, number: int, takes_turns: bool) -> bool:
        if number in self.engines or number in self.lost:
            return False
        self.engines[number] = EngineState(EngineReported(engine=number), takes_turns=takes_turns)
        return True

    def lose(self, number: int) -> None:
        self.lost[number] = None
        if engine := self.engines.pop(number, None):
            self.stranded |= engine.trajectories
            self.loading.pop(number, None)
            self.room.pop(number, None)

    def pause_shared(self) -> None:
        for number, engine in self.engines.items():
            if engine.takes_turns:
                engine.is_open = False
                self.room.pop(number, None)

    def load(self, number: int, version: int, reason: str, emit: Emit) -> None:
        self.engines[number].is_open = False
        self.loading[number] = None
        self.room.pop(number, None)
        emit(LoadWeights(number, version, reason))

    def loaded(self, number: int) -> None:
        if number in self.loading:
            del self.loading[number]
            self.engines[number].is_open = True
            self._list(number)

    def least_loaded(self) -> int | None:
        while self.by_load:
            count, number = self.by_load[0]
            engine = self.engines.get(number)
            if engine and engine.is_open and len(engine.trajectories) == count:
                return number
            heapq.heappop(self.by_load)
        return None

    def place(self, trajectory: int, number: int) -> None:
        if number in self.engines:
            self.engines[number].trajectories[trajectory] = None
            self._list(number)
        else:
            self.stranded[trajectory] = None

    def remove(self, trajectory: int, number: int) -> None:
        if number in self.engines:
            del self.engines[number].trajectories[trajectory]
            self._list(number)
        else:
            del self.stranded[trajectory]

    def note(self, report: EngineReported) -> list[int]:
        """Stores a report. Returns the trajectories that were queued in the last one too."""
        engine = self.engines[report.engine]
        before, engine.report = engine.report, report
        self.room.pop(report.engine, None)
        if engine.is_open and report.free_tokens and not report.queued:
            self.room[report.engine] = None
        return [
            each for each in report.queued if each in before.queued and each in engine.trajectories
        ]

    def take_room(self, context_tokens: int) -> int | None:
        """Picks an engine with room. `context_tokens` is 0 until a token has been sampled."""
        for number in list(islice(self.room, ENGINES_TRIED)):
            del self.room[number]
            report = self.engines[number].report
            fits = GROWTH_ROOM * context_tokens <= report.free_tokens
            if fits and (context_tokens or report.kv_used <= 1 / GROWTH_ROOM):
                return number
            self.room[number] = None
        return None

    def _list(self, number: int) -> None:
        heapq.heappush(self.by_load, (len(self.engines[number].trajectories), number))
        if len(self.by_load) > 4 * len(self.engines):
            self.by_load = sorted((len(e.trajectories), n) for n, e in self.engines.items())
