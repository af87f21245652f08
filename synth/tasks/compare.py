"""Writes tasks that compare or add up facts from several pages."""

import re
from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal
from functools import cache, partial
from itertools import combinations

from rollouts.envs.synthesized.browsing import RESULTS, SCREEN_CHARS, results
from rollouts.envs.synthesized.library import own_text, targets
from rollouts.types.synthesized import SynthesizedRow
from synth.graph.phrases import FUNCTION_WORDS
from synth.graph.quantities import (
    DEFAULT,
    IN_PROSE,
    PARAMETERS,
    VERSION_ADDED,
    VERSION_DEPRECATED,
    YEAR,
    Quantity,
    quantities,
)
from synth.site import Site
from synth.tasks import gates
from synth.tasks.gates import Gate, RejectedError, require
from synth.tasks.traits import traits_of
from synth.tasks.writer import TaskDraft, TaskOrder, listed, sources, spoken_alike

MAX_ENTRY_CHARS = 4 * SCREEN_CHARS
CANDIDATES = (3, 4, 4, 5, 5)
TRIES = 40
ENOUGH_FACTS = 30
"""Where so many entries state another fact, their numbers of parameters are not compared."""

_QUESTIONS = {
    VERSION_ADDED: {
        "least": "According to {home}, which has been around the longest: {any}?",
        "most": "According to {home}, which was added most recently: {any}?",
        "order": "Going by {home}, in what order were {all} added, oldest first?",
    },
    VERSION_DEPRECATED: {
        "least": "According to {home}, which was deprecated first: {any}?",
        "most": "According to {home}, which was deprecated most recently: {any}?",
        "order": "Going by {home}, in what order were {all} deprecated, earliest first?",
    },
    YEAR: {
        "least": "According to {home}, which came first: {any}?",
        "most": "According to {home}, which is the most recent: {any}?",
        "order": "Going by {home}, in what order did {all} appear, oldest first?",
    },
    PARAMETERS: {
        "least": "Counting optional ones, which takes the fewest parameters in {home}: {any}?",
        "most": "Counting optional ones, which takes the most parameters in {home}: {any}?",
        "order": "Going by {home}, can you rank {all} from the fewest parameters to the most?",
        "total": "I have to write wrappers for {all}. Going by {home}, how many parameters is "
        "that in all, optional ones included?",
    },
    DEFAULT: {
        "least": "According to {home}, which has the lowest default: {any}?",
        "most": "According to {home}, which has the highest default: {any}?",
        "order": "Going by {home}, can you rank {all} by their defaults, lowest first?",
        "total": "According to {home}, what do the defaults of {all} add up to{unit}?",
    },
}
_ANY_ATTRIBUTE = {
    "least": "According to {home}, which has the lowest {attribute}: {any}?",
    "most": "According to {home}, which has the highest {attribute}: {any}?",
    "order": "Going by {home}, can you rank {all} by {attribute}, lowest first?",
    "total": "According to {home}, what is the total {attribute} of {all}{unit}?",
}
_SHARED = (
    "In {home}, {all} both refer to one and the same entry. Which is it?",
    "I am reading about {all} in {home}. What is the one thing that both of them link to?",
)


