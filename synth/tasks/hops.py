"""Describes an entry by its facts, so that it stands out from all others that cite the same one."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from typing import NamedTuple

from rollouts.envs.synthesized.browsing import SCREEN_CHARS
from rollouts.envs.synthesized.library import own_text, targets, words_of
from synth.site import Site
from synth.tasks.gates import mentions
from synth.tasks.relations import RELATIONS, Stated, could_state, relations_of
from synth.tasks.traits import Traits, has_senses, has_synonyms, traits_of

MAX_CITERS = 150
"""An entry that more cite than this is too common to lead to any one of them."""
MAX_ENTRY_CHARS = 20 * SCREEN_CHARS
LEAST_OF_A_KIND = 3
"""A noun counts as a kind of thing once this many of a site's entries have it."""
MAX_CHAPTER_PARTS = 120
"""An entry with more parts than this is an index, and says nothing about them."""
SECTION = "section"

INDEX = re.compile(r"\b(?:contents|index|entries)\b", re.IGNORECASE)


class Hop(NamedTuple):
    """A description of one of the entries that cite another."""

    relation: str
    noun: str
    fact: str = ""
    chapter: str = ""
    """The title of an entry that it is under."""

    @staticmethod
    def of(clue: str) -> "Hop":
        return Hop(*clue.split("|", 3))

    def fits(self, title: str, text: str, cited: int) -> bool:
        """Whether an entry's own text fits. Its chapter shows only in the entries above it."""
        stated = ((each.relation, each.target) for each in relations_of(title, text))
        cites = (self.relation, cited) in stated if self.relation else cited in targets(text)
        return cites and self.allows(traits_of(title, text))

    def allows(self, traits: Traits) -> bool:
        return self.noun == SECTION or traits.could_be(self.noun, self.fact)

    def queries(self, name: str) -> list[str]:
        """The searches for what cites an entry, which often shortens a dotted name."""
        short = re.sub(r"^[\w.]+\.(?=\w+$)", "", name)
        predicate = RELATIONS[self.relation].predicate if self.relation else ""
        details = (self.noun, predicate, self.chapter, self.fact)
        narrower = [f"{short} {each}" for each in details if each and each != SECTION]
        return list(dict.fromkeys([short, name, *narrower]))

    def phrase(self, it: str) -> str:
        """The entry as a noun phrase, where `it` is the entry that it cites."""
        return f"the {self._what or 'thing'} that {RELATIONS[self.relation].predicate} {it}"

    def question(self, it: str) -> str:
        which = f"which {self._what}" if self.noun else "what"
        if self.relation:
            return f"{which} {RELATIONS[self.relation].predicate} {it}?"
        verb = "brings up" if self.noun == SECTION else "has a description that mentions"
        return f"{which} {verb} {it}?"

    @property
    def _what(self) -> str:
        under = self.chapter and f"{'of' if self.noun == SECTION else 'under'} “{self.chapter}”"
        return " ".join(filter(None, (self.noun, self.fact, under)))


class Hops:
    def __init__(self, site: Site) -> None:
        self._site, entries = site, site.library.entries
        self.cites = [targets(own_text(each.text)) for each in entries]
        self._cited_by: dict[int, set[int]] = defaultdict(set)
        for number, cited in enumerate(self.cites):
            for each in cited:
                self._cited_by[each].add(number)
        self._traits = [traits_of(each.title, each.text) for each in entries]
        self._kinds = Counter(each.noun for each in self._traits)
        self._above = cache(lambda n: {site.titles[each] for each in site.graph.lineage(n)})
        self._is_nameable = cache(site.is_nameable)
        self.to, self.stated = cache(self._find), cache(self._stated)

    def _stated(self, number: int) -> list[Stated]:
        """An entry's relations, each to an entry on another page whose name the link bears."""
        entry = self._site.library.entries[number]
        named = self._named(number)
        return [
            each
            for each in (relations_of(entry.title, entry.text) if named else ())
            if named.get(each.label) == each.target
            and (each.relation != "returns" or self.noun(each.target) == "class")
        ]

    def noun(self, number: int) -> str:
        noun = self._traits[number].noun
        return noun if self._kinds[noun] >= LEAST_OF_A_KIND else ""

    def has_unlinked_rival(self, hop: Hop, number: int, cited: int) -> bool:
        """Whether an entry that names `cited` without a link fits too. This takes a search."""
        site, title = self._site, self._site.titles[cited]
        found = site.library.search(title, 2 * len(self._cited_by[cited]) + 20)
        naming = (each for each in found if mentions(site.graph.concepts[each].text, title))
        return self._any_fits(hop, (each for each in naming if each not in (number, cited)))

    def _find(self, number: int) -> list[tuple[int, Hop]]:
        """Each entry that this one cites by name, with a hop from there that fits it alone."""
        site, entry = self._site, self._site.library.entries[number]
        concept = site.graph.concepts[number]
        is_fit = self.cites[number] and concept.definition and len(entry.text) <= MAX_ENTRY_CHARS
        if not (is_fit and self._is_nameable(number)) or has_senses(entry.text):
            return []
        if has_synonyms(concept.text):
            return []
        stated = {each.target: each.relation for each in self.stated(number)}
        found: dict[int, Hop] = {}
        for cited in dict.fromkeys(self._named(number).values()):
            if len(self._cited_by[cited]) > MAX_CITERS:
                continue
            others = self._cited_by[cited] - {number}
            for hop in self._descriptions(number, stated.get(cited, "")):
                # The section that holds the cited entry would be an answer too.
                is_home = hop.noun == SECTION and hop.chapter in self._above(cited)
                if not (is_home or self._any_fits(hop, others)):
                    found[cited] = hop
                    break
        return [*found.items()]

    def _named(self, number: int) -> dict[str, int]:
        """The entries on other pages that an entry cites by their names, by the links' labels."""
        site, concept = self._site, self._site.graph.concepts[number]
        labels = {concept.text[each.start : each.end]: each.target for each in concept.mentions}
        return {
            label: cited
            for label, cited in labels.items()
            if site.page(cited) != site.page(number)
            and self._is_nameable(cited)
            and not set(words_of(label)).isdisjoint(words_of(site.titles[cited]))
        }

    def _descriptions(self, number: int, relation: str) -> Iterator[Hop]:
        """The hops that fit an entry, the vaguest first."""
        site, noun = self._site, self.noun(number)
        if not noun and relation and RELATIONS[relation].is_implied:
            relation = ""
        if noun or relation:
            yield Hop(relation, noun)
        if noun or site.graph.concepts[number].kind != "term":
            for chapter in reversed([*site.graph.lineage(number)][1:-1]):
                title, parts = site.titles[chapter], len(site.graph.children[chapter])
                is_named = title == site.graph.concepts[chapter].name and not INDEX.search(title)
                if is_named and parts <= MAX_CHAPTER_PARTS:
                    yield Hop(relation if noun else "", noun or SECTION, "", title)
        for fact in self._traits[number].facts if noun else ():
            yield Hop(relation, noun, fact)

    def _any_fits(self, hop: Hop, numbers: Iterable[int]) -> bool:
        entries = self._site.library.entries
        return any(
            (not hop.chapter or hop.chapter in self._above(each))
            and hop.allows(self._traits[each])
            and (not hop.relation or could_state(hop.relation, entries[each].text))
            for each in numbers
        )


@lru_cache(maxsize=1)
def hops_of(site: Site) -> Hops:
    """The one `Hops` that a site's writers share."""
    return Hops(site)
