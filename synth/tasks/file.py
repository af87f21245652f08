"""Writes a task file, with its bundles in a folder beside it."""

import asyncio
from collections import Counter
from contextlib import aclosing
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from rollouts.config import MixConfig
from rollouts.durable import replacing
from rollouts.envs.bundles import bundles_beside, write_bundle
from rollouts.errors import InputError
from rollouts.report.progress import Progress
from synth.endpoint import Endpoint, ModelOptions
from synth.graph.store import read_graph
from synth.site import Part, Site
from synth.tasks.stream import Stream, Workroom


class Commission(NamedTuple):
    graph: Path
    out: Path
    tasks: int
    seed: int = 0
    mix: MixConfig = MixConfig()
    part: Part = Part()
    model: ModelOptions | None = None


class Written(Struct):
    asked: int
    tasks: dict[str, int]
    multi_hop: int
    rejections: dict[str, dict[str, int]]
    """By type and gate."""
    ran_out: list[str]
    """The parts of the mix that had no more to give."""
    notices: list[str]
    model: dict[str, int]


def write_tasks(asked: Commission, progress: Progress) -> Written:
    """The file appears only when it is whole, and not at all if there is no task."""
    progress.activity = "reading the graph"
    endpoint = Endpoint(asked.model, asked.graph) if asked.model else None
    room = Workroom(Site(read_graph(asked.graph)), endpoint)
    stream = Stream(room, asked.mix, asked.part)
    try:
        tasks, multi_hop = asyncio.run(_write(asked, stream, progress))
    except OSError as error:
        raise InputError(f"{error.filename or asked.out}: {error.strerror}.") from error
    rejections = {
        str(kind): {str(gate): times for gate, times in gates.most_common()}
        for kind, gates in sorted(stream.rejections.items())
    }
    costs = dict(endpoint.counts if endpoint else {})
    return Written(
        asked.tasks, dict(tasks), multi_hop, rejections, [*stream.ran_out], stream.notices, costs
    )


async def _write(asked: Commission, stream: Stream, progress: Progress) -> tuple[Counter[str], int]:
    tasks, multi_hop = Counter[str](), 0
    with replacing(asked.out) as partial, partial.open("wb") as file:
        async with aclosing(stream.distinct(asked.seed)) as made:
            while tasks.total() < asked.tasks and (task := await anext(made, None)):
                write_bundle(bundles_beside(asked.out), task.bundle)
                file.write(msgspec.json.encode(task.row) + b"\n")
                tasks[task.row.type] += 1
                multi_hop += task.row.hops > 1
                progress.activity = f"writing task {tasks.total():,} of {asked.tasks:,}"
                progress.keep_alive()
        if not tasks:
            raise stream.barren()
    return tasks, multi_hop
