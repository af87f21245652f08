"""Tasks whose question a model writes about one entry. Its answer and quote are verified."""

import asyncio
import re
from collections.abc import Iterable
from itertools import islice

from msgspec import Struct

from rollouts.base.chat_api import MalformedReplyError
from rollouts.envs.synthesized.library import sentences
from rollouts.types.synthesized import SynthesizedRow
from synth.endpoint import CONNECTIONS, BudgetSpentError, Endpoint
from synth.quotes import located
from synth.site import Site
from synth.tasks.gates import Gate, RejectedError, keep_answer_out, mentions, require
from synth.tasks.writer import TaskDraft, TaskOrder, sources

PASSAGE_CHARS = range(80, 1500)
MAX_ANSWER_WORDS = 4

PROMPT = """\
Write one question that a user might ask, which a passage answers in one to four words. Name the \
passage's subject in it, and do not refer to the passage. Give the answer, and the sentence that \
has the answer in it, copied exactly. Reply with JSON only.

This is what a gardening guide says about sorrel:

A hardy herb. Its leaves taste sour because of oxalic acid. Sow it in spring.

{{"question": "What makes the leaves of sorrel sour?", "answer": "oxalic acid", \
"quote": "Its leaves taste sour because of oxalic acid."}}

This is what {home} says about {name}:

{passage}"""

_NEEDS_THE_PASSAGE = re.compile(r"\b(passage|excerpt|the text|above)\b", re.IGNORECASE)
_GUESSABLE = {"yes", "no", "true", "false", "none"}


class _Question(Struct):
    question: str
    answer: str
    quote: str


class ModelWriter:
    def __init__(self, site: Site, endpoint: Endpoint) -> None:
        self._site, self._endpoint = site, endpoint
        self._replies: dict[int, _Question | BaseException] = {}

    def subjects(self) -> Iterable[int]:
        concepts = enumerate(self._site.graph.concepts)
        return (
            n for n, e in concepts if len(e.text) in PASSAGE_CHARS and self._site.is_nameable(n)
        )

    async def ask_ahead(self, subjects: Iterable[int]) -> None:
        """Prefetch replies for the next few subjects at once, unless the first has one already."""
        if (batch := list(islice(subjects, CONNECTIONS))) and batch[0] not in self._replies:
            replies = await asyncio.gather(*map(self._ask, batch), return_exceptions=True)
            for subject, reply in zip(batch, replies, strict=True):
                if not isinstance(reply, BudgetSpentError):  # reservations run high: retry
                    self._replies[subject] = reply

    async def _ask(self, subject: int) -> _Question:
        concept, home = self._site.graph.concepts[subject], self._site.home(subject)
        asked = PROMPT.format(home=home, name=concept.name, passage=concept.text)
        try:
            return await self._endpoint.ask(asked, _Question)
        except MalformedReplyError:
            raise RejectedError(Gate.MALFORMED) from None

    async def write(self, order: TaskOrder) -> TaskDraft:
        site, concept = self._site, self._site.graph.concepts[order.subject]
        reply = self._replies.pop(order.subject, None) or await self._ask(order.subject)
        if isinstance(reply, BaseException):
            raise reply
        prompt, answer = " ".join(reply.question.split()), reply.answer.strip().removesuffix(".")
        is_question = prompt.endswith("?") and not _NEEDS_THE_PASSAGE.search(prompt)
        is_short = 0 < len(answer.split()) <= MAX_ANSWER_WORDS and answer.lower() not in _GUESSABLE
        require(is_question and is_short, Gate.MALFORMED)
        quoted = sentences(located(reply.quote, concept.text) or "")
        evidence = next((each for each in quoted if mentions(each, answer)), "")
        require(evidence, Gate.UNSUPPORTED)
        keep_answer_out(prompt, answer)
        is_about_it = mentions(prompt, concept.name.rpartition(".")[2])
        require(is_about_it and site.library.count(evidence) == 1, Gate.ONE_ANSWER)
        row = SynthesizedRow(
            type="written",
            prompt=prompt,
            answer=answer,
            sources=sources(site, [order.subject]),
            form="quoted",
            clues=(evidence,),
        )
        return TaskDraft(row, site.bundle)
