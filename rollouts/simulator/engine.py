"""A simulated engine, with the embedded engine's rules: ranks, preemption and write-back.

Every turn in the batch gains a token in each step, so time jumps straight to the next turn's end.
Prefill and transfers hold up the whole batch while they last.
"""

import heapq
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from math import sqrt
from operator import attrgetter

from rollouts.scheduler.commands import Rank
from rollouts.scheduler.events import REPORTED_QUEUE, EngineReported
from rollouts.simulator.clock import Clock
from rollouts.simulator.costs import Costs, pairs
from rollouts.simulator.memory import IdleKv, KvSpan, Tier
from rollouts.simulator.workload import WorkloadEpisode

HEADROOM_TOKENS = 16
"""KV reserved for each turn to grow into. Without it, a new turn would be preempted at once."""
_ROUNDING_STEPS = 1e-4
_RANK = attrgetter("rank")


@dataclass(slots=True, eq=False, repr=False)
class Sequence:
    id: int
    group: int
    source: int
    episode: WorkloadEpisode
    engine: "SimulatedEngine"
    rank: Rank
    context: int
    shared: int
    """The number of prompt tokens that it shares with all its siblings."""
    turn: int = 0
    left: int = 0
    """The number of tokens still to be sampled in this turn."""
    sampled: int = 0
    by_version: dict[int, int] = field(default_factory=dict)
    kv: tuple[KvSpan, KvSpan] | None = None
    """The KV of the shared prompt, and the KV of the tokens after it."""
    released: bool = False
    began_step: float = 0.0
    ticket: int | None = None
    """Identifies its one valid entry in an engine's heaps. Entries with other tickets are stale."""


@dataclass(frozen=True)
class EngineContext:
    """What all engines share."""

    clock: Clock
    costs: Costs
    pool: Tier
    max_batch: int
    kv_lifetime: int
    sampled: Callable[[Sequence, int, int], None]
    """Called with the sequence, the weights' version and the number of new tokens."""
    turn_started: Callable[[Sequence], None]
    turn_ended: Callable[[Sequence], None]
    report: Callable[[EngineReported], None]
    tickets: Iterator[int] = field(default_factory=count)
    """Shared, because a trajectory that moves leaves stale entries in its old engine's heaps."""


