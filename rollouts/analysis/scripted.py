"""Plays one real episode in this process, with turns that are known beforehand."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence

from rollouts.agent.env_factory import EnvFactory
from rollouts.agent.episode import Episode
from rollouts.agent.orders import StartEpisode, WorkerContext
from rollouts.agent.reports import PieceAdded, Report, Reporter
from rollouts.config.schema import SamplingConfig
from rollouts.inference.protocol import Notice, Reply, Request
from rollouts.models.chat import ChatFormat
from rollouts.scheduler.events import AttemptFailed, TrajectoryFinished
from rollouts.types.pieces import Piece

Turns = Callable[[Request], tuple[Sequence[int], int]]
"""Gives a request's tokens and their version, or raises `EnvError`."""


async def play_scripted(
    start: StartEpisode,
    factory: EnvFactory,
    chat: ChatFormat,
    sampling: SamplingConfig,
    max_context: int,
    turns: Turns,
) -> tuple[TrajectoryFinished | AttemptFailed, list[Piece]]:
    reporter, reports = Reporter(), list[Report]()
    worker = WorkerContext({start.engine: _Engine(turns)}, chat, reporter, sampling, max_context)
    episode = asyncio.create_task(Episode(start, factory.env(start), worker).run())
    episode.add_done_callback(lambda _: reporter.close())
    while batch := await reporter.collect():
        reports += batch
    await episode
    result = reports[-1]
    assert isinstance(result, TrajectoryFinished | AttemptFailed)
    return result, [each.piece for each in reports if isinstance(each, PieceAdded)]


class _Engine:
    def __init__(self, turns: Turns) -> None:
        self._turns = turns

    async def generate(self, request: Request) -> AsyncIterator[Reply]:
        ids, version = self._turns(request)
        yield Reply(
            stream=request.stream,
            token_ids=tuple(ids),
            logprobs=(0.0,) * len(ids),
            version=version,
            kv_version=version,
            finished=True,
        )

    def tell(self, message: Notice) -> None:
        """Ignores the notice, as there is no KV cache or queue to update."""