class Facts:
    """The quantities that a site states, indexed by concept and by each concept's ancestors."""

    def __init__(self, site: Site) -> None:
        self._site, self._marks = site, cache(partial(_marks, site))
        self._peers = cache(self._find_peers)
        self.of: dict[int, list[Quantity]] = {}
        self._holders: dict[tuple[str, str, int], list[tuple[int, Quantity]]] = defaultdict(list)
        for number, concept in enumerate(site.graph.concepts):
            stated = {e.text.replace("\n", ": ") for e in concept.facts if e.kind == "quantity"}
            if stated and site.is_nameable(number) and len(concept.text) <= MAX_ENTRY_CHARS:
                # A section's default is that of something in it.
                self.of[number] = [
                    each
                    for each in quantities(concept.text)
                    if each.text in stated
                    and (each.attribute, concept.kind) != (DEFAULT, "section")
                ]
                for each in self.of[number]:
                    for ancestor in site.graph.lineage(number):
                        self._holders[each.attribute, each.unit, ancestor].append((number, each))

    def leave_out_parameters(self) -> None:
        others = {n: [e for e in own if e.attribute != PARAMETERS] for n, own in self.of.items()}
        if sum(map(bool, others.values())) >= ENOUGH_FACTS:
            self.of = {number: own for number, own in others.items() if own}

    def draft(self, order: TaskOrder, forms: list[str]) -> TaskDraft:
        site, rng = self._site, order.rng
        askable = [
            (each, form)
            for each in self.of.get(order.subject, ())
            for form in forms
            if form != "total" or each.unit or each.attribute == PARAMETERS
        ]
        require(askable, Gate.NO_MATERIAL)
        own, form = rng.choice(askable)
        held = self._pick_peers(order, own, form)
        numbers = rng.sample(list(held), len(held))
        names = spoken_alike(site, numbers)
        prompt = _QUESTIONS.get(own.attribute, _ANY_ATTRIBUTE)[form].format(
            home=site.home(order.subject),
            any=listed(names, "or"),
            all=listed(names, "and"),
            attribute=own.attribute,
            unit=f", in {own.unit}" * bool(own.unit),
        )
        answer = answer_of(form, {site.titles[each]: held[each].value for each in numbers})
        if form == "total":
            gates.keep_answer_out(prompt, answer)
        self._require_reading(prompt, answer, {each: held[each] for each in numbers})
        row = SynthesizedRow(
            type="aggregate" if form == "total" else "compare",
            prompt=prompt,
            answer=answer,
            sources=sources(site, numbers),
            hops=len(numbers),
            form=f"{form} {own.attribute}",
            clues=tuple(site.titles[each] for each in numbers),
        )
        return TaskDraft(row, site.bundle)

    def _require_reading(self, prompt: str, answer: str, held: dict[int, Quantity]) -> None:
        """Reject a task whose answer shows in the question's order, or in a search for it."""
        site = self._site
        require(answer != ", ".join(site.titles[each] for each in held), Gate.ANSWER_IN_PROMPT)
        found = site.library.search(prompt, 2 * RESULTS)
        ranked, shown = [site.titles[e] for e in found if e in held], results(site.library, found)
        require(answer not in (*ranked[:1], ", ".join(ranked)), Gate.ONE_SEARCH)
        require(sum(each.text in shown for each in held.values()) < 2, Gate.ONE_SEARCH)

    def _pick_peers(self, order: TaskOrder, own: Quantity, form: str) -> dict[int, Quantity]:
        """Pick nearby concepts to compare with, each on its own page and with its own value."""
        site, wanted = self._site, order.rng.choice(CANDIDATES)
        held = {order.subject: own}
        for ancestor in site.graph.lineage(order.subject):
            near = self._peers(own.attribute, own.unit, ancestor, self._marks(order.subject, own))
            for number, other in order.rng.sample(near, min(TRIES, len(near))):
                fits = {"least": other.value > own.value, "most": other.value < own.value}
                is_apart = all(
                    site.page(number) != site.page(each) and other.value != quantity.value
                    for each, quantity in held.items()
                )
                adds = form != "total" or (any(other.value) and any(own.value))
                if fits.get(form, adds) and is_apart and site.is_in(order.part, number):
                    held[number] = other
                    if len(held) == wanted:
                        return held
        require(len(held) >= min(CANDIDATES), Gate.NO_MATERIAL)
        return held

    def _find_peers(
        self, attribute: str, unit: str, ancestor: int, marks: frozenset[str]
    ) -> list[tuple[int, Quantity]]:
        return [e for e in self._holders[attribute, unit, ancestor] if marks & self._marks(*e)]


