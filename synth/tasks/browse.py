"""Writes multi-hop browse tasks: follow a trail of links, each identified by a phrase beside it.

A trail is built backward from its answer, so that much-cited entries are no likelier as answers.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise, starmap
from random import Random

from rollouts.envs.synthesized.library import own_text, targets
from rollouts.types.synthesized import SynthesizedRow
from synth.site import Site
from synth.tasks import gates
from synth.tasks.clues import Clues, phrase_of
from synth.tasks.gates import Gate, RejectedError, require
from synth.tasks.writer import TaskDraft, TaskOrder, listed, sources, spoken

STEPS_PER_HOP = 20
"""The step budget, for each hop, of the search for one trail."""

_TWO = (
    "In {home}, which entry do I reach from {start} if I click the link {0}, and there the link "
    "{1}?",
    "I was reading about {start} in {home}, and followed the link {0}. From there I followed the "
    "one {1}. Where did I end up?",
    "Look up {start} in {home}, and follow the link {0}. On that entry, where does the link {1} "
    "lead?",
)
_MANY = (
    "I lost my place in {home}. I began at {start} and followed one link on each entry: the one "
    "{0}, then {rest}. Where did I end up?",
    "A colleague sent me these directions for {home}: start at {start}, take the link {0}, then "
    "the ones {rest}. Which entry did they mean?",
    "Yesterday I got from {start} to a useful entry of {home} in {count} clicks. The links came "
    "{all}, in that order. What was that entry called?",
)


class BrowseWriter:
    def __init__(self, site: Site) -> None:
        self._site, self._clues = site, Clues(site.library)
        self._cited_by: dict[int, list[int]] = {}
        for number, entry in enumerate(site.library.entries):
            for target in targets(own_text(entry.text)):
                self._cited_by.setdefault(target, []).append(number)
        self._ways_to = cache(self._find_ways_to)
        self._targets = cache(lambda number: set(targets(site.library.entries[number].text)))

    def subjects(self) -> Iterable[int]:
        return filter(self._site.is_nameable, sorted(self._cited_by))

    async def write(self, order: TaskOrder) -> TaskDraft:
        site, answer, rng = self._site, order.subject, order.rng
        trail = self._find_trail(answer, order.hops, rng)
        choices = [
            self._clues.of(trail[0])[trail[1]],
            *starmap(self._clues.hidden, pairwise(trail[1:])),
        ]
        clues = [max(rng.sample(each, len(each)), key=_clarity) for each in choices]
        prompt = self._prompt(trail[0], clues, rng)
        gates.keep_answer_out(prompt, site.titles[answer])
        self._require_every_clue(trail, clues)
        start, phrases = site.titles[trail[0]], [*map(phrase_of, clues)]
        queries = [prompt, start, " ".join([start, *phrases]), *phrases[-2:]]
        gates.hide_from_search(site, answer, queries)
        gates.hide_from_page_search(site, answer, prompt)
        row = SynthesizedRow(
            type="browse",
            prompt=prompt,
            answer=site.titles[answer],
            sources=sources(site, trail),
            hops=order.hops,
            form="trail",
            clues=(site.titles[trail[0]], *clues),
        )
        return TaskDraft(row, site.bundle)

    def _find_ways_to(self, number: int) -> list[int]:
        return [each for each in self._cited_by.get(number, ()) if number in self._clues.of(each)]

    def _find_trail(self, answer: int, hops: int, rng: Random) -> list[int]:
        """Find a trail to `answer`, depth first, in which no link skips ahead of the next hop."""

        def ways(number: int) -> Iterator[int]:
            return iter(rng.sample(self._ways_to(number), len(self._ways_to(number))))

        site, trail, untried = self._site, [answer], [ways(answer)]
        for _ in range(STEPS_PER_HOP * hops):
            fresh = (e for e in untried[-1] if e not in trail)
            before = next((e for e in fresh if self._targets(e).isdisjoint(trail[:-1])), None)
            if before is None:
                del trail[-1], untried[-1]
                if not trail:
                    break
            elif len(trail) < hops:
                if self._clues.hidden(before, trail[-1]):
                    trail.append(before)
                    untried.append(ways(before))
            elif site.is_nameable(before) and site.page(before) != site.page(answer):
                return [before, *reversed(trail)]
        raise RejectedError(Gate.NO_MATERIAL)

    def _require_every_clue(self, trail: list[int], clues: list[str]) -> None:
        """Require that each clue picks one link, and that the answer needs every clue."""
        for place, clue in enumerate(clues):
            require(self._clues.follow(trail[place], clue) == [trail[place + 1]], Gate.ONE_ANSWER)
            reached = {trail[place]}
            for later in clues[place + 1 :]:
                reached = {there for here in reached for there in self._clues.follow(here, later)}
            require(trail[-1] not in reached, Gate.NEEDLESS_CLUE)

    def _prompt(self, start: int, clues: list[str], rng: Random) -> str:
        quoted = ["{} “{}”".format(*each.split(" ", 1)) for each in clues]
        return rng.choice(_TWO if len(clues) == 2 else _MANY).format(
            *quoted,
            home=self._site.home(start),
            start=spoken(self._site, start),
            count=len(clues),
            all=listed(quoted, "and"),
            rest=listed(quoted[1:], "and"),
        )


def _clarity(clue: str) -> tuple[bool, bool]:
    return clue.startswith("after"), " " in phrase_of(clue)
