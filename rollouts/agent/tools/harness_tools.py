"""The tools that a harness names, and the processes in which a user's functions run."""

from collections.abc import Mapping
from typing import Any

from rollouts.agent.tools.arguments import schema_of
from rollouts.agent.tools.host import serve_tool
from rollouts.config.built_in import BUILT_IN_TOOLS
from rollouts.config.schema import EnvConfig, HarnessConfig
from rollouts.sandbox.hosts.functions import FunctionHosts
from rollouts.sandbox.hosts.process import Hosted
from rollouts.sandbox.tools import SandboxTools
from rollouts.types.messages import Call
from rollouts.types.tasks import EnvError


class HarnessTools:
    def __init__(self, harness: HarnessConfig, config: EnvConfig) -> None:
        self.harness = harness
        self.built_in = [each for each in harness.tools if each in BUILT_IN_TOOLS]
        self._hosts = {
            e: FunctionHosts(Hosted(serve_tool, "tool", e), config)
            for e in harness.tools
            if e not in BUILT_IN_TOOLS
        }
        self._schemas: dict[str, Any] = {}

    async def schemas(self) -> Mapping[str, Any]:
        """Returns schemas by name, in the harness's order. Raises `EnvError` if a tool is bad."""
        if not self._schemas:
            schemas = {}
            for tool in self.harness.tools:
                if tool in BUILT_IN_TOOLS:
                    schema = schema_of(getattr(SandboxTools, tool))
                else:
                    schema = (await self._hosts[tool].facts())["schema"]
                if (name := schema["function"]["name"]) in schemas:
                    raise EnvError(f"two tools are named {name}. Rename one")
                schemas[name] = schema
            self._schemas = schemas
        return self._schemas

    async def call(self, call: Call) -> str:
        """Calls one of the user's tools in its host process."""
        tools = dict(zip(await self.schemas(), self.harness.tools, strict=True))
        return await self._hosts[tools[call.name]].call(call.arguments)

    async def close(self) -> None:
        for hosts in self._hosts.values():
            await hosts.close()
