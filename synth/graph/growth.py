"""Grows the graph from seed concepts, a level at a time, with one explorer for each node.

An explorer searches for its concept, reads what it finds, and proposes finer ones. A proposal that
the graph has already gets an edge and no more. A concept with no proposal is atomic.
"""

import asyncio
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from rollouts.base.chat_api import MalformedReplyError
from rollouts.envs.synthesized.library import sentences, words_of
from synth.endpoint import BudgetSpentError, Endpoint
from synth.graph.concepts import Concept, Finding, Name
from synth.graph.taxonomy import name_key
from synth.site import Site

MAX_LEVELS = 4
STRUCTURAL_RESULTS = 30
MODEL_RESULTS = 3
PASSAGE_CHARS = 1200
MAX_PROPOSALS = 8
QUOTE_WORDS = 4

_EXAMPLE = (
    "List up to five narrower concepts that are part of a concept, by the names that some passages "
    "give them. If the concept cannot be divided, list none. Reply in JSON.\n\n"
    "Sailing: Learn two first. The bowline makes a fixed loop. A cleat hitch holds a boat.\n\n"
    "Concept: knots",
    '{"concepts": ["bowline", "cleat hitch"]}',
)


class ConceptQuery(NamedTuple):
    name: Name
    query: str
    """The search query: the concept's name, followed by its ancestors' names."""


Explorer = Callable[[ConceptQuery, Site, Counter[str]], Awaitable[list[Finding]]]


class Growth:
    def __init__(self, seeds: Sequence[Name], explorer: Explorer) -> None:
        self.counts: Counter[str] = Counter()
        self.leads = [ConceptQuery(seed, seed.text) for seed in seeds]
        self.findings = [Finding(None, seed) for seed in seeds]
        self._explorer, self._levels = explorer, 0
        self._known = {name_key(seed.text) for seed in seeds}

    async def explore(self, site: Site) -> None:
        """Explore the next level. After the last level, `leads` is empty."""
        self._known |= {name_key(e.name) for e in site.graph.concepts if e.kind != "topic"}
        leads, self.leads = self.leads, []
        self._levels += 1
        found = await asyncio.gather(*(self._explorer(e, site, self.counts) for e in leads))
        for lead, findings in zip(leads, found, strict=True):
            self.counts["explored"] += 1
            self.counts["atomic"] += not findings
            self.findings += findings
            for name in (finding.child for finding in findings):
                is_new = name_key(name.text) not in self._known
                self.counts["new" if is_new else "known already"] += 1
                self._known.add(name_key(name.text))
                if is_new and self._levels < MAX_LEVELS:
                    self.leads.append(ConceptQuery(name, f"{name.text} {lead.query}"))


async def by_structure(lead: ConceptQuery, site: Site, counts: Counter[str]) -> list[Finding]:
    """The search results whose name or definition contains every word of the lead's name."""
    wanted, findings = set(name_key(lead.name.text).split()), []
    for concept in _search(site, lead, STRUCTURAL_RESULTS):
        said = " ".join(words_of(f"{concept.name} {concept.definition}"))
        if wanted <= set(name_key(f"{said} {concept.name}").split()):
            findings.append(Finding(lead.name, Name(concept.name, concept.url)))
    return findings


class _Proposals(Struct):
    concepts: Annotated[list[Annotated[str, Meta(max_length=100)]], Meta(max_length=MAX_PROPOSALS)]


def by_model(endpoint: Endpoint) -> Explorer:
    async def explore(lead: ConceptQuery, site: Site, counts: Counter[str]) -> list[Finding]:
        if not (read := _search(site, lead, MODEL_RESULTS)):
            return []
        passages = [f"{each.name}: {each.text[:PASSAGE_CHARS]}" for each in read]
        prompt = "\n\n".join([*passages, f"Concept: {lead.name.text}"])
        try:
            proposals = (await endpoint.ask([*_EXAMPLE, prompt], _Proposals)).concepts
        except MalformedReplyError:
            counts["malformed replies"] += 1
            return []
        except BudgetSpentError:
            counts["left for lack of budget"] += 1
            return []
        findings = [_supported(lead, each, read) for each in proposals]
        counts["unsupported claims"] += findings.count(None)
        own = name_key(lead.name.text)
        return [e for e in dict.fromkeys(findings) if e and name_key(e.child.text) != own]

    return explore


def _supported(lead: ConceptQuery, proposal: str, read: list[Concept]) -> Finding | None:
    """Accept a name that is a passage's title, or is in a sentence, which is then its quote."""
    name, key = " ".join(proposal.split()), name_key(proposal)
    if titled := next((each for each in read if key == name_key(each.name)), None):
        return Finding(lead.name, Name(titled.name, titled.url))
    for concept in read if re.search(r"\w", name) else ():
        for sentence in sentences(concept.text):
            if f" {key} " in f" {name_key(sentence)} " and len(sentence.split()) >= QUOTE_WORDS:
                return Finding(lead.name, Name(name, concept.url), sentence)
    return None


async def reached_from(seeds: Sequence[str], site: Site, endpoint: Endpoint) -> set[int]:
    """Grows the seeds without storing anything. Returns the entries found, and their relatives."""
    growth, concepts = Growth(list(map(Name, seeds)), by_model(endpoint)), site.graph.concepts
    while growth.leads:
        await growth.explore(site)
    keys = {name_key(each.child.text) for each in growth.findings}
    urls = {each.child.url for each in growth.findings} - {""}
    found = [
        n for n, each in enumerate(concepts) if each.url in urls or name_key(each.name) in keys
    ]
    return site.graph.below(found) | {e.target for each in found for e in concepts[each].mentions}


def _search(site: Site, lead: ConceptQuery, limit: int) -> list[Concept]:
    found = site.library.search(f"{lead.name.text} {lead.query}", 2 * limit)
    return [site.graph.concepts[each] for each in found if site.graph.concepts[each].text][:limit]
