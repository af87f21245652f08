"""Retrieves the material of a model's task: what an entry states, and the entries that cite it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from rollouts.envs.synthesized.library import sentences, words_of
from synth.graph.phrases import ASIDES
from synth.site import Site
from synth.tasks.gates import ANSWER_SHARE, mentions
from synth.tasks.spans import Evidence, Span, evidence_in
from synth.tasks.traits import has_senses, traits_of

FIRST_SENTENCES = 4
"""How many of an entry's usable sentences are asked about. Later ones stray from its subject."""
COMMON_SPAN = 10
LEAST_OF_A_KIND = 10
"""A word names a kind of thing once this many of a site's entries are defined by it."""
RETRIEVED = 200
RELATED = 3
LOOK_ALIKES = 3


class Citation(NamedTuple):
    source: int
    link: Span
    passage: str
    asked: Evidence
    """What is asked about the cited entry."""


class Material:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._stated = [self._stated_by(each) for each in range(len(site.titles))]
        self._by_openings: dict[str, list[tuple[int, str]]] = defaultdict(list)
        spans = Counter[str]()
        for number, own in enumerate(self._stated):
            for sentence, span in ((e.sentence, span) for e in own for span in e.spans):
                self._by_openings[span.cloze.openings].append((number, sentence))
                spans[span.text] += 1
        most = max(COMMON_SPAN, ANSWER_SHARE * spans.total())
        nouns = Counter(
            traits_of(e.title, e.text).noun.rpartition(" ")[2] for e in site.library.entries
        )
        self._kinds = {noun for noun, count in nouns.items() if count >= LEAST_OF_A_KIND}
        self._common = {text for text, count in spans.items() if count > most}

    def kinds(self, number: int) -> tuple[str, list[str]]:
        """An entry's opening, and the words in it that may say what kind of thing the entry is."""
        entry, text = self._site.library.entries[number], self._site.graph.concepts[number].text
        opening = " ".join(sentences(ASIDES.sub("", text).lstrip(". "))[:2])
        if re.fullmatch(r"[a-z -]+", noun := traits_of(entry.title, entry.text).noun):
            return opening, [noun]
        return opening, [*dict.fromkeys(filter(self._kinds.__contains__, words_of(opening)))]

    def subjects(self) -> Iterable[int]:
        return filter(self.evidence, range(len(self._stated)))

    def evidence(self, number: int) -> list[Evidence]:
        """The sentences to ask about, without the spans that are common enough to guess."""
        rare = (
            each._replace(spans=[span for span in each.spans if span.text not in self._common])
            for each in self._stated[number]
        )
        return [each for each in rare if each.spans]

    def citations(self, subject: int) -> list[Citation]:
        """Searches by the names of the subject, its ancestors and what it links to.

        An entry is of use if it states a relation to the subject, and neither gives the other away.
        """
        site, concepts = self._site, self._site.graph.concepts
        own = concepts[subject]
        related = [*site.graph.lineage(subject), *(e.target for e in own.mentions[:RELATED])]
        query = " ".join(concepts[each].name for each in [subject, subject, *related])
        return [
            Citation(number, span, evidence.passage, asked)
            for number in site.library.search(query, RETRIEVED)
            for evidence in self._stated[number]
            for span in evidence.spans
            if span.target == subject
            and not span.cloze.statement.startswith("The default")
            and site.page(number) != site.page(subject)
            and not mentions(own.text, concepts[number].name)
            for asked in self.evidence(subject)
            if not any(mentions(concepts[number].text, each.text) for each in asked.spans)
        ]

    def look_alikes(self, subject: int, span: Span) -> list[str]:
        """What some other entries state in the same form, with other answers."""
        alike = self._by_openings[span.cloze.openings]
        start = next(place for place, (number, _) in enumerate(alike) if number == subject)
        others = (
            f"{self._site.titles[number]}: {sentence}"
            for number, sentence in alike[start:] + alike[:start]
            if number != subject and not mentions(sentence, span.text)
        )
        return list(islice(others, LOOK_ALIKES))

    def _stated_by(self, number: int) -> list[Evidence]:
        site, concept = self._site, self._site.graph.concepts[number]
        is_thing = concept.kind == "term" or (
            concept.kind == "page" and not site.graph.children[number]
        )
        if not (is_thing and site.is_nameable(number)) or has_senses(concept.text):
            return []
        return list(islice(evidence_in(concept), FIRST_SENTENCES))
