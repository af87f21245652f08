"""An outside agent as a scene: each of its requests is a cue, and each turn answers one.

A request that only adds to the last exchange continues its tokens. Any other starts a segment. A
lost agent is started again and given its stored answers, so long as it asks the same.
"""

import asyncio
from contextlib import AsyncExitStack, suppress
from hashlib import sha256
from typing import Any

import msgspec
from msgspec.structs import replace

from rollouts.agent.scene import Action, Cue, Grade, History
from rollouts.config import SourceConfig
from rollouts.envs.messages import Message
from rollouts.envs.protocol import EnvError, FinalError, Step
from rollouts.gateway.process import running_agent
from rollouts.gateway.server import Asked, Gateway
from rollouts.gateway.wire import Answer, Question
from rollouts.harness.calls import MalformedCallError
from rollouts.harness.dialect import Dialect
from rollouts.rewards.grader import Transcript
from rollouts.sandbox.protocol import PathError


class AgentScene:
    def __init__(
        self,
        gateway: Gateway,
        source: SourceConfig,
        name: str,
        timeout_s: float,
        dialect: Dialect,
        transcript: Transcript,
    ) -> None:
        self._gateway, self._source, self._timeout_s = gateway, source, timeout_s
        self._dialect, self._transcript = dialect, transcript
        self._stack = AsyncExitStack()
        weights = dict(zip(source.rewards, source.reward_weights, strict=False))
        self._weight = weights.get("agent", 1.0)  # of what it writes to its reward file
        self._turns, self._rewarded = 0, 0.0
        self._name, self._digest = name, sha256()  # of all that it has asked

    async def open(self, seed: int) -> Cue:
        self._line = await self._gateway.open_line()
        self._stack.callback(self._gateway.close_line, self._line)
        row, problem = self._transcript.row, self._transcript.problem
        running = running_agent(self._source.agent, self._name, self._line, row, problem, seed)
        self._agent = await self._stack.enter_async_context(running)
        if not (asked := await self._next()):
            raise EnvError(f"the agent ended without a request{self._agent.last_words()}")
        self._asked = asked
        return self._whole(asked.question, 0.0)

    async def resume(self, history: History) -> None:
        cue, seen = await self.open(history.seed), history.opening
        for number, turn in enumerate([*history.turns, None]):
            is_same = turn or cue.step.snapshot == history.env_snapshot
            if cue.step.terminated or cue.step.observation != seen or not is_same:
                raise EnvError(
                    f"the agent was lost, and had asked something else by request {number}. "
                    "Keep times and random numbers out of its messages"
                )
            if turn:
                cue, seen = await self.step(turn.action), turn.observation
        self._rewarded = sum(each.reward for each in history.turns)

    async def step(self, action: Action) -> Cue:
        before = self._asked.question
        answer, is_exact = self._answer(before, action)
        self._asked.answer.set_result(answer)
        self._transcript.add([answer.message], replace(action, is_cut=action.is_cut and is_exact))
        asked = await self._next()
        total = self._agent.reward()
        if total is None and not asked and "agent" in self._source.rewards:
            raise FinalError(
                "no reward: the agent wrote none to the file that ROLLOVER_REWARD names"
            )
        earned = self._weight * (total or 0.0)
        reward, self._rewarded = earned - self._rewarded, earned
        if not asked:
            return Cue(Step("", reward, terminated=True))
        self._asked, question = asked, asked.question
        if not (is_exact and (added := _added(before, answer.message, question))):
            return self._whole(question, reward)
        self._transcript.add(added)
        text = "\n".join(each.content for each in added)
        step = self._step(text, reward, question, added)
        earlier = sum(len(each.calls) for each in before.messages)
        return self._dialect.sequel(step, added, answer.message.calls, earlier)

    async def grade(self) -> Grade:
        """Hidden tests and a judge get a copy of the files that it has left."""
        problem = self._transcript.problem
        if problem.deliverables or (problem.tests and problem.tests.is_on_workspace):
            files = await asyncio.to_thread(self._agent.files)
            try:
                await (await self._transcript.workspace.awake()).write(files)
            except PathError as error:
                raise FinalError(
                    f"no reward: the agent's files cannot be graded: {error}"
                ) from error
        return await self._transcript.grade()

    async def close(self, is_over: bool) -> None:
        await self._stack.aclose()
        await self._transcript.workspace.close(is_over)

    def _whole(self, question: Question, reward: float) -> Cue:
        news = (question.messages, question.tools)
        step = self._step(question.messages[-1].content, reward, question, news)
        return self._dialect.opening(step, question.messages, question.tools)

    def _step(self, text: str, reward: float, question: Question, news: object) -> Step:
        self._digest.update(msgspec.json.encode(news))
        return Step(
            text, reward, max_turn_tokens=question.max_tokens, snapshot=self._digest.digest()
        )

    def _answer(self, question: Question, action: Action) -> tuple[Answer, bool]:
        """And whether it has all that was sampled, which an engine does not stop at a string."""
        ends = [at for each in question.stops if (at := action.text.find(each)) >= 0]
        message = Message("assistant", action.text[: min(ends, default=None)])
        is_cut = action.is_cut and not ends
        if question.tools:
            with suppress(MalformedCallError):  # the agent then sees it as text
                read = self._dialect.format.read
                parts = read(message.content, question.tools, action.is_thinking, is_cut)
                message = Message("assistant", *parts)
        reason = "tool_calls" if message.calls else "length" if is_cut else "stop"
        self._turns += 1
        tokens = action.prompt_tokens, len(action.token_ids)
        return Answer(self._turns, message, reason, *tokens), not ends

    async def _next(self) -> Asked | None:
        """None once the agent has ended well."""
        asking, exited = asyncio.ensure_future(self._line.asked.get()), self._agent.exited
        either: list[asyncio.Future[Any]] = [asking, exited]
        try:
            done, _ = await asyncio.wait(
                either, timeout=self._timeout_s, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            asking.cancel()
        if not done:
            raise EnvError(f"the agent made no request in {self._timeout_s:g} s (env.timeout_s)")
        if exited not in done:
            return asking.result()
        if exited.result():
            raise EnvError(f"the agent exited with {exited.result()}{self._agent.last_words()}")
        return None


def _added(before: Question, reply: Message, now: Question) -> tuple[Message, ...]:
    """The messages that follow the last exchange, if that is all that has changed."""
    count = len(before.messages)
    if now.tools != before.tools or now.messages[:count] != before.messages:
        return ()
    echoed = [
        replace(each, content=each.content.strip()) for each in now.messages[count : count + 1]
    ]
    is_echo = echoed == [replace(reply, content=reply.content.strip())]
    return now.messages[count + 1 :] if is_echo else ()
