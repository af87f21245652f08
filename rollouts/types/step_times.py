"""How long an engine's steps took, as the sums that a least-squares fit needs."""

from typing import NamedTuple

from msgspec import Struct, field


class StepWork(NamedTuple):
    steps: int
    sequences: int
    context_tokens: int
    """Of the sequences that decode."""
    prefill_tokens: int
    prefill_pairs: float
    moved_tokens: float
    """Written back or restored."""


COLUMNS = len(StepWork._fields) + 1


class StepTimes(Struct):
    products: list[float] = field(default_factory=lambda: [0.0] * COLUMNS**2)
    """A square matrix by rows: each step's work and seconds, times itself, summed over steps."""

    @property
    def total_s(self) -> float:
        return self.products[COLUMNS - 1]

    def add(self, work: StepWork, seconds: float) -> None:
        row = (*work, seconds)
        products = (one * other for one in row for other in row)
        self.products = [old + new for old, new in zip(self.products, products, strict=True)]
