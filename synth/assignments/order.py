"""What a generator is asked for, and the subject matter that it may draw on."""

from collections.abc import Sequence
from itertools import product
from random import Random
from typing import NamedTuple

from rollouts.envs.assignments.protocol import AssignmentBundle
from synth.site import Site, Split, first_sentence

MAX_NAME_CHARS = 28
MAX_SUMMARY_CHARS = 200

_PLACES = """Harbour Orchard Summit Meadow Canyon Glacier Lagoon Prairie Tundra Delta Forest Island
Valley Desert Ridge Marsh Estuary Plateau Fjord Dune"""
_WORKS = """survey rollout audit migration pilot redesign tender archive workshop inventory campaign
prototype upgrade handbook trial census lease exhibit repair study"""


class Subject(NamedTuple):
    name: str
    summary: str
    url: str = ""


class AssignmentOrder(NamedTuple):
    form: str
    difficulty: int
    rng: Random
    known: Sequence[Subject] = ()

    def subjects(self, count: int) -> list[Subject]:
        """Draw subjects with distinct names, adding invented ones if the graph has too few."""
        chosen = self.rng.sample(self.known, min(count, len(self.known)))
        taken = {each.name.casefold() for each in chosen}
        spare = [each for each in _INVENTED if each.name.casefold() not in taken]
        return chosen + self.rng.sample(spare, count - len(chosen))


class AssignmentDraft(NamedTuple):
    prompt: str
    brief: AssignmentBundle
    subjects: Sequence[Subject] = ()


_INVENTED = [
    Subject(f"{place} {work}", f"This is the plan for the {work} at the {place} site.")
    for place, work in product(_PLACES.split(), _WORKS.split())
]


def subjects_of(site: Site, part: Split) -> list[Subject]:
    return [
        Subject(concept.name, " ".join(summary.split())[:MAX_SUMMARY_CHARS], concept.url)
        for number, concept in enumerate(site.graph.concepts)
        if len(concept.name) <= MAX_NAME_CHARS
        and concept.name.split() == concept.name.split(" ")
        and (summary := first_sentence(concept))
        and site.is_nameable(number)
        and site.is_in(part, number)
    ]
