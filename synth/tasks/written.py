"""Tasks whose question a model writes, about one page or two. Every answer is checked.

A question about two pages begins as one about its subject. The subject's name then gives way to a
description of it, which only an entry on another page can resolve.
"""

import re
from collections.abc import Container, Iterable
from contextlib import suppress

from rollouts.envs.synthesized.browsing import RESULTS, results
from rollouts.envs.synthesized.library import normal
from rollouts.types.synthesized import SynthesizedRow
from synth.endpoint import Endpoint
from synth.site import Site
from synth.tasks.answer_checks import Claim, check_answer, check_need, check_wording
from synth.tasks.cloze import GAP
from synth.tasks.gates import Gate, RejectedError, keep_answer_out, mentions, require
from synth.tasks.material import Citation, Material
from synth.tasks.spans import Evidence, Span
from synth.tasks.steps import Steps
from synth.tasks.writer import TaskDraft, TaskOrder, sources

NOUNS = 3
CITATIONS = 2
"""How many citations of a subject are tried."""


class ModelWriter:
    def __init__(self, site: Site, endpoint: Endpoint, among: Container[int] | None = None) -> None:
        self._site, self._steps, self._among = site, Steps(endpoint), among
        self._material = Material(site)

    def subjects(self) -> Iterable[int]:
        subjects = self._material.subjects()
        return subjects if self._among is None else filter(self._among.__contains__, subjects)

    async def write(self, order: TaskOrder) -> TaskDraft:
        subject, rng = order.subject, order.rng
        if order.hops == 1:
            evidence = rng.choice(self._material.evidence(subject))
            claim, _ = await self.claim(subject, evidence)
            await check_answer(self._steps, claim)
            await check_need(self._steps, claim)
            return self._draft(claim, [subject], evidence)
        cited = self._material.citations(subject)
        require(cited, Gate.NO_MATERIAL)
        *others, last = rng.sample(cited, min(CITATIONS, len(cited)))
        for citation in others:
            with suppress(RejectedError):
                return await self._through(citation, subject)
        return await self._through(last, subject)

    async def claim(self, subject: int, evidence: Evidence) -> tuple[Claim, Span]:
        """The model's question about a sentence. Its wording is checked, and its answer is not."""
        titles, spans = self._site.titles, {each.text: each for each in evidence.spans}
        title = titles[subject]
        span = spans[await self._steps.choice(title, evidence.sentence, [*spans])]
        statement, openings = span.cloze
        if "{noun}" in openings:
            noun = "" if span.target is None else await self._noun(span.target)
            openings = openings.replace(
                "(Which|What) {noun}", f"(Which|What) {noun}" if noun else "What"
            )
        question = await self._steps.question(title, statement, openings)
        linked = [] if span.target is None else [titles[span.target]]
        aliases = tuple(each for each in linked if normal(each) != normal(span.text))
        claim = Claim(question, span.text, (f"{title}: {evidence.passage}",), aliases)
        check_wording(claim, title, statement)
        return claim, span

    async def _noun(self, number: int) -> str:
        """What kind of thing an entry is. The model is asked only if its form does not say."""
        opening, kinds = self._material.kinds(number)
        if len(kinds) > 1:
            return await self._steps.noun(self._site.titles[number], opening, kinds[:NOUNS])
        return "".join(kinds)

    async def _through(self, citation: Citation, subject: int) -> TaskDraft:
        """Puts a description from the citing entry in the place of the subject's name."""
        site, steps, (source, link, passage, evidence) = self._site, self._steps, citation
        name, noun = site.titles[subject], await self._noun(subject)
        require(noun, Gate.NO_MATERIAL)
        inner, span = await self.claim(subject, evidence)
        described = f"the {noun} that {link.cloze.statement.replace(f' {GAP}', '')[:-1]}"
        outer = Claim(
            f"What is {described}?", link.text, (f"{site.titles[source]}: {passage}",), (name,)
        )
        # The question's pattern has put the name right after its opening, with at most an article.
        named = rf"(?<= )(?:the )?{re.escape(name)}(?: {noun}\b)?(?=[ ?])"
        question, count = re.subn(named, lambda _: described, inner.question)
        if "{noun}" in span.cloze.openings:  # two relations in one sentence are hard to follow
            first = link.cloze.statement.replace(GAP, f"a{'n' * (noun[0] in 'aeio')} {noun}")
            question = f"{first} {re.sub(named, f'that {noun}', inner.question)}"
        require(count == 1 and not mentions(question, link.text), Gate.NO_QUESTION)
        claim = inner._replace(question=question, passages=outer.passages + inner.passages)
        keep_answer_out(question, claim.answer)
        self._hide_from_search(claim, source)
        # The solver takes one hop at a time, as an agent does.
        await check_answer(steps, outer)
        await check_answer(steps, inner)
        # Alone, the subject's passage would have just one thing to guess. So it comes among others.
        first, *rest = self._material.look_alikes(subject, span) or [""]
        without_first = [*filter(None, (first, *inner.passages, *rest))]
        await check_need(steps, claim, [outer.passages, without_first])
        return self._draft(claim, [source, subject], evidence, link.text)

    def _hide_from_search(self, claim: Claim, source: int) -> None:
        site, prompt = self._site, self._prompt(claim, source)
        found = [
            n
            for query in (prompt, site.titles[source])
            for n in site.library.search(query, 2 * RESULTS)
        ]
        pages = [site.pages.entries[each].text for each in site.pages.search(prompt, 1)]
        shown = (results(site.library, found), *pages)
        require(not any(mentions(each, claim.answer) for each in shown), Gate.ONE_SEARCH)

    def _prompt(self, claim: Claim, first: int) -> str:
        question = re.sub(r"^(?:Wh[a-z]+|In) ", lambda word: word[0].lower(), claim.question)
        return f"According to {self._site.home(first)}, {question}"

    def _draft(self, claim: Claim, read: list[int], evidence: Evidence, *labels: str) -> TaskDraft:
        site, prompt = self._site, self._prompt(claim, read[0])
        keep_answer_out(prompt, claim.answer)
        row = SynthesizedRow(
            type="written",
            prompt=prompt,
            answer=claim.answer,
            aliases=claim.aliases,
            sources=sources(site, read),
            hops=len(read),
            form="checked",
            clues=(site.titles[read[0]], *labels, evidence.sentence),
        )
        return TaskDraft(row, site.bundle)