def _marks(site: Site, number: int, quantity: Quantity) -> frozenset[str]:
    """Two entries are worth comparing if they share one of these.

    Years are compared within a kind. For versions and bare defaults, the names must also begin or
    end alike.
    """
    if quantity.unit or quantity.attribute not in IN_PROSE:
        return frozenset(["any"])
    entry = site.library.entries[number]
    kind = traits_of(entry.title, entry.text).noun.rpartition(" ")[2]
    if quantity.attribute == YEAR:
        return frozenset(filter(None, [kind]))
    words = re.split(r"[\W_]+", entry.title.lower())
    ends = (e for e in (words[0], words[-1]) if len(e) > 2 and not re.fullmatch(FUNCTION_WORDS, e))
    return frozenset(f"{kind} {each}" for each in ends)


def answer_of(form: str, values: dict[str, tuple[Decimal, ...]]) -> str:
    if form == "total":
        return f"{sum((value[0] for value in values.values()), Decimal()).normalize():f}"
    ranked = sorted(values, key=values.__getitem__)
    return {"least": ranked[0], "most": ranked[-1], "order": ", ".join(ranked)}[form]


class CompareWriter:
    def __init__(self, site: Site) -> None:
        self._facts = Facts(site)
        self._facts.leave_out_parameters()

    def subjects(self) -> Iterable[int]:
        return self._facts.of

    async def write(self, order: TaskOrder) -> TaskDraft:
        return self._facts.draft(order, ["least", "most", "order", "order"])


class AggregateWriter:
    """Writes tasks that ask for a total, or for the one entry that two others both cite."""

    def __init__(self, site: Site) -> None:
        self._site, self._facts = site, Facts(site)
        self._cites = cache(lambda n: set(targets(own_text(site.library.entries[n].text))))
        self._cited_by: dict[int, list[int]] = defaultdict(list)
        for number, entry in enumerate(site.library.entries):
            is_prose = entry.summary and len(entry.text) <= MAX_ENTRY_CHARS
            is_fit = is_prose and site.is_nameable(number)
            for target in self._cites(number) if is_fit and len(self._cites(number)) > 1 else ():
                if number not in site.graph.lineage(target):
                    self._cited_by[target].append(number)

    def subjects(self) -> Iterable[int]:
        cited = (number for number, others in self._cited_by.items() if len(others) > 1)
        return sorted({*self._facts.of, *filter(self._site.is_nameable, cited)})

    async def write(self, order: TaskOrder) -> TaskDraft:
        can_be_shared = len(self._cited_by.get(order.subject, ())) > 1
        if can_be_shared and (order.subject not in self._facts.of or order.rng.random() < 0.5):
            return self._shared(order)
        return self._facts.draft(order, ["total"])

    def _in_common(self, one: int, other: int) -> set[int]:
        """The entries that both link to. A common parent counts, as both show a link to it."""
        entries = self._site.library.entries
        return set(targets(entries[one].text)) & set(targets(entries[other].text))

    def _shared(self, order: TaskOrder) -> TaskDraft:
        site, answer, citing = self._site, order.subject, self._cited_by[order.subject]
        pairs = combinations(order.rng.sample(citing, min(8, len(citing))), 2)
        apart = [e for e in pairs if len({site.page(n) for n in (*e, answer)}) == 3]
        require(apart, Gate.NO_MATERIAL)
        pair = next((e for e in apart if self._in_common(*e) == {answer}), None)
        if pair is None:
            raise RejectedError(Gate.ONE_ANSWER)
        names = listed(spoken_alike(site, pair), "and")
        prompt = order.rng.choice(_SHARED).format(home=site.home(pair[0]), all=names)
        gates.keep_answer_out(prompt, site.titles[answer])
        gates.hide_from_search(site, answer, [prompt, *(site.titles[each] for each in pair)])
        gates.hide_from_page_search(site, answer, prompt)
        row = SynthesizedRow(
            type="aggregate",
            prompt=prompt,
            answer=site.titles[answer],
            sources=sources(site, [*pair, answer]),
            hops=2,
            form="shared",
            clues=tuple(site.titles[each] for each in pair),
        )
        return TaskDraft(row, site.bundle)
