"""The tools that a harness names, and the processes in which a user's functions run."""

from collections.abc import Mapping
from typing import Any

from rollouts.config import EnvConfig, HarnessConfig
from rollouts.envs.messages import Call
from rollouts.envs.protocol import EnvError
from rollouts.envs.user.arguments import schema_of
from rollouts.envs.user.functions import FunctionHosts
from rollouts.harness.sandbox_tools import NAMES, SandboxTools


class Toolbox:
    def __init__(self, harness: HarnessConfig, config: EnvConfig) -> None:
        self.harness = harness
        self.built_in = [each for each in harness.tools if each in NAMES]
        self._hosts = {e: FunctionHosts(e, "tool", config) for e in harness.tools if e not in NAMES}
        self._schemas: dict[str, Any] = {}

    async def schemas(self) -> Mapping[str, Any]:
        """By name, in the harness's order. Raises `EnvError` unless all the tools load."""
        if not self._schemas:
            schemas = {}
            for tool in self.harness.tools:
                if tool in NAMES:
                    schema = schema_of(getattr(SandboxTools, tool))
                else:
                    schema = (await self._hosts[tool].facts())["schema"]
                if (name := schema["function"]["name"]) in schemas:
                    raise EnvError(f"two tools are named {name}. Rename one")
                schemas[name] = schema
            self._schemas = schemas
        return self._schemas

    async def call(self, call: Call) -> str:
        """Of one of the user's."""
        tools = dict(zip(await self.schemas(), self.harness.tools, strict=True))
        return await self._hosts[tools[call.name]].call(call.arguments)

    async def close(self) -> None:
        for hosts in self._hosts.values():
            await hosts.close()
