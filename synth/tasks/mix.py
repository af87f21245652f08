"""Turns a stated mix into cells, each with a weight and the concepts that it draws from."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from difflib import get_close_matches
from itertools import product
from typing import NamedTuple

from msgspec.structs import replace

from rollouts.base.errors import InputError
from rollouts.config.sources.synthesized import MixConfig, span_of
from rollouts.envs.synthesized.library import normal
from rollouts.sandbox.bubblewrap import sandbox_problem
from rollouts.types.synthesized import TaskType
from synth.site import Site, Split

DEFAULT_TYPES: dict[TaskType, float] = {
    "search": 20,
    "bridge": 55,
    "mention": 3,
    "browse": 4,
    "compare": 13,
    "repair": 5,
}
WRITTEN_WEIGHT = 25
FULL_BRIDGE_SUBJECTS = 2500
"""About a quarter of these pass the gates."""
DEFAULT_HOPS: dict[TaskType, dict[str, float]] = {
    "bridge": {"2": 9, "3": 1},
    "mention": {"2": 9, "3": 1},
    "written": {"1": 1, "2": 1},
    "browse": {"2-3": 6, "4-8": 3, "9-36": 1},
    "navigate": {"1": 3, "2": 4, "3": 2, "4": 1},
}
_POSSIBLE_HOPS: dict[TaskType, range] = {"browse": range(2, 1000), "navigate": range(1, 7)}
_SHORT_HOPS: dict[TaskType, range] = {
    "bridge": range(2, 4),
    "mention": range(2, 4),
    "written": range(1, 3),
}
"""These types take what they can of the stated hops, or else their default."""


class Cell(NamedTuple):
    type: TaskType
    hops: range
    weight: float
    subjects: list[int]

    @property
    def name(self) -> str:
        hops = "-".join(map(str, dict.fromkeys((self.hops[0], self.hops[-1]))))
        return f"{self.type} ({hops} hops)" if self.type in DEFAULT_HOPS else self.type


def default_types(mix: MixConfig, has_model: bool, notices: list[str]) -> dict[TaskType, float]:
    types = dict(DEFAULT_TYPES)
    if has_model:
        types["written"] = WRITTEN_WEIGHT
    if mix.hops and not short_hops("bridge", mix.hops):  # only trails are that long
        types["browse"] += types.pop("bridge") + types.pop("mention")
    if problem := sandbox_problem():
        del types["repair"]
        notices.append(f"There are no repair tasks, because {problem}")
    return types


def without_model(mix: MixConfig) -> MixConfig | None:
    """The structural part of a mix, or None if it has only written tasks."""
    if "written" not in mix.types:
        return mix
    types = {kind: weight for kind, weight in mix.types.items() if kind != "written"}
    return (
        replace(mix, types=types, hops=mix.hops if _takes(types, mix.hops) else {})
        if types
        else None
    )


def _takes(types: Iterable[TaskType], hops: Mapping[str, float]) -> bool:
    return any(e in _POSSIBLE_HOPS or (e in _SHORT_HOPS and short_hops(e, hops)) for e in types)


def by_supply(cells: list[Cell]) -> list[Cell]:
    """The default mix's cells. A site with few bridges gets fewer, or a run would repeat them."""
    kept = [
        each._replace(weight=each.weight * min(1, len(each.subjects) / FULL_BRIDGE_SUBJECTS))
        if each.type == "bridge"
        else each
        for each in cells
    ]
    return filled_by_search(kept, sum(each.weight for each in cells))


def filled_by_search(cells: list[Cell], total: float) -> list[Cell]:
    """Gives `search`, which is plentiful, the weight that is missing, so no other type grows."""
    own = sum(each.weight for each in cells if each.type == "search")
    missing = total - sum(each.weight for each in cells)
    return [
        e._replace(weight=e.weight * (1 + missing / own)) if e.type == "search" and own else e
        for e in cells
    ]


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
    if mix.hops and not _takes(mix.types, mix.hops):
        raise InputError("hops: a bridge task has 2 or 3, and a written one 1 or 2.")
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
    if kind in _SHORT_HOPS:
        spans = short_hops(kind, stated) or short_hops(kind, DEFAULT_HOPS[kind])
        return [(span, weight / sum(each for _, each in spans)) for span, weight in spans]
    weights, possible = stated or DEFAULT_HOPS[kind], _POSSIBLE_HOPS[kind]
    for key in weights:
        if not (span_of(key)[0] in possible and span_of(key)[-1] in possible):
            raise InputError(
                f"hops {key}: a {kind} task has {possible[0]} to {possible[-1]} hops. A task of "
                "one hop has the type search."
            )
    return [(span_of(key), weight / sum(weights.values())) for key, weight in weights.items()]


def short_hops(kind: TaskType, stated: Mapping[str, float]) -> list[tuple[range, float]]:
    """The stated spans of hops, cut to what a task of this type can have."""
    fitting = (([n for n in _SHORT_HOPS[kind] if n in span_of(k)], w) for k, w in stated.items())
    return [(range(hops[0], hops[-1] + 1), weight) for hops, weight in fitting if hops]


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
