"""Writes multi-hop questions in which each entry on the way is described by its facts.

In a chain, the first entry is described by its definition. Each later one is described by what it
is, and by how it stands to the one before: "which language is based on the one described as ...". A
solver must find the first one's name before it can search for the second.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from rollouts.envs.synthesized.browsing import RESULTS
from rollouts.types.synthesized import SynthesizedRow
from synth.site import Site
from synth.tasks import gates
from synth.tasks.definitions import definition_of
from synth.tasks.gates import Gate, RejectedError, mentions, require
from synth.tasks.hops import Hop, hops_of
from synth.tasks.onward import Onward, OnwardQuestions
from synth.tasks.writer import TaskDraft, TaskOrder, sources


class _Chain(NamedTuple):
    entries: tuple[int, ...]
    hops: tuple[Hop, ...]


class BridgeWriter:
    def __init__(self, site: Site, by_mention: bool = False) -> None:
        """A chain's last hop is a stated relation, or with `by_mention` a mere mention."""
        self._site, self._hops, self._by_mention = site, hops_of(site), by_mention
        self._onward = None if by_mention else OnwardQuestions(site, self._hops)
        self._definition = cache(lambda number: definition_of(site, number))
        self._verdict = cache(self._judge)

    def subjects(self) -> Iterable[int]:
        return (n for n in range(len(self._site.titles)) if self._questions(n, 2))

    async def write(self, order: TaskOrder) -> TaskDraft:
        """Tries a subject's questions in a random order. The last one's gate is reported."""
        questions, gate = self._questions(order.subject, order.hops), Gate.NO_MATERIAL
        for question in order.rng.sample(questions, len(questions)):
            if isinstance(verdict := self._verdict(question), SynthesizedRow):
                return TaskDraft(verdict, self._site.bundle)
            gate = verdict
        raise RejectedError(gate)

    def _questions(self, subject: int, hops: int) -> list[_Chain | Onward]:
        onward = self._onward.about(subject) if self._onward and hops == 2 else []
        if not (self._by_mention or self._hops.stated(subject)):
            return [*onward]
        chains = self._chains(subject, hops - 1)
        return [*onward, *(e for e in chains if bool(e.hops[-1].relation) != self._by_mention)]

    def _chains(self, answer: int, links: int) -> Iterator[_Chain]:
        """The ways from a defined entry to the answer, each entry citing only the one before it."""
        for cited, hop in self._hops.to(answer):
            if links == 1:
                if self._definition(cited):
                    yield _Chain((cited, answer), (hop,))
                continue
            for entries, hops in self._chains(cited, links - 1):
                is_new = {answer, *self._hops.cites[answer]}.isdisjoint(entries[:-1])
                if hops[-1].relation and is_new:  # a mention in the middle makes a riddle
                    yield _Chain((*entries, answer), (*hops, hop))

    def _judge(self, question: _Chain | Onward) -> SynthesizedRow | Gate:
        try:
            if isinstance(question, _Chain):
                return self._row(*question)
            assert self._onward
            return self._onward.row(question)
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
        keywords = [" ".join(hop) for hop in hops]
        require(answer not in library.search(keywords[-1], RESULTS), Gate.NEEDLESS_CLUE)
        queries = [prompt, definition.words, " ".join([definition.words, *keywords])]
        gates.hide_from_search(site, answer, queries)
        gates.hide_from_page_search(site, answer, prompt)
        return SynthesizedRow(
            type="mention" if self._by_mention else "bridge",
            prompt=prompt,
            answer=site.titles[answer],
            sources=sources(site, entries),
            hops=len(entries),
            form="facts",
            clues=(definition.words, *map("|".join, hops)),
        )
