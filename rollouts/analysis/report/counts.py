"""Counts over all of a run's trajectories, and the choice of those that the page shows in full."""

import heapq
from collections import Counter
from dataclasses import dataclass, field
from random import Random

from rollouts.analysis.report.protocol import Trace
from rollouts.analysis.report.tasks import TaskCounts

LANES = 2000
MOST_CARRIED = 10
TRANSCRIPTS = 50


@dataclass
class OutcomeCounts:
    trajectories: int = 0
    tokens: int = 0
    by_length: Counter[int] = field(default_factory=Counter)
    """A histogram of lengths in powers of two, keyed by `length.bit_length()`."""
    by_source: Counter[str] = field(default_factory=Counter)

    def add(self, trace: Trace) -> None:
        self.trajectories += 1
        self.tokens += trace.length
        self.by_length[trace.length.bit_length()] += 1
        self.by_source[trace.source] += 1


@dataclass
class Lengths:
    """The sampled lengths in one update's batch."""

    trajectories: int = 0
    tokens: int = 0
    longest: int = 0


class RunCounts:
    """`trained` counts what reached the trainer, with a signal or not. Evaluations are left out."""

    def __init__(self, pass_reward: float) -> None:
        self.tasks = TaskCounts(pass_reward)
        self.admitted, self.trained = OutcomeCounts(), OutcomeCounts()
        self.ages: Counter[int] = Counter()
        self.lengths: dict[int, Lengths] = {}
        self.updates: dict[int, int] = {}
        """For each trained trajectory, the version that its update started from."""
        self._versions: dict[int, int] = {}

    @property
    def size(self) -> int:
        return len(self._versions)

    def __contains__(self, number: int) -> bool:
        return number in self._versions

    def add(self, trace: Trace) -> None:
        self._versions[trace.number] = len(trace.tokens_by_version)
        if trace.is_eval:
            return
        self.admitted.add(trace)
        self.tasks.add(trace)
        if trace.trained_at is not None:
            self.trained.add(trace)
            self.updates[trace.number] = trace.trained_at
            batch = self.lengths.setdefault(trace.trained_at, Lengths())
            batch.trajectories += 1
            batch.tokens += trace.length
            batch.longest = max(batch.longest, trace.length)
            for version, tokens in trace.tokens_by_version:
                self.ages[trace.trained_at - version] += tokens

    def choose(self) -> tuple[set[int], set[int]]:
        """Returns the trajectories for the timeline, and the subset that gets transcripts."""
        versions = self._versions
        most_carried = heapq.nlargest(MOST_CARRIED, sorted(versions), key=versions.__getitem__)
        others = sorted(versions.keys() - most_carried)
        drawn = most_carried + Random(0).sample(others, min(len(others), LANES - MOST_CARRIED))
        return set(drawn), set([each for each in drawn if versions[each]][:TRANSCRIPTS])
