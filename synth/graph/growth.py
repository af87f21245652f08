"""Grows the graph from seed concepts, a level at a time, with one explorer for each node.

An explorer searches for its concept, reads what it finds, and proposes finer ones. A proposal that
the graph has already gets an edge and no more. A concept with no proposal is atomic.
"""

import asyncio
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from msgspec import Struct

from rollouts.base.chat_api import MalformedReplyError
from rollouts.envs.synthesized.library import words_of
from synth.endpoint import BudgetSpentError, Endpoint
from synth.graph.concepts import Concept, Finding, Name
from synth.graph.taxonomy import name_key
from synth.quotes import located
from synth.site import Site

MAX_LEVELS = 4
STRUCTURAL_RESULTS = 30
MODEL_RESULTS = 3
PASSAGE_CHARS = 1200
MAX_PROPOSALS = 8

PROMPT = """\
List up to five narrower concepts that are part of a concept, and that some passages explain. Give \
each one's name, and one sentence that has the name in it, copied exactly. If the concept cannot \
be divided, list none. Reply with JSON only.

Here are passages about "knots".

## Sailing
Learn two first. The bowline makes a fixed loop. A cleat hitch holds a boat to the dock.

{{"concepts": [{{"name": "bowline", "quote": "The bowline makes a fixed loop."}}, \
{{"name": "cleat hitch", "quote": "A cleat hitch holds a boat to the dock."}}]}}

Here are passages about "{name}".

{passages}"""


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


class _Proposal(Struct):
    name: str
    quote: str


class _Proposals(Struct):
    concepts: list[_Proposal]


def by_model(endpoint: Endpoint) -> Explorer:
    async def explore(lead: ConceptQuery, site: Site, counts: Counter[str]) -> list[Finding]:
        if not (read := _search(site, lead, MODEL_RESULTS)):
            return []
        passages = "\n\n".join(f"## {each.name}\n{each.text[:PASSAGE_CHARS]}" for each in read)
        try:
            prompt = PROMPT.format(name=lead.name.text, passages=passages)
            proposals = (await endpoint.ask(prompt, _Proposals)).concepts[:MAX_PROPOSALS]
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


def _supported(lead: ConceptQuery, proposal: _Proposal, read: list[Concept]) -> Finding | None:
    """Accept a proposal if its quote is in a passage, and the quote or passage title names it."""
    name, key = " ".join(proposal.name.split()), name_key(proposal.name)
    for concept in read if re.search(r"\w", name) and len(name) <= 100 else ():
        quote = located(proposal.quote, concept.text)
        if quote and (f" {key} " in f" {name_key(quote)} " or key == name_key(concept.name)):
            return Finding(lead.name, Name(name, concept.url), quote)
    return None


def _search(site: Site, lead: ConceptQuery, limit: int) -> list[Concept]:
    found = site.library.search(f"{lead.name.text} {lead.query}", 2 * limit)
    return [site.graph.concepts[each] for each in found if site.graph.concepts[each].text][:limit]
