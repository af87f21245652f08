"""An outside agent as an `AgentEnv`: each request is an observation, and each turn answers one.

A request that only adds to the last exchange continues its tokens. Any other starts a segment. A
lost agent is restarted and given its stored answers, as long as it repeats the same requests.
"""

import asyncio
from contextlib import AsyncExitStack, suppress
from hashlib import sha256
from typing import Any

import msgspec
from msgspec.structs import replace

from rollouts.agent.gateway.process import AgentLauncher
from rollouts.agent.gateway.server import PendingRequest
from rollouts.agent.gateway.wire import ChatRequest, ChatResponse
from rollouts.agent.protocol import History, Observation
from rollouts.agent.tools.format import ToolFormat
from rollouts.agent.transcript import Transcript
from rollouts.config.schema import Config
from rollouts.models.call_formats import MalformedCallError
from rollouts.sandbox.protocol import PathError
from rollouts.types.actions import Action, Grade
from rollouts.types.messages import Message
from rollouts.types.pieces import Grading, GradingProblem
from rollouts.types.tasks import EnvError, FinalError, StateLostError, Step

MAX_EMPTY_REPLIES = 1000


class OutsideAgentEnv:
    def __init__(
        self,
        launcher: AgentLauncher,
        config: Config,
        name: str,
        tool_format: ToolFormat,
        transcript: Transcript,
    ) -> None:
        self._launcher, self._config = launcher, config
        self._tool_format, self._transcript = tool_format, transcript
        self._stack = AsyncExitStack()
        self._weight = dict(launcher.source.weighted_rewards).get("agent")
        """The weight of the reward that the agent writes. None unless it grades itself."""
        self._turns, self._rewarded = 0, 0.0
        self._asked: PendingRequest | None = None  # the request that awaits an answer
        self._name, self._digest = name, sha256()  # a hash of all the agent's requests

    async def open(self, seed: int) -> Observation:
        row, problem = self._transcript.row, self._transcript.problem
        running = self._launcher.running(self._name, row, problem, seed)
        self._agent = await self._stack.enter_async_context(running)
        if not (asked := await self._next_request()):
            raise EnvError(f"the agent ended without a request{self._agent.log_tail()}")
        self._asked = asked
        return self._new_segment(asked.question, 0.0)

    async def resume(self, history: History) -> None:
        observed, seen = await self.open(history.seed), history.opening
        for number, turn in enumerate([*history.turns, None]):
            is_same = turn or observed.step.snapshot == history.env_snapshot
            if observed.step.terminated or observed.step.observation != seen or not is_same:
                raise StateLostError(
                    f"the agent was lost, and had asked something else by request {number}. "
                    "Keep times and random numbers out of its messages"
                )
            if turn:
                observed, seen = await self.step(turn.action), turn.observation
        self._rewarded = sum(each.reward for each in history.turns)

    async def step(self, action: Action) -> Observation:
        assert self._asked
        before = self._asked.question
        answer, is_exact = self._answer(before, action)
        self._asked.answer.set_result(answer)
        self._transcript.add([answer.message], replace(action, is_cut=action.is_cut and is_exact))
        asked = self._asked = await self._next_request(action.is_last)
        if (
            self._weight is not None
            and not (asked or action.is_last)
            and self._agent.reward() is None
        ):
            raise FinalError(
                "no reward: the agent wrote none to the file that ROLLOVER_REWARD names"
            )
        reward = self._newly_earned()
        if not asked:
            return Observation(Step("", reward, terminated=True))
        question = asked.question
        if not (is_exact and (added := _appended(before, answer.message, question))):
            return self._new_segment(question, reward)
        self._transcript.add(added)
        text = "\n".join(each.content for each in added)
        step = self._step(text, reward, question, added)
        earlier = sum(len(each.calls) for each in before.messages)
        return self._tool_format.follow_up(step, added, answer.message.calls, earlier)

    async def grade(self) -> Grade:
        """Grades the episode. Hidden tests and the judge get a copy of the agent's files."""
        late_reward = await self._let_finish()
        problem, workspace = self._transcript.problem, self._transcript.workspace
        if problem.deliverables or (problem.tests and problem.tests.is_on_workspace):
            try:
                files = await asyncio.to_thread(self._agent.files, self._config.sandbox.disk_bytes)
                await (await workspace.sandbox()).write(files)
            except PathError as error:
                workspace.fault = f"the agent's files cannot be copied ({error})"
        grade = await self._transcript.grade()
        details, has_written = grade.details or Grading(), bool(self._agent.reward_text().strip())
        if "agent" in details.parts:
            paid = self._rewarded / self._weight if self._weight else self._agent.reward() or 0.0
            details = replace(details, parts=details.parts | {"agent": paid})
        if has_written == (self._weight is None):
            fault = GradingProblem.IGNORED if has_written else GradingProblem.UNPAID
            details = replace(details, problem=details.problem or fault)
        return replace(grade, reward=grade.reward + late_reward, details=details)

    async def close(self, is_over: bool) -> None:
        await self._stack.aclose()
        await self._transcript.workspace.close(is_over)

    def _newly_earned(self) -> float:
        earned = 0.0 if self._weight is None else self._weight * (self._agent.reward() or 0.0)
        reward, self._rewarded = earned - self._rewarded, earned
        return reward

    async def _let_finish(self) -> float:
        """At a limit, sends empty replies to a self-grading agent until it exits.

        Returns the reward that it adds meanwhile. Any reward that it pays for every reply is
        subtracted for the empty ones, or reaching a limit would be a way to earn.
        """
        gains: list[float] = []
        with suppress(EnvError, TimeoutError):
            async with asyncio.timeout(self._config.env.timeout_s):
                while self._weight is not None and self._asked and len(gains) < MAX_EMPTY_REPLIES:
                    number = self._turns + len(gains) + 1
                    empty = ChatResponse(number, Message("assistant", ""), "length", 0, 0)
                    self._asked.answer.set_result(empty)
                    self._asked = await self._next_request(is_at_limit=True)
                    gains.append(self._newly_earned())
        await self._agent.kill()
        usual = sorted(gains, key=abs)[(len(gains) - 1) // 2] if gains[1:] else 0.0
        late = self._newly_earned() + sum(each - usual for each in gains)
        self._rewarded -= usual * len(gains)
        return late

    def _new_segment(self, question: ChatRequest, reward: float) -> Observation:
        news = (question.messages, question.tools)
        step = self._step(question.messages[-1].content, reward, question, news)
        return self._tool_format.opening(step, question.messages, question.tools)

    def _step(self, text: str, reward: float, question: ChatRequest, news: object) -> Step:
        self._digest.update(msgspec.json.encode(news))
        return Step(
            text, reward, max_turn_tokens=question.max_tokens, snapshot=self._digest.digest()
        )

    def _answer(self, question: ChatRequest, action: Action) -> tuple[ChatResponse, bool]:
        """Returns the response, and whether it has the whole turn, uncut by a stop string."""
        ends = [at for each in question.stops if (at := action.text.find(each)) >= 0]
        message = Message("assistant", action.text[: min(ends, default=None)])
        is_cut = action.is_cut and not ends
        if question.tools:
            with suppress(MalformedCallError):  # the agent then sees it as text
                read = self._tool_format.format.read
                parts = read(message.content, question.tools, action.is_thinking, is_cut)
                message = Message("assistant", *parts)
        reason = "tool_calls" if message.calls else "length" if is_cut else "stop"
        self._turns += 1
        tokens = action.prompt_tokens, len(action.token_ids)
        return ChatResponse(self._turns, message, reason, *tokens), not ends

    async def _next_request(self, is_at_limit: bool = False) -> PendingRequest | None:
        """Returns the next request, or None if the agent exited. At a limit any status is fine."""
        timeout_s = self._config.env.timeout_s
        asking, exited = asyncio.ensure_future(self._agent.endpoint.asked.get()), self._agent.exited
        either: list[asyncio.Future[Any]] = [asking, exited]
        try:
            done, _ = await asyncio.wait(
                either, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            asking.cancel()
        if not done:
            raise EnvError(f"the agent made no request in {timeout_s:g} s (env.timeout_s)")
        if exited not in done:
            return asking.result()
        if exited.result() and not is_at_limit:
            raise EnvError(f"the agent exited with {exited.result()}{self._agent.log_tail()}")
        return None


def _appended(before: ChatRequest, reply: Message, now: ChatRequest) -> tuple[Message, ...]:
    """Returns the messages that `now` appends to the last exchange, or () if more has changed."""
    count = len(before.messages)
    if now.tools != before.tools or now.messages[:count] != before.messages:
        return ()
    echoed = [
        replace(each, content=each.content.strip()) for each in now.messages[count : count + 1]
    ]
    is_echo = echoed == [replace(reply, content=reply.content.strip())]
    return now.messages[count + 1 :] if is_echo else ()
