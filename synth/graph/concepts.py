"""What a graph is made of. Every fact, and every edge, names the page that it comes from."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

ConceptKind = Literal["page", "section", "term", "topic"]
"""A topic is a seed or a model's finding. The other kinds come from a page's structure."""


class Fact(Struct, frozen=True, array_like=True, gc=False):
    kind: Literal["definition", "quantity", "example"]
    text: str
    url: str
    span: tuple[int, int]
    """The fact's start and end offsets in its page's text."""


class Mention(Struct, frozen=True, array_like=True, gc=False):
    """A cross link, from a stretch of one concept's text to another concept."""

    start: int
    end: int
    target: int


class Concept(Struct, frozen=True, kw_only=True, gc=False):
    name: str
    kind: ConceptKind
    url: str
    text: str = ""
    """The text, excluding that of child concepts. A term's text begins with the term itself."""
    facts: tuple[Fact, ...] = ()
    mentions: tuple[Mention, ...] = ()

    @property
    def definition(self) -> str:
        return next((fact.text for fact in self.facts if fact.kind == "definition"), "")


class Edge(Struct, frozen=True, array_like=True, gc=False):
    parent: int
    child: int
    label: str
    url: str


class Name(Struct, frozen=True):
    """Identifies a concept across rebuilds of the graph, which change its number."""

    text: str
    url: str = ""


class Finding(Struct, frozen=True):
    """A claim that `child` is a narrower concept than `parent`. A seed has no parent."""

    parent: Name | None
    child: Name
    quote: str = ""


@dataclass
class Graph:
    """Concepts and their parent-child edges. A concept's number is its index in `concepts`."""

    concepts: Sequence[Concept]
    edges: Sequence[Edge]
    sites: Mapping[str, str] = field(default_factory=dict)
    """The name of each page's site, by the page's URL."""

    def __post_init__(self) -> None:
        self.children: list[list[Edge]] = [[] for _ in self.concepts]
        self.parent: list[int | None] = [None] * len(self.concepts)
        """Each concept's first parent, which is the one in the site's own outline, if any."""
        for edge in self.edges:
            self.children[edge.parent].append(edge)
            if self.parent[edge.child] is None:
                self.parent[edge.child] = edge.parent

    def lineage(self, number: int) -> Iterator[int]:
        """The concept, then its ancestors up to the root."""
        current: int | None = number
        while current is not None:
            yield current
            current = self.parent[current]

    def below(self, numbers: Sequence[int]) -> set[int]:
        """These concepts and all their descendants."""
        found, stack = set(numbers), list(numbers)
        while stack:
            new = {edge.child for edge in self.children[stack.pop()]} - found
            found |= new
            stack += new
        return found