class SimulatedEngine:
    def __init__(self, number: int, context: EngineContext) -> None:
        self.number = number
        self.version = 0
        self.preemptions = 0
        self._shared, self._clock, self._costs = context, context.clock, context.costs
        self._idle = IdleKv(context.pool)
        self._prompts: dict[int, KvSpan] = {}  # of this version, by group
        self._holders: dict[Sequence, None] = {}  # the sequences that have KV
        self._waiting: dict[Sequence, None] = {}
        self._queue: list[tuple[Rank, int, Sequence]] = []
        self._running: dict[Sequence, None] = {}
        self._ends: list[tuple[float, int, Sequence]] = []
        self._tickets = context.tickets
        self._alarm: int | None = None
        self._paused = True
        self._reporting = False
        self._time = self._steps = self._alarm_step = self._stall_s = 0.0
        self._context = 0.0  # summed over the batch
        self._used = 0.0  # the same, with a shared prompt counted once
        self._paused_s = self._request_s = self._queued_s = self._sampled = 0.0

    def submit(self, sequence: Sequence) -> None:
        self._advance()
        self._enqueue(sequence)
        self._plan()

    def rerank(self, sequence: Sequence, rank: Rank) -> None:
        sequence.rank = rank
        if sequence in self._waiting:
            self.submit(sequence)

    def forget(self, sequence: Sequence) -> None:
        if self._withdraw(sequence):
            self._plan()
        self._free(sequence)

    def hand_over(self, sequence: Sequence, other: "SimulatedEngine") -> None:
        """Moves a sequence to `other`. Its KV and a copy of its prompt's go through the pool."""
        was_here = self._withdraw(sequence)
        if sequence.kv:
            prompt, own = sequence.kv
            copy = KvSpan(prompt.version, prompt.tokens)
            self._stall_s += self._idle.save(copy) + self._idle.write_back(own)
            own.holders += 1
            self._free(sequence)
            sequence.kv, other._holders[sequence] = (copy, own), None
        sequence.engine = other
        self._plan()
        if was_here:
            other.submit(sequence)

    def pause(self, free_memory: bool) -> float:
        """Returns the seconds that pausing takes, to write KV back to the pool."""
        self._advance()
        self._paused, self._alarm = True, None
        for sequence in list(self._running):
            self._requeue(sequence)
        self._ends.clear()
        self._stall_s = 0.0
        if not free_memory:
            return 0.0
        self._expire(self.version + 1)
        return self._idle.shrink(0)

    def resume(self, version: int) -> None:
        self._advance()
        if version != self.version:
            self.version = version
            self._prompts.clear()
            self._expire(version)
        self._paused = False
        self._plan()

    def _advance(self) -> None:
        seconds, self._time = self._clock.now - self._time, self._clock.now
        size, queued = len(self._running), len(self._waiting)
        if self._paused:
            self._paused_s += seconds
        else:
            self._request_s += seconds * (size + queued)
            self._queued_s += seconds * queued
        stalled = min(seconds, self._stall_s)
        self._stall_s -= stalled
        if size and (seconds := seconds - stalled):
            step_s, growth_s = self._step_time()
            self._step(2 * seconds / (step_s + sqrt(step_s * step_s + 4 * growth_s * seconds)))

    def _step(self, steps: float) -> None:
        tokens = steps * len(self._running)
        self._steps += steps
        self._context += tokens
        self._used += tokens
        self._sampled += tokens

    def _step_time(self) -> tuple[float, float]:
        """Returns (a, b), such that the next n steps take a * n + b * n * n seconds."""
        costs, size = self._costs, len(self._running)
        step_s = costs.step_s + size * costs.step_sequence_s + self._context * costs.step_context_s
        return step_s, size * costs.step_context_s / 2

    def _wake(self, alarm: int) -> None:
        if alarm != self._alarm:
            return
        self._advance()
        self._step(self._alarm_step - self._steps)  # large clock values round too coarsely
        while self._ends and self._ends[0][0] <= self._steps + _ROUNDING_STEPS:
            _, ticket, sequence = heapq.heappop(self._ends)
            if ticket == sequence.ticket:
                self._suspend(sequence)
                self._shared.turn_ended(sequence)
        while self._used + len(self._running) > self._costs.device_tokens:
            self._preempt(max(self._running, key=_RANK))
        self._plan()

    def _plan(self) -> None:
        """Fills the batch, and sets an alarm for when a turn next ends or the KV fills up."""
        if self._paused:
            return
        self._fill()
        room = self._costs.device_tokens - self._used
        if self._idle.tokens > room:
            self._stall_s += self._idle.shrink(room)
        self._alarm = alarm = next(self._tickets)
        if self._running:
            while self._ends[0][1] != self._ends[0][2].ticket:
                heapq.heappop(self._ends)
            steps = max(0.0, min(self._ends[0][0] - self._steps, room / len(self._running)))
            self._alarm_step = self._steps + steps
            step_s, growth_s = self._step_time()
            self._clock.after(
                self._stall_s + steps * (step_s + steps * growth_s), self._wake, alarm
            )
        if not self._reporting:
            self._reporting = True
            self._clock.after(self._costs.report_s, self._report, None)

    def _fill(self) -> None:
        while self._waiting:
            rank, ticket, sequence = self._queue[0]
            if ticket != sequence.ticket:
                heapq.heappop(self._queue)
            elif self._fits(sequence):
                heapq.heappop(self._queue)
                self._attach(sequence)
            elif (worst := max(self._running, key=_RANK)).rank > rank:
                self._preempt(worst)
            else:
                return
        self._queue.clear()

    def _fits(self, sequence: Sequence) -> bool:
        prompt = sequence.kv[0] if sequence.kv else self._prompts.get(sequence.group)
        shared = prompt.tokens if prompt and prompt.users else 0
        return not self._running or sequence.context - shared < self._free_tokens()

    def _free_tokens(self) -> float:
        size = len(self._running)
        if size >= self._shared.max_batch:
            return 0
        return self._costs.device_tokens - self._used - (size + 1) * HEADROOM_TOKENS

    def _enqueue(self, sequence: Sequence) -> None:
        self._waiting[sequence] = None
        sequence.ticket = ticket = next(self._tickets)
        heapq.heappush(self._queue, (sequence.rank, ticket, sequence))

    def _attach(self, sequence: Sequence) -> None:
        prompt, own = sequence.kv or self._new_kv(sequence)
        self._use(prompt, 0, sequence.shared)
        self._use(own, sequence.shared, sequence.context)
        del self._waiting[sequence]
        self._running[sequence] = None
        self._context += sequence.context
        sequence.began_step = self._steps
        sequence.ticket = ticket = next(self._tickets)
        heapq.heappush(self._ends, (self._steps + sequence.left, ticket, sequence))
        self._shared.turn_started(sequence)

    def _new_kv(self, sequence: Sequence) -> tuple[KvSpan, KvSpan]:
        prompt = self._prompts.get(sequence.group)
        if prompt:
            prompt.holders += 1
        else:
            prompt = self._prompts[sequence.group] = KvSpan(self.version)
        sequence.kv = (prompt, KvSpan(self.version))
        self._holders[sequence] = None
        return sequence.kv

    def _use(self, span: KvSpan, start: int, end: int) -> None:
        span.users += 1
        if span.users == 1:
            self._stall_s += self._idle.take(span)
            if (known := start + span.tokens) < end:
                self._stall_s += (end - known) * self._costs.prefill_token_s
                self._stall_s += pairs(known, end) * self._costs.prefill_pair_s
            span.tokens = end - start
            self._used += span.tokens

    def _suspend(self, sequence: Sequence) -> None:
        assert sequence.kv, "a turn in the batch has KV"
        del self._running[sequence]
        sequence.ticket = None
        steps = self._steps - sequence.began_step
        tokens = min(sequence.left, int(steps + _ROUNDING_STEPS))
        self._context -= sequence.context + steps
        self._used -= steps - tokens
        sequence.kv[1].tokens += tokens
        for span in sequence.kv:
            span.users -= 1
            if not span.users:
                self._used -= span.tokens
                self._idle.add(span)
        if not self._running:
            self._context = self._used = 0.0  # discard accumulated rounding errors
        if tokens:
            sequence.left -= tokens
            sequence.context += tokens
            sequence.sampled += tokens
            self._shared.sampled(sequence, self.version, tokens)

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        self._requeue(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        self._suspend(sequence)
        self._enqueue(sequence)

    def _withdraw(self, sequence: Sequence) -> bool:
        self._advance()
        if sequence in self._running:
            self._suspend(sequence)
        elif sequence in self._waiting:
            del self._waiting[sequence]
            sequence.ticket = None
        else:
            return False
        return True

    def _free(self, sequence: Sequence) -> None:
        if sequence.kv:
            prompt, own = sequence.kv
            self._idle.release(prompt)
            self._idle.release(own)
            if not prompt.holders and self._prompts.get(sequence.group) is prompt:
                del self._prompts[sequence.group]
            sequence.kv = None
            del self._holders[sequence]

    def _expire(self, version: int) -> None:
        oldest = version - self._shared.kv_lifetime + 1
        for sequence in list(self._holders):
            if sequence.kv and (sequence.kv[0].version < oldest or not sequence.sampled):
                self._free(sequence)

    def _report(self, _: None) -> None:
        self._advance()
        self._reporting = bool(self._running)
        if self._reporting:
            self._clock.after(self._costs.report_s, self._report, None)
        queued = () if self._paused else heapq.nlargest(REPORTED_QUEUE, self._waiting, key=_RANK)
        report = EngineReported(
            engine=self.number,
            uptime_s=self._time,
            paused_s=self._paused_s,
            request_s=self._request_s,
            queued_s=self._queued_s,
            sampled_tokens=int(self._sampled),
            preemptions=self.preemptions,
            fastest_step_s=self._costs.step_s,
            kv_used=self._used / self._costs.device_tokens,
            free_tokens=0 if self._paused else max(0, int(self._free_tokens())),
            queued=tuple(sequence.id for sequence in queued),
        )
        self._shared.report(report)
