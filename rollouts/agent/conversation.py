"""An attempt's branches, and the sampling of their turns. They change only by reported pieces.

Each branch is a stream of its own to the engine, so several can sample at once.
"""

import asyncio
from enum import StrEnum

from rollouts.agent.context import TokenContext, Usage
from rollouts.agent.orders import StartEpisode, WorkerContext
from rollouts.agent.reports import PieceAdded
from rollouts.base.seeds import derive_seed
from rollouts.inference.protocol import Forget, HandOver, Reply, Request, Rerank
from rollouts.sandbox.protocol import Snapshot
from rollouts.scheduler.commands import Rank
from rollouts.scheduler.events import TokensSampled
from rollouts.types.actions import Action, Grade
from rollouts.types.pieces import Piece, Rewritten, Sampled, Stepped

MAX_IDLE_STREAMS = 32
"""An agent never says that it has left a branch, so the engine keeps only the newest ones' KV."""


class StopReason(StrEnum):
    TERMINATED = "terminated"
    TRUNCATED = "truncated"
    MAX_TURNS = "max_turns"
    MAX_TOKENS = "max_tokens"
    MAX_CONTEXT = "max_context"


class Conversation:
    def __init__(self, start: StartEpisode, worker: WorkerContext) -> None:
        self.start, self.sampling, self.max_context = start, worker.sampling, worker.max_context
        self.chat = worker.chat.with_options(start.harness.template_options)
        self.branches: list[TokenContext] = []
        self.usage, self.pieces, self.reward = Usage(), 0, 0.0
        self.kv_versions: dict[int, int] = {}
        """By branch, the version under which the engine has cached its context."""
        self._worker, self._engine, self._rank = worker, worker.engines[start.engine], start.rank
        self._streams: dict[int, bool] = {}  # whether each is sampling; the newest is last
        self._committed: asyncio.Event | None = None

    def rerank(self, rank: Rank) -> None:
        self._rank = rank
        for branch in self._streams:
            self._engine.tell(Rerank(self._stream(branch), rank))

    def move(self, engine: int) -> None:
        for branch in self._streams:
            self._engine.tell(HandOver(self._stream(branch)))
        self._engine = self._worker.engines[engine]

    def forget(self, *branches: int) -> None:
        """Lets the engine drop their KV. With none named, that of all."""
        for branch in branches or [*self._streams]:
            if self._streams.pop(branch, None) is not None:
                self._engine.tell(Forget(self._stream(branch)))

    def add(
        self, piece: Piece, env_snapshot: bytes | None = None, workspace: Snapshot | None = None
    ) -> None:
        attempt = self.start.trajectory, self.start.attempt
        report = PieceAdded(*attempt, self.pieces, piece, env_snapshot, workspace)
        self._committed = self._worker.reporter.send(report)
        self.apply(piece)

    def apply(self, piece: Piece) -> None:
        if piece.branch == len(self.branches):
            settings = self.sampling, self.start.harness, self.max_context
            self.branches.append(TokenContext(self.chat, *settings, self.usage))
        self.branches[piece.branch].apply(piece)
        self.pieces += 1
        if isinstance(piece, Rewritten):
            self.kv_versions.pop(piece.branch, None)
        elif isinstance(piece, Stepped):
            self.reward += piece.reward

    async def committed(self) -> None:
        """Waits until every piece so far is stored."""
        if self._committed:
            await self._committed.wait()

    def stepped(self, branch: int, action: Action, reward: float, grade: Grade) -> Stepped:
        """The piece that completes a turn, with nothing of what followed it."""
        return Stepped(
            *(action.text, "", reward + grade.reward, ()),
            exhibit=grade.exhibit,
            is_cut=action.is_cut,
            states_answer=grade.states_answer,
            grading=grade.details,
            branch=branch,
            thinking_tokens=self.chat.thinking_tokens(
                action.token_ids, action.text, action.is_thinking
            ),
        )

    async def sample_turn(self, branch: int) -> None:
        context, is_abandoned = self.branches[branch], False
        try:
            while not context.is_turn_over:  # again after a move, or a false alarm of a stop string
                self._streams.pop(branch, None)
                self._streams[branch] = is_abandoned = True
                async for reply in self._engine.generate(self._request(context)):
                    self._receive(context, reply)
                    is_abandoned = not (reply.finished or reply.handed_over)
                    if is_abandoned and context.is_turn_over:
                        break
        finally:
            if is_abandoned:
                self.forget(branch)
        if branch in self._streams:
            self._streams[branch] = False
        idle = [number for number, is_sampling in self._streams.items() if not is_sampling]
        for number in idle[:-MAX_IDLE_STREAMS]:
            self.forget(number)

    def _stream(self, branch: int) -> str:
        return f"{self._worker.worker}.{self.start.trajectory}.{self.start.attempt}.{branch}"

    def _request(self, context: TokenContext) -> Request:
        start, temperature = self.start, self.start.temperature
        place = filter(None, (context.segment, context.branch and f"branch {context.branch}"))
        return Request(
            stream=self._stream(context.branch),
            trajectory=start.trajectory,
            token_ids=context.ids[:],
            max_tokens=context.room,
            temperature=self.sampling.temperature if temperature is None else temperature,
            top_p=start.top_p,
            stop_ids=context.stop_ids,
            # Token positions repeat from segment to segment, so each has its own seed.
            seed=derive_seed(start.sampling_seed, *words)
            if (words := [*place])
            else start.sampling_seed,
            rank=self._rank,
            kv_version=self.kv_versions.get(context.branch),
        )

    def _receive(self, context: TokenContext, reply: Reply) -> None:
        count, ends_turn = context.accept(reply.token_ids, reply.finished)
        routing = reply.routing if count == len(reply.token_ids) else ()
        if not (count or routing):
            return
        self.kv_versions[context.branch] = reply.kv_version
        tokens = reply.token_ids[:count], reply.logprobs[:count], reply.version
        self.add(
            Sampled(*tokens, reply.sampling_s, ends_turn, routing=routing, branch=context.branch)
        )
        attempt = self.start.trajectory, self.start.attempt
        counts = self.usage.sampled_tokens, len(context.ids)
        self._worker.reporter.send(TokensSampled(*attempt, reply.version, *counts))
