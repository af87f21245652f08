"""Writes one-hop search tasks: find the concept that a sentence describes."""

import re
from collections.abc import Iterable

from rollouts.types.synthesized import SynthesizedRow
from synth.graph.concepts import Concept
from synth.site import Site, first_sentence
from synth.tasks.gates import Gate, keep_answer_out, require
from synth.tasks.writer import TaskDraft, TaskOrder, sources

CLUE_WORDS = range(5, 31)

_DESCRIBED: tuple[str, ...] = (
    "Which {noun} does {home} describe as “{clue}”?",
    "I remember that one {noun} in {home} begins “{clue}”. What is it called?",
    "What is the name of the {noun} in {home} whose description begins “{clue}”?",
)
_DOES = (
    "According to {home}, what “{clue}”?",
    "I am looking in {home} for the {noun} that “{clue}”. What is it called?",
)
_LEANS_ON_CONTEXT = re.compile(r"\(|(See|Like|Same|Similar|Also|However|For example|Note|If so)\b")


class SearchWriter:
    def __init__(self, site: Site) -> None:
        self._site = site

    def subjects(self) -> Iterable[int]:
        concepts = enumerate(self._site.graph.concepts)
        return (n for n, each in concepts if each.definition and self._site.is_nameable(n))

    async def write(self, order: TaskOrder) -> TaskDraft:
        site, number = self._site, order.subject
        concept = site.graph.concepts[number]
        clue, forms = first_sentence(concept).removesuffix("."), _DESCRIBED
        own = rf"(?:The |An? )?{re.escape(concept.name)}(?:\(\))?(?: (?:module|function|command))?"
        if said := re.match(rf"{own}(?: [—–-] (.*)| ([a-z]{{2,}}s\b.*))", clue, re.I):  # noqa: RUF001
            clue, forms = (said[1], forms) if said[1] else (said[2], _DOES)
        is_cut = said is None and concept.kind != "term" and clue == first_sentence(concept)
        is_whole = not (
            is_cut or _LEANS_ON_CONTEXT.match(clue) or re.search(r"[“”]|:$|\bby [A-Z]$", clue)
        )
        require(is_whole and len(clue.split()) in CLUE_WORDS, Gate.NO_MATERIAL)
        require(site.library.count(clue) == 1, Gate.ONE_ANSWER)
        form = order.rng.choice(forms)
        prompt = form.format(noun=_noun(concept), home=site.home(number), clue=clue)
        keep_answer_out(prompt, concept.name)
        row = SynthesizedRow(
            type="search",
            prompt=prompt,
            answer=concept.name,
            sources=sources(site, [number]),
            form="described",
            clues=(clue,),
        )
        return TaskDraft(row, site.bundle)


def _noun(concept: Concept) -> str:
    if concept.kind != "term":
        return concept.kind
    written = concept.text.partition("\n")[0]
    if keyword := re.match("(class|exception|type|struct) ", written):
        return keyword[1]
    return "function" if re.search(r"\w\(", written) else "entry"
