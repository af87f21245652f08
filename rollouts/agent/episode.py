"""One attempt at a task: sample a turn, pass it to the `AgentEnv`, and repeat to a limit or an end.

The context changes only by the pieces that are reported. A turn's tokens are committed before the
environment acts on them. At any limit the reward so far stands. After a failure the next attempt
repeats the failed call, since sampling afresh would teach the policy to escape rewards by a crash.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from math import inf, isfinite

from jinja2 import TemplateError
from msgspec.structs import replace

from rollouts.agent.context import TokenContext
from rollouts.agent.protocol import AgentEnv, EpisodeSpec, History, Observation, PastTurn
from rollouts.agent.reports import PieceAdded, Reporter
from rollouts.base.seeds import derive_seed
from rollouts.config.schema import SamplingConfig
from rollouts.inference.protocol import Forget, HandOver, Reply, Request, Rerank, Sampler
from rollouts.models.chat import ChatFormat
from rollouts.sandbox.protocol import SandboxError
from rollouts.scheduler.commands import Rank
from rollouts.scheduler.events import AttemptFailed, TokensSampled, TrajectoryFinished
from rollouts.types.actions import Grade
from rollouts.types.pieces import Piece, Prompted, Rewritten, Sampled, Stepped, SummaryAsked
from rollouts.types.tasks import EnvError, FinalError, StateLostError, Step


class StopReason(StrEnum):
    TERMINATED = "terminated"
    TRUNCATED = "truncated"
    MAX_TURNS = "max_turns"
    MAX_TOKENS = "max_tokens"
    MAX_CONTEXT = "max_context"


class StartEpisode(EpisodeSpec, frozen=True, kw_only=True):
    engine: int
    rank: Rank
    env_seed: int
    sampling_seed: int
    temperature: float | None = None
    top_p: float | None = None
    """This and `temperature` take the place of the config's, for an evaluation."""
    is_last_attempt: bool = False
    is_bundle_kept: bool = False
    preface: str = ""
    """What the model reads before the first observation."""
    pieces: Sequence[Piece] = ()
    """The stored pieces to resume from, if another process began this trajectory."""
    env_snapshot: bytes | None = None


@dataclass(frozen=True)
class WorkerContext:
    """What the episodes of one worker share."""

    engines: Mapping[int, Sampler]
    chat: ChatFormat
    reporter: Reporter
    sampling: SamplingConfig
    max_context: int
    worker: int = 0
    """Part of each stream's name, as an engine may still hold the stream of a dead worker."""


