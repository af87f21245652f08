"""Writes one-hop search tasks: find the entry that a definition, or an opening sentence, fits."""

from collections.abc import Iterable
from functools import cache

from rollouts.types.synthesized import SynthesizedRow
from synth.site import Site, first_sentence
from synth.tasks.definitions import Definition, definition_of, stands_alone
from synth.tasks.gates import Gate, keep_answer_out, require
from synth.tasks.options import option_of
from synth.tasks.traits import has_synonyms, traits_of
from synth.tasks.writer import TaskDraft, TaskOrder, sources

CLUE_WORDS = range(5, 31)
ENOUGH_DEFINITIONS = 500
"""A site with fewer is also asked about the opening sentences of its other entries."""

_QUESTIONS = {
    "does": (
        "In {home}, {which} {clue}?",
        "I am looking in {home} for the {noun} that {clue}. What is it called?",
    ),
    "to do": (
        "In {home}, {which} is used to {clue}?",
        "I need something to {clue}. According to {home}, {which} does that?",
    ),
    "is": ("Which {noun} does {home} describe as {clue}?",),
    "is a": ("What does {home} call {clue}?", "In {home}, what is the name for {clue}?"),
    "option does": ("In {home}, which option of {noun} {clue}?",),
    "option to do": (
        "According to {home}, which option tells {noun} to {clue}?",
        "I want {noun} to {clue}. Which option does {home} give for that?",
    ),
    "option is": ("In {home}, which option of {noun} means {clue}?",),
    "option is a": ("In {home}, which option of {noun} means {clue}?",),
    "begins": (
        "I remember that one {noun} in {home} begins {clue}. What is it called?",
        "What is the name of the {noun} in {home} whose description begins {clue}?",
    ),
}


class SearchWriter:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._definition = cache(lambda number: definition_of(site, number))

    def subjects(self) -> Iterable[int]:
        concepts = enumerate(self._site.graph.concepts)
        named = [
            number
            for number, each in concepts
            if each.definition and not has_synonyms(each.text) and self._has_name(number)
        ]
        defined = [each for each in named if self._definition(each)]
        return defined if len(defined) >= ENOUGH_DEFINITIONS else named

    async def write(self, order: TaskOrder) -> TaskDraft:
        site, number = self._site, order.subject
        concept, definition = site.graph.concepts[number], self._definition(number)
        clue = definition.words if definition else self._opening(number)
        require(len(clue.split()) in CLUE_WORDS, Gate.NO_MATERIAL)
        require(site.library.count(clue) == 1, Gate.ONE_ANSWER)
        noun, form = self._noun(number, definition), _form(definition)
        answer, *aliases = option.names if (option := option_of(site, number)) else [concept.name]
        if option:
            noun, form = option.program, f"option {form}"
            require(definition, Gate.NO_MATERIAL)
        prompt = order.rng.choice(_QUESTIONS[form]).format(
            noun=noun or "entry",
            which=f"which {noun}" if noun else "what",
            home=site.home(number),
            clue=definition.quoted if definition else f"“{clue}”",
        )
        keep_answer_out(prompt, answer)
        row = SynthesizedRow(
            type="search",
            prompt=prompt,
            answer=answer,
            aliases=tuple(aliases),
            sources=sources(site, [number]),
            form="described",
            clues=(clue,),
        )
        return TaskDraft(row, site.bundle)

    def _has_name(self, number: int) -> bool:
        return self._site.is_nameable(number) or bool(option_of(self._site, number))

    def _opening(self, number: int) -> str:
        concept = self._site.graph.concepts[number]
        clue = (sentence := first_sentence(concept)).removesuffix(".")
        is_whole = concept.kind == "term" or clue != sentence
        require(is_whole and stands_alone(clue), Gate.NO_MATERIAL)
        return clue

    def _noun(self, number: int, definition: Definition | None) -> str:
        entry, kind = self._site.library.entries[number], self._site.graph.concepts[number].kind
        if definition or kind == "term":
            return traits_of(entry.title, entry.text).noun
        return kind


def _form(definition: Definition | None) -> str:
    if not definition:
        return "begins"
    is_thing = definition.has_article and not definition.words.lower().startswith("the name")
    return "is a" if is_thing else definition.grammar
