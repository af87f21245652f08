"""One attempt at a task: sample a turn, hand it to the environment, and go on to a limit or an end.

The context only grows, by exactly the ids that are reported. A turn's tokens are committed
before the environment acts on them. At any limit the reward so far stands.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from rollouts.agent.chat import ChatFormat
from rollouts.agent.reports import PieceAdded, Reporter
from rollouts.config import SamplingConfig
from rollouts.engines.protocol import Forget, HandOver, Reply, Request, Rerank, Sampler
from rollouts.envs.protocol import EnvError, Environment, Past, Step, Task
from rollouts.scheduler.commands import Rank
from rollouts.scheduler.events import AttemptFailed, TokensSampled, TrajectoryFinished
from rollouts.store.records import Piece, Prompted, Sampled, Stepped


class StopReason(StrEnum):
    TERMINATED = "terminated"
    TRUNCATED = "truncated"
    MAX_TURNS = "max_turns"
    MAX_TOKENS = "max_tokens"
    MAX_CONTEXT = "max_context"


class StartEpisode(Struct, frozen=True, kw_only=True):
    trajectory: int
    attempt: int
    engine: int
    rank: Rank
    source: int
    task: Task
    env_seed: int
    sampling_seed: int
    bundle: bytes = b""
    is_bundle_kept: bool = False
    preface: str = ""
    """What the model reads before the first observation."""
    pieces: Sequence[Piece] = ()
    """What is stored of this attempt, where another process began it."""
    env_snapshot: bytes | None = None


@dataclass(frozen=True)
class Harness:
    """What the episodes of one worker share."""

    engines: Mapping[int, Sampler]
    chat: ChatFormat
    reporter: Reporter
    sampling: SamplingConfig
    max_context: int
    worker: int = 0
    """Part of each stream's name, as an engine may still hold the stream of a dead worker."""


class Episode:
    def __init__(self, start: StartEpisode, env: Environment, harness: Harness) -> None:
        self._start = start
        self._env = env
        self._harness = harness
        self._stream = f"{harness.worker}.{start.trajectory}.{start.attempt}"
        self._engine = harness.engines[start.engine]
        self._rank = start.rank
        self._context: list[int] = []
        self._kv_version: int | None = None
        self._committed: asyncio.Event | None = None  # set once the last piece is
        self._pieces = self._turns = self._sampled_tokens = 0
        self._turn_start = self._turn_end = 0
        self._reward = 0.0

    def rerank(self, rank: Rank) -> None:
        self._rank = rank
        self._engine.tell(Rerank(self._stream, rank))

    def move(self, engine: int) -> None:
        self._engine.tell(HandOver(self._stream))
        self._engine = self._harness.engines[engine]

    async def run(self) -> None:
        start, reporter = self._start, self._harness.reporter
        try:
            reporter.send(await self._play())
        except EnvError as error:
            reporter.send(AttemptFailed(start.trajectory, start.attempt, str(error)))
        finally:
            self._engine.tell(Forget(self._stream))
            await self._env.close()

    async def _play(self) -> TrajectoryFinished | AttemptFailed:
        """The result leaves with the last piece, so a stored, running attempt has a turn to go."""
        start, chat, limit = self._start, self._harness.chat, self._harness.max_context
        await (self._recall() if start.pieces else self._reset())
        if self._turn_start >= limit:
            reason = f"its prompt has {len(self._context)} tokens, and max_context is {limit}"
            return AttemptFailed(start.trajectory, start.attempt, reason, retryable=False)
        while True:
            await self._sample_turn()
            began = time.monotonic()
            if self._committed:
                await self._committed.wait()
            action = chat.action(self._context[self._turn_start :])
            step = await self._env.step(action)
            stop = self._stop_reason(step)
            ids = () if stop else tuple(chat.follow_up(step.observation, self._context[-1]))
            if not stop and len(self._context) + len(ids) >= limit:
                stop, ids = StopReason.MAX_CONTEXT, ()
            waited_s, tokens = time.monotonic() - began, step.max_turn_tokens
            stepped = Stepped(action, step.observation, step.reward, ids, waited_s, tokens)
            self._add(stepped, step.snapshot)
            if stop:
                return TrajectoryFinished(start.trajectory, start.attempt, self._reward, stop.value)

    async def _reset(self) -> None:
        began = time.monotonic()
        step = await self._env.reset(self._start.env_seed)
        waited_s = time.monotonic() - began
        ids = self._harness.chat.prompt(self._start.preface + step.observation)
        prompted = Prompted(step.observation, tuple(ids), waited_s, step.max_turn_tokens)
        self._add(prompted, step.snapshot)

    async def _recall(self) -> None:
        start = self._start
        past = Past(start.env_seed, [], [], start.env_snapshot)
        for piece in start.pieces:
            self._take_in(piece)
            if isinstance(piece, Prompted):
                past.observations.append(piece.text)
            elif isinstance(piece, Stepped):
                past.actions.append(piece.action)
                past.observations.append(piece.observation)
        self._start = replace(start, pieces=(), env_snapshot=None)
        await self._env.resume(past)

    async def _sample_turn(self) -> None:
        start, harness, context = self._start, self._harness, self._context
        has_stopped = len(context) > self._turn_start and context[-1] in harness.chat.stop_ids
        finished = has_stopped or len(context) >= self._turn_end
        while not finished:  # again after each hand-over
            request = Request(
                stream=self._stream,
                trajectory=start.trajectory,
                token_ids=tuple(context),
                max_tokens=self._turn_end - len(context),
                temperature=harness.sampling.temperature,
                stop_ids=harness.chat.stop_ids,
                seed=start.sampling_seed,
                rank=self._rank,
                kv_version=self._kv_version,
            )
            async for reply in self._engine.generate(request):
                finished = reply.finished
                if reply.token_ids:
                    self._receive(reply)

    def _receive(self, reply: Reply) -> None:
        start = self._start
        self._kv_version = reply.kv_version
        self._add(Sampled(reply.token_ids, reply.logprobs, reply.version))
        counts = (self._sampled_tokens, len(self._context))
        self._harness.reporter.send(
            TokensSampled(start.trajectory, start.attempt, reply.version, *counts)
        )

    def _stop_reason(self, step: Step) -> StopReason | None:
        if step.terminated:
            return StopReason.TERMINATED
        if step.truncated:
            return StopReason.TRUNCATED
        if self._sampled_tokens >= self._harness.sampling.max_tokens:
            return StopReason.MAX_TOKENS
        if self._turns + 1 >= self._harness.sampling.max_turns:
            return StopReason.MAX_TURNS
        return None

    def _add(self, piece: Piece, env_snapshot: bytes | None = None) -> None:
        start = self._start
        report = PieceAdded(start.trajectory, start.attempt, self._pieces, piece, env_snapshot)
        self._committed = self._harness.reporter.send(report)
        self._take_in(piece)

    def _take_in(self, piece: Piece) -> None:
        """All that an episode knows comes from its pieces, so stored ones bring it back whole."""
        self._context += piece.token_ids
        self._pieces += 1
        if isinstance(piece, Sampled):
            self._sampled_tokens += len(piece.token_ids)
            return
        if isinstance(piece, Stepped):
            self._turns += 1
            self._reward += piece.reward
        sampling = self._harness.sampling
        tokens = min(
            piece.max_turn_tokens or sampling.max_turn_tokens,
            sampling.max_turn_tokens,
            sampling.max_tokens - self._sampled_tokens,
        )
        self._turn_start = len(self._context)
        self._turn_end = min(self._turn_start + tokens, self._harness.max_context)
