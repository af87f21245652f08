"""One episode's tools: its harness's, and those of its assignment.

When the model makes a mistake in a call, the result is an error message for it to read.
"""

import json
from typing import Any

from rollouts.agent.tools.arguments import ArgumentError, converted, schema_of
from rollouts.agent.tools.harness_tools import HarnessTools
from rollouts.envs.assignments.protocol import Assignment, Tool, ToolError
from rollouts.sandbox.protocol import PathError, Snapshot
from rollouts.sandbox.tools import SandboxTools
from rollouts.sandbox.workspace import Workspace
from rollouts.types.messages import Call
from rollouts.types.tasks import FinalError


class EpisodeTools:
    def __init__(
        self,
        harness_tools: HarnessTools,
        workspace: Workspace,
        assignment: Assignment | None = None,
    ) -> None:
        self.workspace, self._harness_tools, self._assignment = workspace, harness_tools, assignment
        own = [getattr(SandboxTools(workspace), name) for name in harness_tools.built_in]
        own += assignment.tools() if assignment else ()
        self._own: dict[str, Tool] = {each.__name__: each for each in own}

    async def schemas(self) -> list[Any]:
        """Raises `EnvError` unless all the tools load."""
        schemas = dict(await self._harness_tools.schemas())
        for name, tool in self._own.items():
            if name in schemas and name not in self._harness_tools.built_in:
                raise FinalError(f"the task has a tool of its own named {name}. Rename yours")
            schemas[name] = schema_of(_unbound(tool))
        return list(schemas.values())

    async def use(self, call: Call) -> str:
        result, limit = await self._result(call), self._harness_tools.harness.max_result_chars
        if len(result) <= limit:
            return result
        gap = f"\n({len(result) - limit:,} characters are left out.)\n"
        return result[: limit // 2] + gap + result[limit // 2 - limit :]

    async def rest(self) -> tuple[bytes | None, Snapshot | None]:
        """Pauses the sandbox. Returns snapshots of the assignment and workspace, if changed."""
        state = self._assignment.snapshot() if self._assignment else None
        return state, await self.workspace.rest()

    async def _result(self, call: Call) -> str:
        if tool := self._own.get(call.name):
            try:
                return await tool(**converted(_unbound(tool), json.loads(call.arguments)))
            except (ArgumentError, ToolError, PathError) as error:
                return f"Error: {error}."
        if call.name in (known := await self._harness_tools.schemas()):
            return await self._harness_tools.call(call)
        names = ", ".join({**known, **self._own})
        return f"Error: there is no tool {call.name}. Use one of: {names}."


def _unbound(tool: Any) -> Any:
    return tool.__func__
