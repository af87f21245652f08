"""Writes navigation tasks from a concept graph. The same seed always gives the same task.

The clue is the definition of an atomic concept, and the episode starts some levels above it.
Pages are cut down to a few links, of which one is on the route.
"""

import random
from collections import Counter
from pathlib import Path

import msgspec
from msgspec.structs import replace

from rollouts.envs.bundles import Bundle, BundlePage, write_bundle
from rollouts.envs.navigation import NavigationRow, solve
from rollouts.envs.protocol import Exchange, Task
from rollouts.errors import InputError
from rollouts.seeds import derive_seed
from synth.gates import rejection
from synth.graph import Concept

LINKS_PER_PAGE = 4
HOP_WEIGHTS = {1: 3, 2: 4, 3: 2, 4: 1}
"""Most tasks are short, and a few are several times as long."""
CLUE_WORDS = range(4, 15)
MAX_TRIES = 200

Part = tuple[float, float]
"""Each concept has a fixed place from 0 to 1. Tasks ask about those in this interval."""


class NavigationWriter:
    def __init__(self, concepts: list[Concept], part: Part = (0.0, 1.0)) -> None:
        self._concepts = concepts
        self._routes: dict[int, list[list[int]]] = {}  # by hops; each from its start to its goal
        for number, concept in enumerate(concepts):
            if concept.children or len(_clue(concept).split()) not in CLUE_WORDS:
                continue
            # By the clue, so that two pages which say the same are never on both sides.
            if not part[0] <= derive_seed(0, _clue(concept), bits=32) / 2**32 < part[1]:
                continue
            route = [number]
            while len(route) in HOP_WEIGHTS and (parent := concepts[route[0]].parent) is not None:
                route = [parent, *route]
                self._routes.setdefault(len(route) - 1, []).append(route)
        if not self._routes:
            raise InputError("the graph has no linked page with a short definition to ask about.")

    async def task(self, seed: int, bundles: Path) -> Task:
        row, bundle = await self._draw(seed)
        name = write_bundle(bundles, bundle)
        row = replace(row, id=f"{row.answer}@{name[:8]}", bundle=name)
        return Task(row.id, msgspec.json.encode(row).decode())

    async def solved_task(self, seed: int) -> list[Exchange]:
        exchanges = await solve(*await self._draw(seed))
        assert exchanges, "the gates have run the solver"
        return exchanges

    async def _draw(self, seed: int) -> tuple[NavigationRow, Bundle]:
        chance = random.Random(seed)
        depths = sorted(self._routes)
        rejected: Counter[str] = Counter()
        for _ in range(MAX_TRIES):
            [hops] = chance.choices(depths, [HOP_WEIGHTS[depth] for depth in depths])
            route = chance.choice(self._routes[hops])
            row, bundle = self._row(route), self._bundle(route, chance)
            gate = await rejection(row, bundle, _clue(self._concepts[route[-1]]))
            if gate is None:
                return row, bundle
            rejected[gate] += 1
        raise InputError(f"the graph gave no task in {MAX_TRIES} tries: {dict(rejected)}.")

    def _row(self, route: list[int]) -> NavigationRow:
        steps = [self._concepts[number] for number in route]
        labels = [
            label
            for concept, after in zip(steps, route[1:], strict=False)
            for label, child in concept.children.items()
            if child == after
        ]
        return NavigationRow(
            id="",
            prompt=f'Reply "open <link>" to reach the page that says: {_clue(steps[-1])}',
            answer=steps[-1].name,
            sources=tuple(concept.url for concept in steps),
            route=tuple(labels),
            bundle="",
        )

    def _bundle(self, route: list[int], chance: random.Random) -> Bundle:
        """Every page within the route's length of its start, so a wrong turn leads somewhere."""
        pages: list[BundlePage] = []
        queue = [(route[0], 1)]
        for number, depth in queue:
            concept, links = self._concepts[number], {}
            if depth < len(route):
                for label in _some_links(concept, route[depth], chance):
                    links[label] = len(queue)
                    queue.append((concept.children[label], depth + 1))
            pages.append(BundlePage(concept.name, concept.definition.text, links))
        return Bundle(tuple(pages))


def _some_links(concept: Concept, needed: int, chance: random.Random) -> list[str]:
    labels = chance.sample(list(concept.children), len(concept.children))
    labels.sort(key=lambda label: concept.children[label] != needed)
    shown = labels[:LINKS_PER_PAGE]
    return chance.sample(shown, len(shown))


def _clue(concept: Concept) -> str:
    sentence, stop, _ = concept.definition.text.partition(". ")
    return sentence + stop.strip()
