"""Runs a turn's tool calls, and passes any turn without calls to the task's own `AgentEnv`."""

import json
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from rollouts.agent.protocol import AgentEnv, History, Observation, PastTurn
from rollouts.agent.tools.episode_tools import EpisodeTools
from rollouts.agent.tools.format import ToolFormat
from rollouts.agent.tools.harness_tools import sub_agents
from rollouts.agent.transcript import Transcript
from rollouts.base.tool_arguments import ArgumentError, converted
from rollouts.models.call_formats import MalformedCallError
from rollouts.types.actions import Action, Grade
from rollouts.types.messages import Call, Message, shortened
from rollouts.types.pieces import CallRecord
from rollouts.types.tasks import Step

MAX_SUB_AGENTS = 32
"""In one call."""
_UNREADABLE = Call("unreadable", "{}")


class _ToolTurns:
    """What the lead and its sub-agents have in common: all their tools, and the state of those."""

    def __init__(self, tool_format: ToolFormat, tools: EpisodeTools) -> None:
        self._tool_format, self._tools = tool_format, tools
        self._calls = 0

    def _parse(self, action: Action) -> tuple[Message, str | None]:
        """Parses a turn into a message. Also returns an error for the model if a call is bad."""
        if not self._tools.schemas:
            return Message("assistant", action.text), None
        try:
            read = self._tool_format.format.read
            parts = read(action.text, self._tools.schemas, action.is_thinking, action.is_cut)
            return Message("assistant", *parts), None
        except MalformedCallError as error:
            problem = (
                f"Error: the call cannot be read: {error}. Write:\n{self._tool_format.example}"
            )
            return Message("assistant", action.text, (_UNREADABLE,)), problem

    def _delegates(self, call: Call) -> bool:
        return call.name == sub_agents.__name__ and call.name in self._tools.harness.tools

    def _reports(self, call: Call) -> str:
        return "Error: a sub-agent cannot start others."

    async def _use(self, calls: Sequence[Call], problem: str | None) -> Observation:
        steps = []
        for call in calls:
            if problem or self._tools.has_ended:
                steps.append(Step(problem or "The episode is over.", 0.0))
            else:
                is_own = self._delegates(call)
                steps.append(
                    Step(self._reports(call), 0.0) if is_own else await self._tools.use(call)
                )
        results = tuple(each.observation for each in steps)
        has_effects = any(map(self._tools.has_effects, calls))
        state, workspace = await self._tools.rest() if has_effects else (None, None)
        step = Step("\n".join(results), sum(each.reward for each in steps), self._tools.has_ended)
        step = replace(step, snapshot=state, note=max(each.note for each in steps))
        answers = [Message("tool", each) for each in results]
        observed = self._tool_format.follow_up(step, answers, calls, self._calls)
        self._calls += len(calls)
        known = {each["function"]["name"] for each in self._tools.schemas}
        outcomes = tuple(
            CallRecord(call.name if call.name in known else "", result.startswith("Error: "))
            for call, result in zip(calls, results, strict=True)
        )
        several = results if len(results) > 1 else ()
        return replace(observed, results=several, workspace=workspace, outcomes=outcomes)


class SubAgent(_ToolTurns):
    def __init__(self, task: str, tool_format: ToolFormat, tools: EpisodeTools) -> None:
        super().__init__(tool_format, tools)
        self._task, self.report = task, "(It was stopped by a limit.)"

    async def open(self, seed: int) -> Observation:
        asked = [Message("user", self._task)]
        return self._tool_format.opening(Step(self._task, 0.0), asked, self._tools.schemas)

    async def resume(self, history: History) -> None:
        """It is given its own turns. The lead has restored the tools."""
        for turn in history.turns:
            self._calls += len(turn.step.calls)
            self.report = self.report if turn.step.calls else turn.action.said.strip()

    def sub_agents(self, action: Action) -> Sequence[AgentEnv]:
        return ()

    def has_effects(self, action: Action) -> bool:
        return any(map(self._tools.has_effects, self._parse(action)[0].calls))

    async def step(self, action: Action) -> Observation:
        message, problem = self._parse(action)
        if message.calls:
            return await self._use(message.calls, problem)
        self.report = action.said.strip()
        return Observation(Step("", 0.0, terminated=True))

    async def grade(self) -> Grade:
        return Grade()

    async def close(self, is_over: bool) -> None:
        """Its tools are the lead's."""


