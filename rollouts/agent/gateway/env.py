"""Plays an episode with an outside agent: each request is answered by a turn, all of them at once.

A turn is completed, and stored with its reward, by the request that continues it or by the end.
"""

import asyncio
import time
from contextlib import AsyncExitStack, suppress
from math import inf
from typing import Any

from msgspec.structs import replace

from rollouts.agent.conversation import Conversation, StopReason
from rollouts.agent.gateway.grading import agent_grade, let_finish
from rollouts.agent.gateway.process import AgentLauncher
from rollouts.agent.gateway.server import PendingRequest
from rollouts.agent.gateway.tree import RequestTree, Turn
from rollouts.agent.gateway.wire import ChatRequest, ChatResponse
from rollouts.agent.tools.format import ToolFormat
from rollouts.agent.transcript import Transcript
from rollouts.config.schema import Config
from rollouts.models.call_formats import MalformedCallError, is_as_offered
from rollouts.types.actions import Action, Grade
from rollouts.types.messages import Message
from rollouts.types.pieces import Piece
from rollouts.types.tasks import EnvError, FinalError

_BY_SIGNAL = 128
"""The sandbox gives a signal's number above this, as a shell does."""


class OutsideAgent:
    def __init__(
        self,
        launcher: AgentLauncher,
        config: Config,
        name: str,
        tool_format: ToolFormat,
        transcript: Transcript,
    ) -> None:
        self._launcher, self._config, self._name = launcher, config, name
        self._tool_format, self._transcript = tool_format, transcript
        self._stack = AsyncExitStack()
        self._weight = dict(launcher.source.weighted_rewards).get("agent")
        """The weight of the reward that the agent writes. None unless it grades itself."""
        self._turns, self._earned = 0, 0.0
        self._answering: set[asyncio.Future[Any]] = set()
        self._last: Turn | None = None  # the last that was answered
        self._limit: StopReason | None = None
        self._is_context_full = False
        self._flaw = ""  # of the last reply
        self._note = ""
        self._held: list[PendingRequest] = []  # those that came after the limit

    async def play(self, conversation: Conversation, pieces: list[Piece]) -> StopReason:
        self._conversation = conversation
        self._tree = tree = RequestTree(conversation, self._tool_format, pieces)
        pieces.clear()
        row, problem = self._transcript.row, self._transcript.problem
        running = self._launcher.running(self._name, row, problem, conversation.start.env_seed)
        self._agent = await self._stack.enter_async_context(running)
        self._agent.endpoint.count_tokens = lambda question: len(tree.prompt(question))
        try:
            stop = await self._serve()
            if self._answering and not self._open_turns():  # the reward needs a turn to go to
                await asyncio.gather(*self._answering)
        finally:
            for task in self._answering:
                task.cancel()
        await self._finish(stop)
        return stop

    async def close(self, is_over: bool) -> None:
        await self._stack.aclose()
        await self._transcript.workspace.close(is_over)

    async def _serve(self) -> StopReason:
        exited, requests = self._agent.exited, self._agent.endpoint.asked
        asking, timeout_s = asyncio.ensure_future(requests.get()), self._config.env.timeout_s
        try:
            while not (self._limit and self._held and not self._answering):
                done, _ = await asyncio.wait(
                    [asking, exited, *self._answering],
                    timeout=None if self._answering else timeout_s,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                if not done:
                    raise EnvError(f"the agent made no request in {timeout_s:g} s (env.timeout_s)")
                for task in done & self._answering:
                    self._answering.remove(task)
                    task.result()
                if exited in done:
                    self._check_exit(exited.result())
                    return StopReason.TERMINATED
                if asking in done:
                    self._take(asking.result())
                    asking = asyncio.ensure_future(requests.get())
        finally:
            asking.cancel()
        return self._limit

    def _check_exit(self, status: int) -> None:
        """Any status is fine at a limit, and any but a signal's after a flawed reply.

        That is the model's doing. As a failure it would never be trained against.
        """
        if self._flaw and 0 < status < _BY_SIGNAL:
            self._note = f"the agent exited with {status} after a reply that {self._flaw}"
        is_excused = self._limit or self._is_context_full or self._note
        if status and not is_excused:
            raise EnvError(f"the agent exited with {status}{self._agent.log_tail()}")
        if not self._turns:
            raise EnvError(f"the agent ended without a request{self._agent.log_tail()}")
        if self._weight is not None and not is_excused and self._agent.reward() is None:
            raise FinalError(
                "no reward: the agent wrote none to the file that ROLLOVER_REWARD names"
            )

    def _take(self, asked: PendingRequest) -> None:
        if self._weight:
            before, self._earned = self._earned, self._weight * (self._agent.reward() or 0.0)
            if self._last:
                self._last.reward += self._earned - before
        if self._limit or not (placed := self._tree.place(asked.question)):
            self._limit = self._limit or StopReason.MAX_CONTEXT
            self._held.append(asked)
            return
        turn, added = placed
        self._transcript.add(added)
        self._turns += 1
        if self._turns >= (self._conversation.sampling.max_turns or inf):
            self._limit = StopReason.MAX_TURNS
        self._answering.add(asyncio.ensure_future(self._answer(asked, turn)))

    async def _answer(self, asked: PendingRequest, turn: Turn) -> None:
        conversation, question = self._conversation, asked.question
        context, began = conversation.branches[turn.branch], time.monotonic()
        if not turn.action:
            stops = (*conversation.sampling.stops, *question.stops)
            context.stops = conversation.chat.stop_strings(stops)
            await conversation.sample_turn(turn.branch)
            turn.action, turn.ended_at = context.action(), time.monotonic()
            turn.sampled_s = turn.ended_at - began
            await conversation.committed()
        if context.tokens_left <= 0:
            self._limit = StopReason.MAX_TOKENS
        self._is_context_full = turn.end >= conversation.max_context
        answer = self._response(question, turn.action, f"{turn.branch}_{turn.number}")
        reasoning, said = answer.parts
        shown = Message(
            "assistant", said, answer.message.calls, reasoning * question.shows_reasoning
        )
        self._tree.note_reply(question, shown, turn)
        is_cut = turn.action.is_cut and not answer.stop
        self._transcript.add([answer.message], replace(turn.action, is_cut=is_cut))
        self._last, self._flaw = turn, "was cut off" * is_cut
        if not all(is_as_offered(each, question.tools) for each in answer.message.calls):
            self._flaw = "called an unknown tool, or left out an argument"
        asked.answer.set_result(answer)

    def _response(self, question: ChatRequest, action: Action, name: str) -> ChatResponse:
        found = ((at, each) for each in question.stops if (at := action.text.find(each)) >= 0)
        end, stop = min(found, default=(None, None))
        message, is_cut = Message("assistant", action.text[:end]), action.is_cut and not stop
        if question.tools:
            with suppress(MalformedCallError):  # the agent then sees it as text
                read = self._tool_format.format.read
                text, calls = read(message.content, question.tools, action.is_thinking, is_cut)
                message = Message("assistant", text, calls[:1] if question.is_one_call else calls)
        reason = "tool_calls" if message.calls else "length" if is_cut else "stop"
        chat, tokens = self._conversation.chat, (action.prompt_tokens, len(action.token_ids))
        thinking = chat.thinking_tokens(action.token_ids, action.text, action.is_thinking)
        return ChatResponse(name, message, reason, *tokens, action.is_thinking, thinking, stop)

    def _open_turns(self) -> list[Turn]:
        """Those that have tokens and are not complete. The last that was answered comes last."""
        turns = (e for e in self._tree.newest.values() if e.end > e.start and not e.is_complete)
        return sorted(turns, key=lambda each: each is self._last)

    async def _finish(self, stop: StopReason) -> None:
        """Grades the episode. Its last turn gets whatever the turns before it have not."""
        conversation, agent, weight = self._conversation, self._agent, self._weight
        if not (turns := self._open_turns()):
            raise FinalError(f"no reward: {self._tree.note}, or for any new one")
        unseen = self._held[0].question.messages[-1].content if self._held else ""
        held = self._held if weight is not None else []
        unearned = await let_finish(agent, held, self._config.env.timeout_s)
        paid = (agent.reward() or 0.0) - unearned if weight is not None else None
        grade = await agent_grade(agent, self._transcript, paid, self._config.sandbox.disk_bytes)
        for turn in turns[:-1]:
            conversation.add(self._tree.completion(turn, Grade()))
        turns[-1].reward = (weight or 0.0) * (paid or 0.0) - conversation.reward
        last, has_exited = self._tree.completion(turns[-1], grade), stop is StopReason.TERMINATED
        note = "; ".join(filter(None, [self._tree.note, self._note]))
        conversation.add(replace(last, observation=unseen, terminated=has_exited, note=note))