class Episode:
    def __init__(self, start: StartEpisode, env: AgentEnv, worker_context: WorkerContext) -> None:
        self.is_over = False
        """Whether the episode has ended for good, so that no process will resume it."""
        self._start, self._env, self._worker_context = start, env, worker_context
        self._chat = worker_context.chat.with_options(start.harness.template_options)
        self._context = TokenContext(
            self._chat, worker_context.sampling, start.harness, worker_context.max_context
        )
        self._stream = f"{worker_context.worker}.{start.trajectory}.{start.attempt}"
        self._engine = worker_context.engines[start.engine]
        self._rank = start.rank
        self._kv_version: int | None = None
        self._committed: asyncio.Event | None = None  # set once the last piece is committed
        self._pieces = 0
        self._reward = 0.0

    def rerank(self, rank: Rank) -> None:
        self._rank = rank
        self._engine.tell(Rerank(self._stream, rank))

    def move(self, engine: int) -> None:
        self._engine.tell(HandOver(self._stream))
        self._engine = self._worker_context.engines[engine]

    async def run(self) -> None:
        is_closed = False
        try:
            try:
                result = await self._result()
                if (
                    isinstance(result, AttemptFailed)
                    and result.retryable
                    and not self._start.is_last_attempt
                ):
                    is_closed = True  # close first: the retry reuses its folder and sandbox
                    await self._env.close(is_over=not result.keeps_turns)
                committed = self._worker_context.reporter.send(result)
            finally:
                self._engine.tell(Forget(self._stream))
            await committed.wait()
            self.is_over = True
        finally:
            if not is_closed:
                await self._env.close(self.is_over)

    async def _result(self) -> TrajectoryFinished | AttemptFailed:
        attempt = self._start.trajectory, self._start.attempt
        try:
            stop = await self._play()
        except TemplateError as error:
            return AttemptFailed(*attempt, f"the chat template refuses it: {error}", False)
        except (EnvError, SandboxError) as error:
            retryable = not isinstance(error, FinalError)
            keeps_turns = retryable and self._pieces > 0 and not isinstance(error, StateLostError)
            return AttemptFailed(*attempt, str(error), retryable, keeps_turns)
        if not isfinite(self._reward):
            return AttemptFailed(*attempt, f"its reward is {self._reward}", False)
        return TrajectoryFinished(*attempt, self._reward, stop.value, self._context.turns)

    async def _play(self) -> StopReason:
        """The result is sent with the last piece, so a resumed attempt always has a turn left."""
        context, limit = self._context, self._worker_context.max_context
        await (self._resume() if self._start.pieces else self._open())
        if context.turn_start >= limit and not (context.turns or context.sampled_tokens):
            raise FinalError(
                f"its prompt has {len(context.ids)} tokens, and max_context is {limit}"
            )
        while True:
            began = time.monotonic()
            await self._sample_turn()
            if context.asked:
                self._add(context.compacted())
                await self._sample_turn()
            if stop := await self._complete_turn(time.monotonic() - began):
                return stop

    async def _open(self) -> None:
        began, preface = time.monotonic(), self._start.preface
        observed = await self._env.open(self._start.env_seed)
        waited_s = time.monotonic() - began
        limit = self._worker_context.max_context
        if observed.step.is_too_long or self._chat.overflows(observed.messages, limit):
            raise FinalError(f"its prompt has far more tokens than max_context, which is {limit}")
        *before, last = observed.messages
        prefaced = [*before, replace(last, content=preface + last.content)]
        prompted = Prompted(
            observed.step.observation,
            tuple(self._chat.prompt(prefaced, observed.tools)),
            waited_s,
            observed.step.max_turn_tokens,
            preamble=tuple(before),
            unprefaced_ids=tuple(
                self._chat.prompt(observed.messages, observed.tools) if preface else ()
            ),
        )
        self._add(prompted, observed)

    async def _resume(self) -> None:
        start, turns = self._start, []
        for piece in start.pieces:
            if isinstance(piece, Stepped):
                action = self._context.action(piece.action)
                turns.append(PastTurn(action, piece.observation, piece.results, piece.reward))
            self._apply(piece)
        first = start.pieces[0]
        assert isinstance(first, Prompted)
        self._start = replace(start, pieces=(), env_snapshot=None, workspace=())
        await self._env.resume(History(start.env_seed, first.text, turns, start.env_snapshot))

    async def _sample_turn(self) -> None:
        start, context = self._start, self._context
        seed = start.sampling_seed  # varied by segment below, as token positions repeat
        finished, temperature = context.is_turn_over, self._worker_context.sampling.temperature
        while not finished:  # repeats after each move to another engine
            request = Request(
                stream=self._stream,
                trajectory=start.trajectory,
                token_ids=context.ids[:],
                max_tokens=context.turn_end - len(context.ids),
                temperature=temperature if start.temperature is None else start.temperature,
                top_p=start.top_p,
                stop_ids=self._chat.stop_ids,
                seed=derive_seed(seed, context.segment) if context.segment else seed,
                rank=self._rank,
                kv_version=self._kv_version,
            )
            async for reply in self._engine.generate(request):
                finished = reply.finished
                if reply.token_ids or reply.routing:
                    self._receive(reply)

    def _receive(self, reply: Reply) -> None:
        start = self._start
        self._kv_version = reply.kv_version
        tokens = (reply.token_ids, reply.logprobs, reply.version)
        self._add(Sampled(*tokens, reply.sampling_s, reply.finished, routing=reply.routing))
        counts = (self._context.sampled_tokens, len(self._context.ids))
        self._worker_context.reporter.send(
            TokensSampled(start.trajectory, start.attempt, reply.version, *counts)
        )

    async def _complete_turn(self, sampled_s: float) -> StopReason | None:
        began, action = time.monotonic(), self._context.action()
        if self._committed:
            await self._committed.wait()
        step = (observed := await self._env.step(action)).step
        stop = self._stop_reason(step)
        follow_up = None if stop else self._follow_up(observed)
        stop = stop or (None if follow_up else StopReason.MAX_CONTEXT)
        grade = await self._env.grade() if stop else Grade()
        reward = step.reward + grade.reward
        ids = follow_up if isinstance(follow_up, tuple) else ()
        waited_s = time.monotonic() - began
        stepped = Stepped(
            *(action.text, step.observation, reward, ids, waited_s, step.max_turn_tokens),
            sampled_s=sampled_s,
            results=observed.results,
            exhibit=grade.exhibit,
            is_cut=action.is_cut,
            calls=observed.outcomes,
            states_answer=grade.states_answer,
            grading=grade.details,
        )
        self._add(stepped, observed)
        if isinstance(follow_up, Rewritten | SummaryAsked):
            self._add(follow_up)  # with no wait between them, the two are committed together
        return stop

    def _follow_up(
        self, observed: Observation
    ) -> tuple[int, ...] | Rewritten | SummaryAsked | None:
        """Returns the observation's ids, a rewrite or a summary request. None if nothing fits."""
        context, limit = self._context, self._worker_context.max_context
        follow_up: Rewritten | SummaryAsked | None
        if observed.step.is_too_long or self._chat.overflows(observed.messages, limit):
            return None
        if observed.is_whole:
            follow_up = Rewritten(tuple(self._chat.prompt(observed.messages, observed.tools)))
        else:
            shown = self._chat.follow_up(
                observed.messages, context.ids[-1], observed.calls, observed.first_call
            )
            if (follow_up := context.make_room(shown)) is None:
                return tuple(shown) if len(context.ids) + len(shown) < limit else None
        return follow_up if len(follow_up.token_ids) < limit else None

    def _stop_reason(self, step: Step) -> StopReason | None:
        if step.terminated:
            return StopReason.TERMINATED
        if step.truncated:
            return StopReason.TRUNCATED
        if self._context.tokens_left <= 0:
            return StopReason.MAX_TOKENS
        if self._context.turns + 1 >= (self._worker_context.sampling.max_turns or inf):
            return StopReason.MAX_TURNS
        return None

    def _add(self, piece: Piece, observed: Observation | None = None) -> None:
        start = self._start
        states = (observed.step.snapshot, observed.workspace) if observed else (None, None)
        report = PieceAdded(start.trajectory, start.attempt, self._pieces, piece, *states)
        self._committed = self._worker_context.reporter.send(report)
        self._apply(piece)

    def _apply(self, piece: Piece) -> None:
        self._context.apply(piece)
        self._pieces += 1
        if isinstance(piece, Rewritten):
            self._kv_version = None
        elif isinstance(piece, Stepped):
            self._reward += piece.reward