class HarnessEnv(_ToolTurns):
    def __init__(
        self,
        within: AgentEnv,
        tool_format: ToolFormat,
        tools: EpisodeTools,
        transcript: Transcript | None = None,
    ) -> None:
        super().__init__(tool_format, tools)
        self._inner, self._transcript = within, transcript
        self._sub_agents: list[SubAgent] = []  # this turn's, until their reports are read

    async def open(self, seed: int) -> Observation:
        observed = await self._inner.open(seed)
        await self._tools.load(observed.step.tools)
        await self._tools.open(seed)
        step = replace(observed.step, snapshot=self._tools.state(observed.step.snapshot))
        return self._tool_format.opening(step, observed.messages, self._tools.schemas)

    async def resume(self, history: History) -> None:
        await self._tools.load(history.tools)
        of_task, calls = list[PastTurn](), list[tuple[Call, str]]()
        for turn in history.turns:
            (message, _), step = self._parse(turn.action), turn.step
            results = (step.results or [step.observation]) if message.calls else ()
            for call, result in zip(message.calls, results, strict=False):
                calls.append((call, result))
                if call.name in self._tools.of_env:
                    of_task.append(PastTurn(turn.action, replace(step, observation=result), call))
            self._tools.has_ended |= step.terminated and bool(message.calls)
            if not step.branch:
                self._calls += len(message.calls)
                of_task += [] if message.calls else [turn]
                if message.calls:
                    self._record(turn.action, message, results)
        own = await self._tools.resume(history.seed, calls, history.env_snapshot)
        await self._inner.resume(replace(history, turns=of_task, env_snapshot=own))

    def sub_agents(self, action: Action) -> Sequence[AgentEnv]:
        calls = (
            self._parse(action)[0].calls if sub_agents.__name__ in self._tools.harness.tools else ()
        )
        self._sub_agents = []
        for call in filter(self._delegates, calls):
            with suppress(ArgumentError):
                self._sub_agents += [
                    SubAgent(e, self._tool_format, self._tools) for e in _tasks(call)
                ]
        return [*self._sub_agents]

    def has_effects(self, action: Action) -> bool:
        return True

    async def step(self, action: Action) -> Observation:
        message, problem = self._parse(action)
        if message.calls:
            observed = await self._use(message.calls, problem)
            self._record(action, message, observed.results or [observed.step.observation])
            return observed
        self._record(action, message, ())
        step = (observed := await self._inner.step(action)).step
        return replace(observed, step=replace(step, snapshot=self._tools.state(step.snapshot)))

    async def grade(self) -> Grade:
        note = ""
        if self._transcript:
            self._transcript.tool_scores, note = await self._tools.scores()
        return replace(await self._inner.grade(), note=note)

    async def close(self, is_over: bool) -> None:
        try:
            await self._tools.close(is_over)
        finally:
            await self._inner.close(is_over)

    def _reports(self, call: Call) -> str:
        try:
            count, limit = len(_tasks(call)), self._tools.harness.max_result_chars
        except ArgumentError as error:
            return f"Error: {error}."
        own, self._sub_agents = self._sub_agents[:count], self._sub_agents[count:]
        return "\n\n".join(f"{n}. {shortened(e.report, limit)}" for n, e in enumerate(own, 1))

    def _record(self, action: Action, message: Message, results: Sequence[str]) -> None:
        if self._transcript:
            self._transcript.add([message, *(Message("tool", each) for each in results)], action)


def _tasks(call: Call) -> list[str]:
    tasks: list[str] = converted(sub_agents, json.loads(call.arguments))["tasks"]
    if not 0 < len(tasks) <= MAX_SUB_AGENTS:
        raise ArgumentError(f"give from 1 to {MAX_SUB_AGENTS} tasks")
    return tasks
