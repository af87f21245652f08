"""What a simulated run achieved, counted from the engines' own record and not the scheduler's."""

from collections import Counter
from collections.abc import Iterable

from msgspec import Struct

from rollouts.scheduler.commands import StartUpdate
from rollouts.scheduler.ledger import Ledger
from rollouts.simulator.engine import Sequence


class SimulationResult(Struct, frozen=True, kw_only=True):
    simulated: bool = True
    policy: str
    goodput: float
    trained_tokens_per_s: float
    mean_batch: float
    updates: int
    dropped_share: float
    max_trained_age: int
    length_bias: float
    release_age: int
    elapsed_s: float
    mean_running: float
    """The mean number of trajectories that were running when an update began."""
    preemptions: int
    moves: int
    source_shares: tuple[float, ...]
    """Each source's share of the trajectories that reached the trainer."""
    ledger: Ledger
    tuning: dict[str, int] = {}
    """The settings that a baseline's sweep chose."""


class ResultCounter:
    def __init__(self, release_age: int) -> None:
        self.release_age = release_age
        self.updates = 0
        self.trained = 0
        self.trained_tokens = 0
        self.timely_tokens = 0
        self.max_age = 0
        self.released = 0
        self.released_tokens = 0
        self.running = 0
        self.moves = 0
        self.by_source: Counter[int] = Counter()

    def count_release(self, sequence: Sequence, released: bool) -> None:
        """Counts a release, or undoes it when a baseline drops work that was ready."""
        change, sequence.released = 1 if released else -1, released
        self.released += change
        self.released_tokens += change * sequence.sampled

    def count_update(self, update: StartUpdate, members: Iterable[Sequence], running: int) -> None:
        self.updates += 1
        self.running += running
        for sequence in members:
            self.trained += 1
            self.trained_tokens += sequence.sampled
            self.by_source[sequence.source] += 1
            for version, tokens in sequence.by_version.items():
                if update.version - version <= self.release_age:
                    self.timely_tokens += tokens
                if version >= update.oldest_version:
                    self.max_age = max(self.max_age, update.version - version)
