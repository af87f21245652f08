"""What a page is made from, whether the run is real or simulated."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from rollouts.scheduler.ledger import Ledger
from rollouts.store.pace import Period
from rollouts.store.records import EvaluationRecord
from rollouts.types.examples import AgeCounts

Row = dict[str, Any]


class UpdateSpan(Struct, frozen=True):
    """The time span of one update. The first update starts from version 0."""

    start_s: float
    end_s: float
    pauses: bool
    mean_reward: float | None = None


class Overview(Struct, frozen=True, kw_only=True):
    is_simulated: bool
    lines: dict[str, str]
    """The summary lines, by label, as the terminal shows them."""
    ledger: Ledger
    release_age: int
    elapsed_s: float
    steps: list[UpdateSpan]
    periods: list[Period]
    evaluations: list[EvaluationRecord] = []
    restarts: list[tuple[float, float]] = []
    scalars: list[dict[str, float]] = []
    """For each update, the metrics that TensorBoard gets."""
    gated_by_age: list[AgeCounts] = []
    by_source: dict[str, dict[str, float]] = {}
    pass_reward: float = 0.0


class Trace(NamedTuple):
    """The few fields that the report reads for every trajectory."""

    number: int
    source: str
    is_eval: bool
    trained_at: int | None
    """None unless the trajectory reached the trainer. A batch with no signal never does."""
    length: int
    tokens_by_version: list[tuple[int, int]]
    group: str = ""
    task: str = ""
    reward: float | None = None


class ReportedRun(Protocol):
    overview: Overview
    tokenizer: Path | None

    def traces(self) -> Iterator[Trace]: ...

    def rows(self, numbers: Collection[int], columns: list[str]) -> Iterator[Row]: ...
