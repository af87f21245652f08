"""What a page is made from, whether the run is real or simulated."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from rollouts.scheduler.ledger import Ledger
from rollouts.store.pace import Period
from rollouts.store.records import EvaluationRecord

Row = dict[str, Any]


class UpdateSpan(Struct, frozen=True):
    """An update. The first starts from version 0."""

    start_s: float
    end_s: float
    pauses: bool
    mean_reward: float | None = None


class Overview(Struct, frozen=True, kw_only=True):
    is_simulated: bool
    lines: dict[str, str]
    """As the terminal has them."""
    ledger: Ledger
    release_age: int
    elapsed_s: float
    steps: list[UpdateSpan]
    periods: list[Period]
    evaluations: list[EvaluationRecord] = []
    restarts: list[tuple[float, float]] = []


class Trace(NamedTuple):
    """The little that is read of every trajectory."""

    number: int
    source: str
    is_eval: bool
    trained_at: int | None
    """Only if it reached the trainer, which a batch with no signal at all never does."""
    length: int
    tokens_by_version: list[tuple[int, int]]


class ReportedRun(Protocol):
    overview: Overview
    tokenizer: Path | None

    def traces(self) -> Iterator[Trace]: ...

    def rows(self, numbers: Collection[int], columns: list[str]) -> Iterator[Row]: ...
