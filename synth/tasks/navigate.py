"""Tasks for very small models: go down from a concept to the one that a definition describes.

Pages are cut down to a few links, of which one is on the route.
"""

from collections.abc import Iterable
from itertools import islice, pairwise
from random import Random

import msgspec

from rollouts.envs.synthesized.navigation import Menu
from rollouts.types.synthesized import SynthesizedRow
from synth.site import Site, first_sentence
from synth.tasks.gates import Gate, mentions, require
from synth.tasks.writer import TaskDraft, TaskOrder, sources

LINKS_PER_PAGE = 4
CLUE_WORDS = range(4, 15)


class NavigateWriter:
    def __init__(self, site: Site) -> None:
        self._site, self._graph = site, site.graph

    def subjects(self) -> Iterable[int]:
        return (
            number
            for number, concept in enumerate(self._graph.concepts)
            if not self._graph.children[number]
            and len(first_sentence(concept).split()) in CLUE_WORDS
        )

    async def write(self, order: TaskOrder) -> TaskDraft:
        route = list(islice(self._graph.lineage(order.subject), order.hops + 1))[::-1]
        require(len(route) > order.hops, Gate.NO_MATERIAL)
        goal, menus = self._graph.concepts[order.subject], self._menus(route, order.rng)
        labels = [
            next(edge.label for edge in self._graph.children[above] if edge.child == below)
            for above, below in pairwise(route)
        ]
        clue = first_sentence(goal)
        prompt = f'Reply "open <link>" to reach the page that says: {clue}'
        require(not mentions(prompt, labels[-1]), Gate.ANSWER_IN_PROMPT)
        require(sum(clue in menu.text for menu in menus) == 1, Gate.ONE_ANSWER)
        require(len(menus[0].links) > 1, Gate.NEEDLESS_CLUE)
        row = SynthesizedRow(
            type="navigate",
            prompt=prompt,
            answer=goal.name,
            sources=sources(self._site, route),
            hops=order.hops,
            form="route",
            clues=tuple(labels),
        )
        return TaskDraft(row, msgspec.json.encode(menus))

    def _menus(self, route: list[int], rng: Random) -> list[Menu]:
        """Menus for all pages as deep as the route, so that a wrong link also leads somewhere."""
        menus: list[Menu] = []
        queue = [(route[0], 1)]
        for number, depth in queue:
            concept, links = self._graph.concepts[number], {}
            if depth < len(route):
                edges = rng.sample(self._graph.children[number], len(self._graph.children[number]))
                shown = sorted(edges, key=lambda e: e.child != route[depth])[:LINKS_PER_PAGE]
                for edge in rng.sample(shown, len(shown)):
                    links[edge.label] = len(queue)
                    queue.append((edge.child, depth + 1))
            menus.append(Menu(concept.name, concept.definition, links))
        return menus
