"""Reads an update's batch, and puts each rank's share of it in Ray's object store.

The driver commits sampled tokens meanwhile, so all of this gives way after each trajectory, and
holds no transaction open when it does.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence

import ray
from msgspec.structs import replace

from cluster.actors.trainer import Parcels
from rollouts.config.schema import Config
from rollouts.driver.coordinator import Coordinator
from rollouts.scheduler.commands import StartUpdate
from rollouts.store.batch import batch_of, examples_of, score_requests_of
from rollouts.trainer.shares import added_tokens, shares_of
from rollouts.types.examples import Example, ScoreRequest, Segment
from rollouts.types.trajectory import Batch

PARCEL_TOKENS = 500_000
"""A share travels in objects of about this many tokens, each of which is copied in milliseconds."""


async def read_examples(
    coordinator: Coordinator, command: StartUpdate, config: Config
) -> tuple[dict[Segment, Example], dict[Segment, ScoreRequest]]:
    examples: dict[Segment, Example] = {}
    score_requests: dict[Segment, ScoreRequest] = {}
    async for part in _by_member(command):
        with coordinator.view() as view:
            examples |= (own := examples_of(view, part, coordinator.status.max_context))
            score_requests |= score_requests_of(view, own, config)
    return examples, score_requests


async def read_batch(
    coordinator: Coordinator, command: StartUpdate, scored: Mapping[int, list[float]]
) -> Batch:
    """The batch as a user's own trainer gets it."""
    trajectories = []
    async for part in _by_member(command):
        with coordinator.view() as view:
            trajectories += batch_of(view, part, scored).trajectories
    return Batch(
        version=command.version, trajectories=trajectories, sampled_tokens=command.sampled_tokens
    )


async def put_shares(examples: Sequence[Example], ranks: int) -> list[Parcels]:
    work = []
    for tokens in added_tokens(examples):
        work.append(tokens)
        await asyncio.sleep(0)
    return [await _put(examples[share]) for share in shares_of(work, ranks)]


async def _put(examples: Sequence[Example]) -> Parcels:
    parcels: Parcels = []
    start = tokens = 0
    for end, example in enumerate(examples, 1):
        tokens += len(example.token_ids)
        if tokens >= PARCEL_TOKENS or end == len(examples):
            parcels.append(ray.put([*examples[start:end]]))
            start, tokens = end, 0
            await asyncio.sleep(0)
    return parcels


async def _by_member(command: StartUpdate) -> AsyncIterator[StartUpdate]:
    for member in command.members:
        yield replace(command, members=(member,))
        await asyncio.sleep(0)
