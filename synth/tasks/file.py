"""Writes a file of tasks from a graph."""

import asyncio
from contextlib import aclosing
from pathlib import Path
from typing import NamedTuple

import msgspec

from rollouts.analysis.progress import Progress
from rollouts.config.sources.synthesized import MixConfig
from synth.endpoint import Endpoint, ModelOptions
from synth.graph.store import read_graph
from synth.output import Output, Written, writing
from synth.site import Site, Split
from synth.tasks.difficulty import Policy, PolicyOptions
from synth.tasks.stream import Stream, WriterContext


class TaskRequest(NamedTuple):
    graph: Path
    out: Path
    tasks: int
    seed: int = 0
    mix: MixConfig = MixConfig()
    part: Split = Split()
    model: ModelOptions | None = None
    concepts: tuple[str, ...] = ()
    policy: PolicyOptions | None = None


def write_tasks(asked: TaskRequest, progress: Progress) -> Written:
    """Write the tasks. The file appears only once complete, and not at all if there are none."""
    progress.activity = "reading the graph"
    endpoint = Endpoint(asked.model, asked.graph) if asked.model else None
    policy = Policy(asked.policy) if asked.policy else None
    context = WriterContext(Site(read_graph(asked.graph)), endpoint, policy)

    async def write(output: Output) -> tuple[Stream, int]:
        if asked.concepts:
            progress.activity = "exploring the seed concepts"
            await context.explore(asked.concepts)
        stream = Stream(context, asked.mix, asked.part)
        return stream, await _fill(output, stream, asked.seed)

    with writing(asked, progress) as output:
        stream, multi_hop = asyncio.run(write(output))
    rejections = {
        str(kind): {str(gate): times for gate, times in gates.most_common()}
        for kind, gates in sorted(stream.rejections.items())
    }
    tasks, costs = dict(output.tasks), dict(endpoint.counts if endpoint else {})
    return Written(
        asked.tasks,
        tasks,
        multi_hop,
        rejections,
        [*stream.ran_out],
        stream.notices,
        costs,
        dict(policy.counts if policy else {}),
    )


async def _fill(output: Output, stream: Stream, seed: int) -> int:
    """Returns how many of the tasks are multi-hop."""
    multi_hop = 0
    async with aclosing(stream.distinct(seed)) as made:
        while output.has_room and (task := await anext(made, None)):
            output.add(task.row.type, msgspec.json.encode(task.row), task.bundle)
            multi_hop += task.row.hops > 1
    if not output.tasks:
        raise stream.no_task_error()
    return multi_hop
