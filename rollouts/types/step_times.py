"""How long an engine's steps took, as the sums that a least-squares fit needs."""

from typing import NamedTuple

from msgspec import Struct, field


class StepWork(NamedTuple):
    steps: int
    sequences: int
    context_tokens: int
    """The total context length of the sequences that decode."""
    prefill_tokens: int
    prefill_pairs: float
    moved_tokens: float
    """Tokens whose KV was written back or restored."""


COLUMNS = len(StepWork._fields) + 1


class StepTimes(Struct):
    products: list[float] = field(default_factory=lambda: [0.0] * COLUMNS**2)
    """The sum over steps of the outer product of (work, seconds) with itself, row by row."""

    @property
    def total_s(self) -> float:
        return self.products[COLUMNS - 1]

    def add(self, work: StepWork, seconds: float) -> None:
        row = (*work, seconds)
        products = (one * other for one in row for other in row)
        self.products = [old + new for old, new in zip(self.products, products, strict=True)]
