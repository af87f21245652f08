"""Measures an engine: its load, for admission, and its steps, to calibrate the simulator."""

from msgspec.structs import replace

from rollouts.inference.embedded.batcher import Batcher
from rollouts.inference.embedded.steps import LaunchedStep
from rollouts.inference.kv.prefixes import PrefixCache
from rollouts.inference.load import LoadClock
from rollouts.scheduler.events import EngineReported
from rollouts.types.step_times import StepTimes, StepWork


class EmbeddedMeter:
    def __init__(self, batcher: Batcher, cache: PrefixCache, token_bytes: int) -> None:
        self.step_times = StepTimes()
        self._batcher = batcher
        self._cache = cache
        self._token_bytes = token_bytes
        self._clock = LoadClock()
        self._step_s = self._fastest_step_s = 0.0
        self._sampled_tokens = self._moved_bytes = 0

    def advance(self, paused: bool) -> None:
        """Call it before the turns change, and say whether the engine was paused until now."""
        seconds = self._clock.advance(paused, len(self._batcher.turns), len(self._batcher.queued))
        if self._batcher.turns and not paused:
            self._step_s += seconds
        else:
            self._moved_bytes = self._all_moved_bytes()

    def count_step(self, step: LaunchedStep, pass_s: float) -> None:
        """Record a step that has been read, and that took `pass_s` on the device."""
        self.advance(paused=False)
        spans = step.spans
        # Where steps overlap, the host's time since the last one includes launching the next.
        seconds = pass_s if step.overlaps else max(pass_s, self._step_s)
        reads = [(start, end) for start, end in spans if end - start > 1]
        work = StepWork(
            steps=1,
            sequences=len(spans) - len(reads),
            context_tokens=sum(end for start, end in spans if end - start == 1),
            prefill_tokens=sum(end - start for start, end in reads),
            prefill_pairs=sum(end * end - start * start for start, end in reads) / 2,
            moved_tokens=(self._all_moved_bytes() - self._moved_bytes) / self._token_bytes,
        )
        self._cache.rates.note_prefill(work.prefill_tokens, pass_s)
        self.step_times.add(work, seconds)
        self._fastest_step_s = min(seconds, self._fastest_step_s or seconds)
        self._sampled_tokens += len(step.turns)
        self._step_s, self._moved_bytes = 0.0, self._all_moved_bytes()

    def report(self, engine: int, paused: bool) -> EngineReported:
        self.advance(paused)
        batcher, free = self._batcher, self._cache.free_tokens
        return replace(
            self._clock.report(engine, () if paused else batcher.queued),
            sampled_tokens=self._sampled_tokens,
            preemptions=batcher.preemptions,
            fastest_step_s=self._fastest_step_s,
            kv_used=1 - free / self._cache.capacity_tokens,
            free_tokens=0 if paused or len(batcher.turns) >= batcher.max_batch else free,
        )

    def _all_moved_bytes(self) -> int:
        return self._cache.counters.written_back_bytes + self._cache.counters.restored_bytes
