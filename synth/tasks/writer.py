"""What the writers of all types have in common."""

from collections.abc import Iterable, Sequence
from random import Random
from typing import NamedTuple, Protocol

from rollouts.types.synthesized import SynthesizedRow
from synth.site import Site, Split


class TaskOrder(NamedTuple):
    subject: int
    hops: int
    rng: Random
    part: Split


class TaskDraft(NamedTuple):
    row: SynthesizedRow
    bundle: bytes


class Writer(Protocol):
    def subjects(self) -> Iterable[int]:
        """The concepts that this writer may be able to write a task about."""

    async def write(self, order: TaskOrder) -> TaskDraft:
        """Draft a task. Raises `RejectedError` if it fails a gate."""


def spoken(site: Site, number: int) -> str:
    """A concept's title as written in a sentence: quoted if it could pass for ordinary words."""
    title = site.titles[number]
    return f"“{title}”" if " " in title or title.isalpha() else title


def spoken_alike(site: Site, numbers: Sequence[int]) -> list[str]:
    """Titles as written in a sentence. If any needs quotes, all are quoted."""
    titles = [site.titles[each] for each in numbers]
    are_bare = titles == [spoken(site, each) for each in numbers]
    return titles if are_bare else [f"“{each}”" for each in titles]


def listed(items: Sequence[str], conjunction: str) -> str:
    return f"{', '.join(items[:-1])} {conjunction} {items[-1]}"


def sources(site: Site, numbers: Iterable[int]) -> tuple[str, ...]:
    return tuple(site.graph.concepts[each].url for each in numbers)
