"""Reads an update's batch, and puts each rank's share of it in Ray's object store.

The driver commits sampled tokens meanwhile, so all of this gives way after each trajectory, and
holds no transaction open when it does.
"""

import asyncio
from collections.abc import Awaitable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import ray
from msgspec.structs import replace
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster.actors.trainer import Parcels, ScoreParcels
from cluster.nodes import put, this_node
from rollouts.base.mailbox import Mailbox
from rollouts.config.schema import Config
from rollouts.driver.coordinator import Coordinator
from rollouts.scheduler.commands import StartUpdate
from rollouts.store.batch import (
    SegmentTokens,
    batch_of,
    examples_again,
    examples_of,
    read_segments,
    score_requests_of,
)
from rollouts.store.records import UpdateRecord
from rollouts.store.run_dir import RunDir
from rollouts.store.trajectories import batches_of
from rollouts.trainer.shares import added_tokens, shares_of
from rollouts.types.examples import Example, ScoreRequest, Segment
from rollouts.types.trajectory import Batch

T = TypeVar("T")

PARCEL_TOKENS = 200_000
"""A share travels in objects of about this many tokens, each of which is copied in milliseconds."""


class BatchReader:
    def __init__(self, coordinator: Coordinator, config: Config) -> None:
        self._coordinator, self._config = coordinator, config
        self._released: Mailbox[int] = Mailbox()
        self._segments: dict[int, list[SegmentTokens] | None] = {}

    def expect(self, trajectory: int) -> None:
        """Reads a released trajectory ahead of its update, so that the trainer need not wait."""
        self._segments[trajectory] = None
        self._released.put(trajectory)

    def forget(self, trajectory: int) -> None:
        self._segments.pop(trajectory, None)

    async def read_ahead(self) -> None:
        while True:
            for trajectory in await self._released.take():
                if trajectory in self._segments:
                    self._segments[trajectory] = self._read(trajectory)
                    await asyncio.sleep(0)

    async def examples(
        self, command: StartUpdate
    ) -> tuple[dict[Segment, Example], dict[Segment, ScoreRequest]]:
        examples: dict[Segment, Example] = {}
        score_requests: dict[Segment, ScoreRequest] = {}
        for place, member in enumerate(command.members):
            segments, status = self._read(member.trajectory), self._coordinator.status
            self.forget(member.trajectory)
            examples |= (own := examples_of(segments, place, command, status.max_context))
            with self._coordinator.view() as view:
                score_requests |= score_requests_of(view, own, self._config)
            await asyncio.sleep(0)
        return examples, score_requests

    async def batch(self, command: StartUpdate, scored: Mapping[int, bytes]) -> Batch:
        """The batch as a user's own trainer gets it."""
        rows = []
        for member in command.members:
            with self._coordinator.view() as view:
                rows += batch_of(view, replace(command, members=(member,)), scored).trajectories
            await asyncio.sleep(0)
        return Batch(
            version=command.version, trajectories=rows, sampled_tokens=command.sampled_tokens
        )

    def _read(self, trajectory: int) -> list[SegmentTokens]:
        with self._coordinator.view() as view:
            return self._segments.get(trajectory) or read_segments(view, trajectory)


async def committed_examples(
    run_dir: RunDir, update: UpdateRecord, config: Config
) -> list[Example]:
    """The examples of an update that must be made again. Another process decodes their rows."""
    here = NodeAffinitySchedulingStrategy(this_node(), soft=False)
    read: Any = ray.remote(_read_committed)
    stream = read.options(num_cpus=0, scheduling_strategy=here).remote(run_dir.path, update, config)
    return [await each async for each in stream]


def _read_committed(path: Path, update: UpdateRecord, config: Config) -> Iterator[Example]:
    """Ray calls `send` on this generator, which a list's iterator would refuse."""
    [batch] = batches_of(RunDir(path), [update])
    yield from (each for each in examples_again(update, batch, config, update.train))


async def put_shares(
    examples: Sequence[Example], ranks: int, minibatches: int = 1
) -> list[Parcels]:
    work = []
    for tokens in added_tokens(examples):
        work.append(tokens)
        await asyncio.sleep(0)
    return [await _put(share, share) for share in shares_of(examples, work, ranks, minibatches)]


async def put_score_requests(
    requests: Mapping[Segment, ScoreRequest], ranks: int
) -> list[ScoreParcels]:
    """Each teacher's requests go to one rank, so that no other loads it."""
    shares = [
        [(key, each) for key, each in requests.items() if each.teacher % ranks == rank]
        for rank in range(ranks)
    ]
    return [await _put(share, [each.example for _, each in share]) for share in shares]


async def _put(items: Sequence[T], examples: Sequence[Example]) -> list[Awaitable[list[T]]]:
    """Each item is about as large as the example at its place."""
    parcels: list[Awaitable[list[T]]] = []
    start = tokens = 0
    for end, example in enumerate(examples, 1):
        tokens += len(example.token_ids)
        if tokens >= PARCEL_TOKENS or end == len(examples):
            parcels.append(await asyncio.to_thread(put, [*items[start:end]]))
            start, tokens = end, 0
    return parcels
