"""Sources whose tasks the synthesis workers write: from a graph, or as assignments."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

from rollouts.base.errors import InputError
from rollouts.config.sources.common import SourceConfig
from rollouts.config.values import Move, PositiveFloat, Text, absolute, server_url
from rollouts.scheduler.config import Positive
from rollouts.types.synthesized import FORMS, MAX_DIFFICULTY, AssignmentType, TaskType


class MixConfig(Struct, frozen=True):
    """Weights, by name or by a span such as "4-8". An empty table leaves the default."""

    types: dict[TaskType, PositiveFloat] = {}
    domains: dict[str, PositiveFloat] = {}
    depths: dict[str, PositiveFloat] = {}
    hops: dict[str, PositiveFloat] = {}


class WriterConfig(Struct, frozen=True, kw_only=True):
    """The model that writes a graph's `written` tasks during a run."""

    url: Text
    model: Text
    budget_tokens: Positive = 1_000_000
    concepts: tuple[Text, ...] = ()


class SynthesizedSource(SourceConfig, frozen=True, kw_only=True):
    graph: Text | None = None
    held_out: Annotated[float, Meta(ge=0, lt=1)] = 0.0

    def anchored(self, folder: Path, key: str) -> Self:
        if self.held_out and not self.graph:
            raise InputError(f"{key}.held_out is for a graph. Remove it.")
        return self.with_data_moved(lambda path: absolute(path, folder))

    def with_data_moved(self, move: Move) -> Self:
        return replace(self, graph=self.graph and move(self.graph))


class GraphSource(SynthesizedSource, frozen=True, kw_only=True, tag="graph"):
    graph: Text
    mix: MixConfig = MixConfig()
    writer: WriterConfig | None = None

    @property
    def origin(self) -> str:
        return self.graph

    def anchored(self, folder: Path, key: str) -> Self:
        check_mix(self.mix, f"{key}.mix.")
        writer, types = self.writer, self.mix.types
        if "written" in types and not writer:
            raise InputError(f"{key}: written tasks need writer.url and writer.model. Set them.")
        if writer and types and "written" not in types:
            raise InputError(f"{key}.writer has no effect. Give written a weight in mix.types.")
        if writer and self.eval:
            raise InputError(
                f"{key}.writer: an evaluation needs the same tasks each time. Write them to a "
                "file, with `rollover synth --eval`."
            )
        writer = writer and replace(writer, url=server_url(writer.url, f"{key}.writer.url"))
        return replace(super().anchored(folder, key), writer=writer)


class AssignmentSource(SynthesizedSource, frozen=True, kw_only=True, tag="type"):
    type: AssignmentType
    difficulty: Annotated[int, Meta(ge=1, le=MAX_DIFFICULTY)] | None = None
    forms: tuple[Text, ...] = ()

    @property
    def origin(self) -> str:
        return self.type

    def anchored(self, folder: Path, key: str) -> Self:
        try:
            check_assignments(self.type, self.forms, bool(self.graph))
        except InputError as error:
            raise InputError(f"{key}: {error}") from error
        return super().anchored(folder, key)


def span_of(key: str) -> range:
    """Parses "4" or "4-8" into an inclusive range. Any other text gives an empty range."""
    ends = re.fullmatch(r"(\d{1,6})(?:-(\d{1,6}))?", key)
    return range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else range(0)


def check_mix(mix: MixConfig, prefix: str) -> None:
    for name, weights in {"depths": mix.depths, "hops": mix.hops}.items():
        for key in weights:
            if not span_of(key):
                raise InputError(f"{prefix}{name}: write {key!r} as a number, or as in 4-8.")
    if (
        mix.hops
        and mix.types
        and not mix.types.keys() & {"bridge", "mention", "browse", "navigate", "written"}
    ):
        raise InputError(
            f"{prefix}hops is for bridge, mention, browse, navigate and written tasks."
        )


def check_assignments(kind: AssignmentType, forms: Sequence[str], has_graph: bool) -> None:
    for form in forms:
        if form not in FORMS[kind]:
            raise InputError(f"{kind} tasks have no form {form!r}. Use {', '.join(FORMS[kind])}.")
    if has_graph and kind in ("kernel", "research"):
        raise InputError(f"{kind} tasks take nothing from a graph. Leave it out.")
