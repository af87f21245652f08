"""A harness's tools. A call that is the model's mistake gets an error as its result."""

import json
from typing import Any

from rollouts.config import EnvConfig, HarnessConfig
from rollouts.envs.messages import Call
from rollouts.envs.protocol import EnvError
from rollouts.envs.user.function_host import schema_of
from rollouts.envs.user.functions import FunctionHosts
from rollouts.harness.sandbox_tools import NAMES, SandboxTools
from rollouts.sandbox.protocol import PathError
from rollouts.sandbox.workspace import Workspace


class Toolbox:
    def __init__(self, harness: HarnessConfig, config: EnvConfig) -> None:
        self._harness = harness
        self._hosts = {e: FunctionHosts(e, "tool", config) for e in harness.tools if e not in NAMES}
        self._by_name: dict[str, tuple[str, Any]] = {}

    async def schemas(self) -> list[Any]:
        """Raises `EnvError` unless all the tools load."""
        if not self._by_name:
            by_name = {}
            for tool in self._harness.tools:
                is_own = tool in NAMES
                schema = (
                    schema_of(getattr(SandboxTools, tool))
                    if is_own
                    else (await self._hosts[tool].facts())["schema"]
                )
                if (name := schema["function"]["name"]) in by_name:
                    raise EnvError(f"two tools are named {name}. Rename one")
                by_name[name] = tool, schema
            self._by_name = by_name
        return [schema for _, schema in self._by_name.values()]

    async def use(self, call: Call, workspace: Workspace) -> str:
        result, limit = await self._result(call, workspace), self._harness.max_result_chars
        if len(result) <= limit:
            return result
        gap = f"\n({len(result) - limit:,} characters are left out.)\n"
        return result[: limit // 2] + gap + result[limit // 2 - limit :]

    async def close(self) -> None:
        for hosts in self._hosts.values():
            await hosts.close()

    async def _result(self, call: Call, workspace: Workspace) -> str:
        await self.schemas()
        if call.name not in self._by_name:
            return f"Error: there is no tool {call.name}. Use one of: {', '.join(self._by_name)}."
        tool, schema = self._by_name[call.name]
        if tool in self._hosts:
            return await self._hosts[tool].call(call.arguments)
        arguments, wanted = json.loads(call.arguments), schema["function"]["parameters"]["required"]
        if arguments.keys() != set(wanted) or not all(type(e) is str for e in arguments.values()):
            return f"Error: {tool} takes these arguments, each a string: {', '.join(wanted)}."
        try:
            return str(await getattr(SandboxTools(await workspace.awake()), tool)(**arguments))
        except PathError as error:
            return f"Error: {error}."
