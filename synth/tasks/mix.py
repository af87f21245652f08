"""Turns a stated mix into cells, each with a weight and the concepts that it draws from."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from difflib import get_close_matches
from itertools import product
from typing import NamedTuple

from rollouts.base.errors import InputError
from rollouts.config.sources.synthesized import MixConfig, span_of
from rollouts.envs.synthesized.library import normal
from rollouts.types.synthesized import TaskType
from synth.site import Site, Split

DEFAULT_TYPES: dict[TaskType, float] = {
    "search": 25,
    "browse": 45,
    "compare": 15,
    "aggregate": 10,
    "repair": 5,
}
DEFAULT_HOPS: dict[TaskType, dict[str, float]] = {
    "browse": {"2-3": 6, "4-8": 3, "9-36": 1},
    "navigate": {"1": 3, "2": 4, "3": 2, "4": 1},
}
_POSSIBLE_HOPS: dict[TaskType, range] = {"browse": range(2, 1000), "navigate": range(1, 7)}


class Cell(NamedTuple):
    type: TaskType
    hops: range
    weight: float
    subjects: list[int]


def cells_of(
    site: Site,
    mix: MixConfig,
    subjects: Callable[[TaskType], Iterable[int]],
    part: Split,
) -> Iterator[Cell]:
    """The mix's cells that have at least one subject. `mix.types` must be filled in."""
    everything = range(len(site.graph.concepts))
    domains = [(_domain(site, name), weight) for name, weight in mix.domains.items()]
    depths = [(_at_depth(site, span_of(key)), weight) for key, weight in mix.depths.items()]
    for kind, share in mix.types.items():
        usable = [each for each in subjects(kind) if site.is_in(part, each)]
        choices = product(domains or [(everything, 1)], depths or [(everything, 1)])
        for (domain, one), (depth, other) in choices:
            if pool := [each for each in usable if each in domain and each in depth]:
                for hops, third in _hops(kind, mix.hops):
                    yield Cell(kind, hops, share * one * other * third, pool)


def _hops(kind: TaskType, stated: Mapping[str, float]) -> list[tuple[range, float]]:
    if kind not in DEFAULT_HOPS:
        return [(range(1, 2), 1.0)]
    weights, possible = stated or DEFAULT_HOPS[kind], _POSSIBLE_HOPS[kind]
    for key in weights:
        if not (span_of(key)[0] in possible and span_of(key)[-1] in possible):
            raise InputError(
                f"hops {key}: a {kind} task has {possible[0]} to {possible[-1]} hops. A task of "
                "one hop has the type search."
            )
    return [(span_of(key), weight / sum(weights.values())) for key, weight in weights.items()]


def _domain(site: Site, name: str) -> Container[int]:
    names = [normal(each.name) for each in site.graph.concepts]
    if roots := [number for number, each in enumerate(names) if each == normal(name)]:
        return site.graph.below(roots)
    broad = [
        e.name for e, parts in zip(site.graph.concepts, site.graph.children, strict=True) if parts
    ]
    nearest = get_close_matches(name, broad, n=1, cutoff=0) or [site.titles[0]]
    raise InputError(f"the graph has no domain {name!r}. Did you mean {nearest[0]!r}?")


def _at_depth(site: Site, depths: range) -> Container[int]:
    numbers = range(len(site.graph.concepts))
    return {each for each in numbers if len(list(site.graph.lineage(each))) - 1 in depths}
