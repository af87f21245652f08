"""Writes two-hop questions about an entry that is known only by its relation to a named one.

In "Pla is written in a certain language. Who made that one?", Pla's entry gives the language, and
only the language's entry gives the answer.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from rollouts.envs.synthesized.library import own_text, plain
from rollouts.types.synthesized import SynthesizedRow
from synth.graph.quantities import DEFAULT, VERSION_ADDED, VERSION_DEPRECATED, YEAR, quantities
from synth.site import Site
from synth.tasks import gates
from synth.tasks.gates import Gate, mentions, require
from synth.tasks.hops import Hops
from synth.tasks.relations import RELATIONS
from synth.tasks.traits import has_senses, has_synonyms
from synth.tasks.writer import sources, spoken

_QUANTITIES = {
    VERSION_ADDED: "in which version was {it} added?",
    VERSION_DEPRECATED: "in which version was {it} deprecated?",
    DEFAULT: "what is the default of {it}?",
    YEAR: "in which year was {it} {verb}?",
}
_OBJECTS = {
    "subclass": "what is the base class of {it}?",
    "made": "who made {it}?",
    "developed at": "where was {it} developed?",
    "written": "what is {it} written in?",
    "based": "what is {it} based on?",
    "derived": "what is {it} derived from?",
    "version": "what is {it} a version of?",
    "variant": "what is {it} a variant of?",
    "extension": "what is {it} an extension of?",
    "successor": "what did {it} succeed?",
    "replaced": "what replaced {it}?",
    "instead": "what should be used instead of {it}?",
    "from": "who is behind {it}?",
}


class Onward(NamedTuple):
    start: int
    relation: str
    subject: int
    asked: str
    """One of the subject's quantities, or one of its relations."""
    question: str
    answer: str


class OnwardQuestions:
    def __init__(self, site: Site, hops: Hops) -> None:
        self._site, self._hops = site, hops
        self._ways_to: dict[int, list[tuple[int, str]]] = defaultdict(list)
        for start, concept in enumerate(site.graph.concepts):
            is_one_thing = site.is_nameable(start) and not has_synonyms(concept.text)
            for each in hops.stated(start) if is_one_thing else ():
                if each.is_only and RELATIONS[each.relation].object is not None:
                    self._ways_to[each.target].append((start, each.relation))

    def about(self, subject: int) -> list[Onward]:
        ways = self._ways_to.get(subject, ())
        facts = [*self._facts(subject)] if ways else []
        return [Onward(*way, subject, *fact) for way in ways for fact in facts]

    def row(self, onward: Onward) -> SynthesizedRow:
        site, (start, relation, subject, asked, question, answer) = self._site, onward
        home, name, noun = site.home(subject), spoken(site, start), self._hops.noun(subject)
        if it := RELATIONS[relation].object:
            prompt = f"According to {home}, {question.format(it=it.format(name=name))}"
        else:
            require(noun, Gate.NO_MATERIAL)
            question = question.format(it=f"that {noun.rpartition(' ')[2]}")
            stated = f"{name} {RELATIONS[relation].predicate} a certain {noun}"
            prompt = f"According to {home}, {stated}. {question[0].upper()}{question[1:]}"
        require(not mentions(prompt, answer), Gate.ANSWER_IN_PROMPT)
        require(not mentions(prompt, site.titles[subject]), Gate.NEEDLESS_CLUE)
        require(not mentions(site.graph.concepts[start].text, answer), Gate.NEEDLESS_CLUE)
        clues = (site.titles[start], f"{relation}|{asked}")
        gates.hide_text_from_search(site, answer, [prompt, *clues, " ".join(clues)])
        return SynthesizedRow(
            type="bridge",
            prompt=prompt,
            answer=answer,
            sources=sources(site, [start, subject]),
            hops=2,
            form="onward",
            clues=clues,
        )

    def _facts(self, number: int) -> Iterator[tuple[str, str, str]]:
        """What can be asked about an entry: the attribute or relation, the question, the answer."""
        site, concept = self._site, self._site.graph.concepts[number]
        if has_senses(concept.text) or has_synonyms(concept.text):
            return
        own = {each.text for each in concept.facts if each.kind == "quantity"}
        for each in quantities(plain(own_text(site.library.entries[number].text))):
            if each.attribute in _QUANTITIES and each.text in own and not each.unit:
                verb = each.text.split()[0].lower().strip(",")
                question = _QUANTITIES[each.attribute].replace("{verb}", verb)
                yield each.attribute, question, each.written
        for stated in self._hops.stated(number):
            if stated.is_only and stated.relation in _OBJECTS:
                yield stated.relation, _OBJECTS[stated.relation], site.titles[stated.target]
