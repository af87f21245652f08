"""One attempt at a task, from its start or its stored pieces to its result.

After a failure the next attempt repeats the failed call, since sampling afresh would teach the
policy to escape rewards by a crash.
"""

from math import isfinite
from typing import Protocol, runtime_checkable

from jinja2 import TemplateError
from msgspec.structs import replace

from rollouts.agent.conversation import Conversation, StopReason
from rollouts.agent.orders import StartEpisode, WorkerContext
from rollouts.agent.protocol import AgentEnv
from rollouts.agent.turn_loop import TurnLoop
from rollouts.sandbox.protocol import SandboxError
from rollouts.scheduler.events import AttemptFailed, TrajectoryFinished
from rollouts.types.pieces import Piece
from rollouts.types.tasks import EnvError, FinalError, StateLostError


@runtime_checkable
class Agent(Protocol):
    """A program that decides for itself which turns are sampled, and when."""

    async def play(self, conversation: Conversation, pieces: list[Piece]) -> StopReason: ...

    async def close(self, is_over: bool) -> None: ...


class Episode:
    def __init__(self, start: StartEpisode, env: AgentEnv | Agent, worker: WorkerContext) -> None:
        self.is_over = False
        """Whether the episode has ended for good, so that no process will resume it."""
        self._env, self._reporter, self._pieces = env, worker.reporter, start.pieces
        self._conversation = Conversation(replace(start, pieces=(), workspace=()), worker)
        self.rerank, self.move = self._conversation.rerank, self._conversation.move

    async def run(self) -> None:
        is_closed = False
        try:
            try:
                result = await self._result()
                if (
                    isinstance(result, AttemptFailed)
                    and result.retryable
                    and not self._conversation.start.is_last_attempt
                ):
                    is_closed = True  # close first: the retry reuses its folder and sandbox
                    await self._env.close(is_over=not result.keeps_turns)
                committed = self._reporter.send(result)
            finally:
                self._conversation.forget()
            await committed.wait()
            self.is_over = True
        finally:
            if not is_closed:
                await self._env.close(self.is_over)

    async def _result(self) -> TrajectoryFinished | AttemptFailed:
        conversation, env = self._conversation, self._env
        attempt = conversation.start.trajectory, conversation.start.attempt
        pieces, self._pieces = [*self._pieces], ()  # a player empties it, to free the memory
        try:
            if isinstance(env, Agent):
                stop = await env.play(conversation, pieces)
            else:
                stop = await TurnLoop(conversation).play(env, pieces)
        except TemplateError as error:
            return AttemptFailed(*attempt, f"the chat template refuses it: {error}", False)
        except (EnvError, SandboxError) as error:
            retryable = not isinstance(error, FinalError)
            has_turns = conversation.pieces > 0 and not isinstance(error, StateLostError)
            return AttemptFailed(*attempt, str(error), retryable, retryable and has_turns)
        if not isfinite(conversation.reward):
            return AttemptFailed(*attempt, f"its reward is {conversation.reward}", False)
        turns = sum(each.turns for each in conversation.branches)
        return TrajectoryFinished(*attempt, conversation.reward, stop.value, turns)
