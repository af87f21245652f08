"""The keys that every `[[tasks]]` entry has, and what a kind of source can do differently."""

from pathlib import Path
from typing import Literal, Self

from msgspec import Struct

from rollouts.config.values import Move, PositiveFloat, Text
from rollouts.scheduler.config import Positive
from rollouts.types.tasks import Task


class SourceConfig(Struct, frozen=True, kw_only=True, tag_field="kind"):
    """A `[[tasks]]` entry. Its stored tag is the key that chooses its kind; users write no tag."""

    name: str = ""
    weight: PositiveFloat = 1.0
    eval: bool = False
    count: Positive | None = None
    harnesses: tuple[Text, ...] | None = None
    domain: str = ""
    effort: Text | None = None
    tau: PositiveFloat | tuple[PositiveFloat, ...] = ()
    budget_counts: Literal["all", "thinking"] = "all"

    @property
    def origin(self) -> str:
        """Where the source's tasks come from. It is also the source's default name."""
        raise NotImplementedError

    @property
    def taus(self) -> tuple[float, ...]:
        """One effort factor for each stage of the run."""
        return self.tau if isinstance(self.tau, tuple) else (self.tau,)

    @property
    def needs_budgets(self) -> bool:
        return bool(self.taus)

    @property
    def is_judged(self) -> bool:
        return False

    def anchored(self, folder: Path, key: str) -> Self:
        """Makes paths absolute. Raises `InputError`, naming `key`, if the entry's keys conflict."""
        return self

    def with_code_moved(self, move: Move) -> Self:
        """Applies `move` to the paths of the files that episode workers run."""
        return self

    def with_data_moved(self, move: Move) -> Self:
        """Applies `move` to the paths of the files that only the driver's node reads."""
        return self


class HostedSource(SourceConfig, frozen=True, kw_only=True):
    """A source whose tasks are played in a Gymnasium-style class, in a host process."""

    isolate: bool | None = None

    @property
    def env_class(self) -> str:
        """The environment's class, as "file.py:Class" with an absolute path."""
        raise NotImplementedError


class SeededSource(HostedSource, frozen=True, kw_only=True):
    """A hosted source that makes each task from a seed, without end."""

    def task(self, seed: int) -> Task:
        raise NotImplementedError
