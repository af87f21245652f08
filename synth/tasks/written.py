"""Questions that a model writes about one entry. Nothing that it says is taken on trust."""

import re
from collections.abc import Iterable

from msgspec import Struct

from rollouts.envs.library import sentences
from rollouts.envs.rows import Row
from synth.endpoint import Endpoint, MalformedReplyError
from synth.quotes import located
from synth.site import Site
from synth.tasks.gates import Gate, RejectedError, keep_answer_out, mentions, require
from synth.tasks.writer import Draft, Order, sources

PASSAGE_CHARS = range(80, 1500)
MAX_ANSWER_WORDS = 4

PROMPT = """\
This is what {home} says about {name}:

{passage}

Write one question that a user might ask, which this passage answers in one to four words. Name \
{name} in it, and do not refer to the passage. Give the answer, and the sentence that has the \
answer in it, copied exactly. Reply with JSON only: \
{{"question": "...", "answer": "...", "quote": "..."}}"""

_NEEDS_THE_PASSAGE = re.compile(r"\b(passage|excerpt|the text|above)\b", re.IGNORECASE)
_GUESSABLE = {"yes", "no", "true", "false", "none"}


class _Question(Struct):
    question: str
    answer: str
    quote: str


class ModelWriter:
    def __init__(self, site: Site, endpoint: Endpoint) -> None:
        self._site, self._endpoint = site, endpoint

    def subjects(self) -> Iterable[int]:
        concepts = enumerate(self._site.graph.concepts)
        return (
            n for n, e in concepts if len(e.text) in PASSAGE_CHARS and self._site.is_nameable(n)
        )

    async def write(self, order: Order) -> Draft:
        site, concept = self._site, self._site.graph.concepts[order.subject]
        asked = PROMPT.format(
            home=site.home(order.subject), name=concept.name, passage=concept.text
        )
        try:
            reply = await self._endpoint.ask(asked, _Question)
        except MalformedReplyError:
            raise RejectedError(Gate.MALFORMED) from None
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
        row = Row(
            type="written",
            prompt=prompt,
            answer=answer,
            sources=sources(site, [order.subject]),
            form="quoted",
            clues=(evidence,),
        )
        return Draft(row, site.bundle)
