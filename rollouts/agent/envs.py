"""The `AgentEnv`s for gyms, problems and assignments, and the wrapper that adds tools to them."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from rollouts.agent.protocol import AgentEnv, History, Observation
from rollouts.agent.tools.episode_tools import EpisodeTools
from rollouts.agent.tools.format import ToolFormat
from rollouts.agent.transcript import Transcript
from rollouts.envs.assignments.protocol import Assignment
from rollouts.models.call_formats import MalformedCallError
from rollouts.sandbox.protocol import SandboxError
from rollouts.types.actions import Action, Grade
from rollouts.types.messages import Call, Message
from rollouts.types.pieces import CallRecord
from rollouts.types.problems import Problem
from rollouts.types.tasks import EnvHistory, Environment, FinalError, Step

_UNREADABLE = Call("unreadable", "{}")


class GymAgentEnv:
    """Adapts a Gym-style environment. Each observation is shown as a user message."""

    def __init__(self, env: Environment, reads_reasoning: bool = True) -> None:
        """With `reads_reasoning`, `env` gets the whole turn, and otherwise only its reply."""
        self._env, self._reads_reasoning = env, reads_reasoning

    async def open(self, seed: int) -> Observation:
        return _as_user(await self._env.reset(seed))

    async def resume(self, history: History) -> None:
        actions = [self._text(each.action) for each in history.turns]
        observations = [history.opening, *(each.observation for each in history.turns)]
        await self._env.resume(
            EnvHistory(history.seed, actions, observations, history.env_snapshot)
        )

    async def step(self, action: Action) -> Observation:
        return _as_user(await self._env.step(self._text(action)))

    async def grade(self) -> Grade:
        return Grade()

    async def close(self, is_over: bool) -> None:
        await self._env.close()

    def _text(self, action: Action) -> str:
        return action.text if self._reads_reasoning else action.said


def _as_user(step: Step) -> Observation:
    return Observation(step, [Message("user", step.observation)])


class ProblemEnv:
    """A single-turn task: the first reply ends the episode."""

    def __init__(self, problem: Problem, transcript: Transcript) -> None:
        self._messages, self.grade = problem.messages, transcript.grade

    async def open(self, seed: int) -> Observation:
        return Observation(Step(self._messages[-1].content, 0.0), self._messages)

    async def resume(self, history: History) -> None:
        """There is nothing to restore, as an unfinished problem has had no reply."""

    async def step(self, action: Action) -> Observation:
        return Observation(Step("", 0.0, terminated=True))

    async def close(self, is_over: bool) -> None:
        """There is nothing to release."""


class AssignmentEnv:
    """A task that is done with tools. A reply ends the episode, and its text is not graded."""

    def __init__(self, prompt: str, assignment: Assignment) -> None:
        self._prompt, self._assignment = prompt, assignment

    async def open(self, seed: int) -> Observation:
        return _as_user(Step(self._prompt, 0.0))

    async def resume(self, history: History) -> None:
        if history.env_snapshot is not None:
            self._assignment.restore(history.env_snapshot)

    async def step(self, action: Action) -> Observation:
        return Observation(Step("", 0.0, terminated=True))

    async def grade(self) -> Grade:
        try:
            return Grade(await self._assignment.grade())
        except SandboxError as error:
            raise FinalError(f"no reward: {error}") from error

    async def close(self, is_over: bool) -> None:
        """There is nothing to release outside this process."""


class HarnessEnv:
    """Runs a turn's tool calls, and passes any turn without calls to the wrapped `AgentEnv`."""

    def __init__(
        self,
        within: AgentEnv,
        tool_format: ToolFormat,
        episode_tools: EpisodeTools,
        transcript: Transcript | None = None,
    ) -> None:
        self._inner, self._tool_format, self._episode_tools = within, tool_format, episode_tools
        self._transcript = transcript
        self._tools: Sequence[Any] = ()
        self._calls = 0
        self.grade = within.grade

    async def open(self, seed: int) -> Observation:
        self._tools = await self._episode_tools.schemas()
        observed = await self._inner.open(seed)
        return self._tool_format.opening(observed.step, observed.messages, self._tools)

    async def resume(self, history: History) -> None:
        self._tools, replies = await self._episode_tools.schemas(), []
        for turn in history.turns:
            message, _ = self._parse(turn.action)
            if message.calls:
                self._calls += len(message.calls)
                self._record(turn.action, message, turn.results or [turn.observation])
            else:
                replies.append(turn)
        await self._inner.resume(replace(history, turns=replies))

    async def step(self, action: Action) -> Observation:
        message, parse_error = self._parse(action)
        if not message.calls:
            self._record(action, message, ())
            return await self._inner.step(action)
        results = [parse_error or await self._episode_tools.use(each) for each in message.calls]
        self._record(action, message, results)
        answers = [Message("tool", each) for each in results]
        state, workspace = await self._episode_tools.rest()
        step = Step("\n".join(results), 0.0, snapshot=state)
        observed = self._tool_format.follow_up(step, answers, message.calls, self._calls)
        self._calls += len(results)
        known = {each["function"]["name"] for each in self._tools}
        outcomes = tuple(
            CallRecord(call.name if call.name in known else "", result.startswith("Error: "))
            for call, result in zip(message.calls, results, strict=True)
        )
        several = tuple(results) if len(results) > 1 else ()
        return replace(observed, results=several, workspace=workspace, outcomes=outcomes)

    async def close(self, is_over: bool) -> None:
        try:
            await self._episode_tools.workspace.close(is_over)
        finally:
            await self._inner.close(is_over)

    def _parse(self, action: Action) -> tuple[Message, str | None]:
        """Parses a turn into a message. Also returns an error for the model if a call is bad."""
        if not self._tools:
            return Message("assistant", action.text), None
        try:
            read = self._tool_format.format.read
            parts = read(action.text, self._tools, action.is_thinking, action.is_cut)
            return Message("assistant", *parts), None
        except MalformedCallError as error:
            parse_error = (
                f"Error: the call cannot be read: {error}. Write:\n{self._tool_format.example}"
            )
            return Message("assistant", action.text, (_UNREADABLE,)), parse_error

    def _record(self, action: Action, message: Message, results: Sequence[str]) -> None:
        if self._transcript:
            messages = [message, *(Message("tool", each) for each in results)]
            self._transcript.add(messages, action)
