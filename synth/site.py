"""A graph as the agent sees it: a library with an entry for each concept, under the same number."""

import re
from collections import Counter
from functools import cached_property
from typing import NamedTuple

import msgspec

from rollouts.base.seeds import derive_seed
from rollouts.envs.synthesized.library import (
    PART_OF,
    PARTS,
    Library,
    LibraryEntry,
    link,
    normal,
    sentences,
)
from synth.graph.concepts import Concept, Graph
from synth.web.urls import page_of

SUMMARY_CHARS = 100
_SAYABLE = re.compile(r"\w[\w .+#/'’():-]+|-[\w-]+")  # noqa: RUF001
_TAKES_THE = re.compile(
    r"(?!the ).*\b(documentation|docs|manual|reference|guide|wiki|handbook"
    r"|(dictionary|encyclopa?edia)( of .*)?)"
)


class Split(NamedTuple):
    """The training or evaluation side of a split. A larger held-out share contains a smaller."""

    held_out: float = 0.0
    is_eval: bool = False

    def holds(self, text: str) -> bool:
        return (derive_seed(0, text, bits=32) / 2**32 < self.held_out) == self.is_eval


class Site:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.titles = _titles(graph)
        self._title_counts = Counter(map(normal, self.titles))

    @cached_property
    def library(self) -> Library:
        return Library([self._entry(*each) for each in enumerate(self.graph.concepts)])

    @cached_property
    def bundle(self) -> bytes:
        return msgspec.json.encode(self.library.entries)

    @cached_property
    def pages(self) -> Library:
        """The same text indexed by whole web page, as a search engine on the site sees it."""
        texts: dict[str, list[str]] = {}
        for concept in self.graph.concepts:
            texts.setdefault(page_of(concept.url), []).append(f"{concept.name}\n{concept.text}")
        return Library([LibraryEntry(url, "", "\n".join(each)) for url, each in texts.items()])

    def page(self, number: int) -> str:
        return page_of(self.graph.concepts[number].url)

    def is_nameable(self, number: int) -> bool:
        """Whether a concept has text, and a name that is unique and reads well in a question."""
        concept, title = self.graph.concepts[number], self.titles[number]
        is_plain = len(title.split()) <= 8 and _SAYABLE.fullmatch(title)
        is_alone = title == concept.name and self._title_counts[normal(title)] == 1
        return bool(is_plain and is_alone and concept.text and re.search(r"[^\W\d_]", title))

    def is_in(self, part: Split, number: int) -> bool:
        """Whether a concept is in `part`. Those with the same first sentence share a side."""
        concept = self.graph.concepts[number]
        return part.holds(first_sentence(concept) or concept.name)

    def home(self, number: int) -> str:
        """The name of a concept's site, worded to follow "in", such as "the Python docs"."""
        concepts = self.graph.concepts
        pages = [n for n in self.graph.lineage(number) if concepts[n].kind == "page"]
        root = re.sub(r"^Welcome to |!$", "", concepts[pages[-1] if pages else number].name)
        name = self.graph.sites.get(self.page(number)) or root
        return f"the {name}" if _TAKES_THE.fullmatch(name.lower()) else name

    def topic(self, number: int) -> str:
        """The title of the nearest page that has children. Pass rates are tracked by topic."""
        graph = self.graph
        pages = (n for n in graph.lineage(number) if graph.concepts[n].kind == "page")
        return self.titles[next((n for n in pages if graph.children[n]), number)]

    def _entry(self, number: int, concept: Concept) -> LibraryEntry:
        pieces, done = [], 0
        for mention in concept.mentions:
            if mention.end > done:
                pieces.append(link(_escaped(concept.text[done : mention.end]), mention.target))
                done = mention.end
        lines = ["".join(pieces) + _escaped(concept.text[done:] or concept.definition * (not done))]
        linked = {mention.target for mention in concept.mentions}
        parts = [edge.child for edge in self.graph.children[number] if edge.child not in linked]
        if parts:
            lines.append(PARTS + ", ".join(link(self.titles[each], each) for each in parts))
        if (parent := self.graph.parent[number]) is not None:
            lines.append(PART_OF + link(self.titles[parent], parent))
        summary = _escaped(first_sentence(concept)[:SUMMARY_CHARS])
        return LibraryEntry(self.titles[number], summary, "\n".join(filter(None, lines)))


def first_sentence(concept: Concept) -> str:
    return next(iter(sentences(concept.definition)), "")


def _titles(graph: Graph) -> list[str]:
    """The title of each concept: its name, plus its parent's if the name is not unique."""
    names = [_escaped(concept.name) for concept in graph.concepts]
    counts = Counter(map(normal, names))
    return [
        name if counts[normal(name)] == 1 or parent is None else f"{name} (in {names[parent]})"
        for name, parent in zip(names, graph.parent, strict=True)
    ]


def _escaped(text: str) -> str:
    """Escape page text so that it cannot be mistaken for a link."""
    return text.replace("[#", "[ #")
