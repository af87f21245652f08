"""One episode's tools: its harness's, and those of its assignment or environment.

When the model makes a mistake in a call, the result is an error message for it to read.
"""

import json
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any

import msgspec
from msgspec.structs import replace

from rollouts.agent.tools.harness_tools import HarnessTools, Offered
from rollouts.base.tool_arguments import ArgumentError, converted, schema_of, unbound
from rollouts.config.built_in import SANDBOX_TOOLS
from rollouts.envs.assignments.protocol import Assignment, Tool, ToolError
from rollouts.envs.user.environment import UserEnvironment
from rollouts.rewards.conventions import ToolScores
from rollouts.sandbox.protocol import PathError, Snapshot
from rollouts.sandbox.tools import SandboxTools
from rollouts.sandbox.workspace import Workspace
from rollouts.types.messages import Call, shortened
from rollouts.types.tasks import EnvHistory, FinalError, Step

_TASK = "task"
"""The key of an environment's or an assignment's snapshot. A tool's is its entry's number."""


class EpisodeTools:
    def __init__(
        self,
        harness_tools: HarnessTools,
        workspace: Workspace,
        row: str,
        assignment: Assignment | None = None,
        env: UserEnvironment | None = None,
        needs: Sequence[str] = (),
    ) -> None:
        """`needs` are the built-in tools that the task brings, whatever the harness has."""
        self.workspace, self.harness = workspace, harness_tools.harness
        self._harness_tools, self._row = harness_tools, row
        self._assignment, self._env = assignment, env
        built_in = (each for each in (*self.harness.tools, *needs) if each in SANDBOX_TOOLS)
        own = [getattr(SandboxTools(workspace), name) for name in built_in]
        own += assignment.tools() if assignment else ()
        self._own: dict[str, Tool] = {each.__name__: each for each in own}
        self._sessions = harness_tools.sessions()
        self._instances: dict[int, UserEnvironment] = {}
        self._snapshots: dict[int | str, bytes] = {}
        self._offered: dict[str, Offered] = {}
        self.schemas: list[Any] = []
        self.of_env: set[str] = set()
        self.has_ended = False
        """Whether a tool has ended the episode."""

    async def load(self, of_env: str) -> None:
        """Raises `EnvError` unless all the tools load. `of_env` is as in `Step.tools`."""
        self._offered = dict(await self._harness_tools.offered())
        schemas = {name: each.schema for name, each in self._offered.items()}
        given = {each["function"]["name"]: each for each in json.loads(of_env or "[]")}
        own = {name: schema_of(unbound(tool)) for name, tool in self._own.items()}
        for name in (own | given).keys() & schemas.keys():
            if name in given or self._offered[name].kind != "built_in":
                raise FinalError(f"the task has a tool of its own named {name}. Rename yours")
        self.schemas, self.of_env = [*(schemas | own | given).values()], {*given}
        self._instances = self._harness_tools.instances(self._row)

    async def open(self, seed: int) -> None:
        for entry, instance in self._instances.items():
            self._keep(entry, (await instance.reset(seed)).snapshot)

    async def resume(
        self, seed: int, calls: Sequence[tuple[Call, str]], state: bytes | None
    ) -> bytes | None:
        """`calls` have their results. Returns the part of `state` that is the task's."""
        if self._instances and state:
            self._snapshots = msgspec.msgpack.decode(state, type=dict[int | str, bytes])
        known = [
            (self._offered[e.name], e, result) for e, result in calls if e.name in self._offered
        ]
        for entry, instance in self._instances.items():
            own = [
                (e, result)
                for tool, e, result in known
                if tool.entry == entry and tool.kind != "mcp"
            ]
            results = ["", *(result for _, result in own)]
            await instance.resume(
                EnvHistory(seed, [e for e, _ in own], results, self._snapshots.get(entry))
            )
        for session in (self._sessions[tool.entry] for tool, _, _ in known if tool.kind == "mcp"):
            session.has_lost_state = not session.server.shared
        return self._snapshots.get(_TASK) if self._instances else state

    def has_effects(self, call: Call) -> bool:
        """Whether it may change what a snapshot holds."""
        tool = self._offered.get(call.name)
        return (
            call.name in self._own
            or call.name in self.of_env
            or bool(tool and tool.kind in ("class", "verl"))
        )

    async def use(self, call: Call) -> Step:
        """The step's observation is the result."""
        tool = self._offered.get(call.name)
        if self._env and call.name in self.of_env:
            self._keep(_TASK, (step := await self._env.step(call)).snapshot)
        elif tool and tool.kind in ("class", "verl"):
            self._keep(tool.entry, (step := await self._instances[tool.entry].step(call)).snapshot)
        else:
            step = await self._unshortened(call, tool)
            step = replace(
                step, observation=shortened(step.observation, self.harness.max_result_chars)
            )
        self.has_ended |= step.terminated
        return step

    async def rest(self) -> tuple[bytes | None, Snapshot | None]:
        """Pauses the sandbox. Returns the state to store, and the workspace if it has changed."""
        state = self.state(self._assignment.snapshot() if self._assignment else None)
        return state, await self.workspace.rest()

    def state(self, of_task: bytes | None) -> bytes | None:
        """What to store with a turn, given any new snapshot of the task's own."""
        self._keep(_TASK, of_task)
        if self._instances and self._snapshots:
            return msgspec.msgpack.encode(self._snapshots)
        return self._snapshots.pop(_TASK, None)

    async def scores(self) -> tuple[ToolScores, str]:
        """What verl's tools have given, and a note of any that could not be restored."""
        steps, final, note = list[float](), dict[str, float](), ""
        for entry in sorted({each.entry for each in self._offered.values() if each.kind == "verl"}):
            step = await self._instances[entry].step("")
            try:
                own = msgspec.json.decode(step.observation, type=ToolScores)
            except msgspec.DecodeError as error:
                raise FinalError(f"no reward: a tool gave {step.observation:.200}") from error
            steps, final, note = [*steps, *own.steps], final | own.final, note or step.note
        return ToolScores(tuple(steps), final), note

    async def close(self, is_over: bool) -> None:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self.workspace.close, is_over)
            for instance in self._instances.values():
                stack.push_async_callback(instance.close)
            for session in (each for each in self._sessions if not each.server.shared):
                stack.push_async_callback(session.close)

    def _keep(self, owner: int | str, snapshot: bytes | None) -> None:
        if snapshot is not None:
            self._snapshots[owner] = snapshot

    async def _unshortened(self, call: Call, tool: Offered | None) -> Step:
        if own := self._own.get(call.name):
            try:
                return Step(await own(**converted(unbound(own), json.loads(call.arguments))), 0.0)
            except (ArgumentError, ToolError, PathError) as error:
                return Step(f"Error: {error}.", 0.0)
        if tool and tool.kind == "mcp":
            return await self._sessions[tool.entry].call(call)
        if tool:
            return Step(await self._harness_tools.call_function(tool.entry, call), 0.0)
        names = ", ".join(each["function"]["name"] for each in self.schemas)
        return Step(f"Error: there is no tool {call.name}. Use one of: {names}.", 0.0)
