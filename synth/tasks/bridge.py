"""Writes multi-hop questions that name no entry: each is described by its facts.

The first is described by its definition. Each later one is described by what it is, and by how it
stands to the one before: "which language is based on the one described as ...". A solver must find
the first one's name before it can search for the second.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise

from rollouts.envs.synthesized.browsing import RESULTS
from rollouts.types.synthesized import SynthesizedRow
from synth.site import Site
from synth.tasks import gates
from synth.tasks.definitions import definition_of
from synth.tasks.gates import Gate, RejectedError, mentions, require
from synth.tasks.hops import SECTION, Hop, Hops
from synth.tasks.writer import TaskDraft, TaskOrder, sources

RELATION_WEIGHT = 20
"""How much likelier a chain is chosen if its last hop is a stated relation, and no mere mention."""

_Chain = tuple[tuple[int, ...], tuple[Hop, ...]]


class BridgeWriter:
    def __init__(self, site: Site) -> None:
        self._site, self._hops = site, Hops(site)
        self._definition = cache(lambda number: definition_of(site, number))
        self._verdict = cache(self._judge)

    def subjects(self) -> Iterable[int]:
        return (n for n in range(len(self._site.titles)) if any(self._chains(n, 1)))

    async def write(self, order: TaskOrder) -> TaskDraft:
        """Tries the subject's chains in a random order. The last one's gate is the one reported."""
        chains = [*self._chains(order.subject, order.hops - 1)]
        chains.sort(
            key=lambda e: order.rng.expovariate(RELATION_WEIGHT if e[1][-1].relation else 1)
        )
        gate = Gate.NO_MATERIAL
        for chain in chains:
            if isinstance(verdict := self._verdict(*chain), SynthesizedRow):
                return TaskDraft(verdict, self._site.bundle)
            gate = verdict
        raise RejectedError(gate)

    def _chains(self, answer: int, links: int) -> Iterator[_Chain]:
        """The ways from a defined entry to the answer, each entry citing only the one before it."""
        for cited, hop in self._hops.to(answer):
            if links == 1:
                if self._definition(cited):
                    yield (cited, answer), (hop,)
                continue
            for entries, hops in self._chains(cited, links - 1):
                # Two mentions in a row make a riddle, and no question.
                is_plain = (hop.relation or hops[-1].relation) and hops[-1].noun != SECTION
                is_new = {answer, *self._hops.cites[answer]}.isdisjoint(entries[:-1])
                if is_plain and is_new:
                    yield (*entries, answer), (*hops, hop)

    def _judge(self, entries: tuple[int, ...], hops: tuple[Hop, ...]) -> SynthesizedRow | Gate:
        try:
            return self._row(entries, hops)
        except RejectedError as rejected:
            return rejected.gate

    def _row(self, entries: tuple[int, ...], hops: tuple[Hop, ...]) -> SynthesizedRow:
        site, library, first, answer = self._site, self._site.library, entries[0], entries[-1]
        definition = self._definition(first)
        assert definition
        it = definition.phrase(self._hops.noun(first))
        for hop in hops[:-1]:
            it = hop.phrase(it)
        prompt = f"In {site.home(answer)}, {hops[-1].question(it)}"
        gates.keep_answer_out(prompt, site.titles[answer])
        require(not any(mentions(prompt, site.titles[e]) for e in entries), Gate.NEEDLESS_CLUE)
        alike = filter(None, map(self._definition, library.search(definition.words, 2 * RESULTS)))
        require(
            [e.words.lower() for e in alike].count(definition.words.lower()) == 1, Gate.ONE_ANSWER
        )
        for (cited, citing), hop in zip(pairwise(entries), hops, strict=True):
            searches = (library.search(e, RESULTS) for e in hop.queries(site.titles[cited]))
            require(any(citing in each for each in searches), Gate.SOLVER)
            require(not self._hops.has_unlinked_rival(hop, citing, cited), Gate.ONE_ANSWER)
        require(answer not in library.search(" ".join(hops[-1][1:]), RESULTS), Gate.NEEDLESS_CLUE)
        gates.hide_from_search(site, answer, [prompt, definition.words])
        gates.hide_from_page_search(site, answer, prompt)
        return SynthesizedRow(
            type="bridge",
            prompt=prompt,
            answer=site.titles[answer],
            sources=sources(site, entries),
            hops=len(entries),
            form="facts",
            clues=(definition.words, *map("|".join, hops)),
        )
