"""`rollover check`, with the graph and assignment sources. Their modules are imported on demand."""

import asyncio
from collections.abc import Callable
from functools import cache
from pathlib import Path

from rollouts.analysis.check.samples import SAMPLE_TASKS, Check, Samples, check
from rollouts.base.seeds import task_seed
from rollouts.config.schema import Config
from rollouts.config.sources.synthesized import AssignmentSource, GraphSource
from synth.graph.concepts import Graph


def check_all(config: Config, replies: Path | None = None) -> Check:
    generated, read = {}, cache(_read_graph)
    for number, source in enumerate(config.tasks):
        if isinstance(source, AssignmentSource):
            generated[number] = asyncio.run(_samples(config, number, read))
        elif isinstance(source, GraphSource):
            read(Path(source.graph))
    return check(config, generated, replies)


async def _samples(config: Config, number: int, read: Callable[[Path], Graph]) -> Samples:
    from synth.assignments.generator import SourceGenerator

    generator = SourceGenerator(config, number, read)
    seeds = (task_seed(config.seed, number, each) for each in range(SAMPLE_TASKS))
    return Samples([await generator.task(each) for each in seeds], generator.notices)


def _read_graph(folder: Path) -> Graph:
    from synth.graph.store import read_graph

    return read_graph(folder)
