"""The tools that a harness names, and what a worker's episodes share of them."""

import asyncio
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from rollouts.agent.tools.classes import TOOL_HOSTS
from rollouts.agent.tools.host import serve_tool
from rollouts.agent.tools.mcp_servers import McpSession
from rollouts.base.tool_arguments import schema_of
from rollouts.config.built_in import BUILT_IN_TOOLS, SANDBOX_TOOLS
from rollouts.config.code_versions import uses_global_state
from rollouts.config.schema import HarnessConfig
from rollouts.config.values import is_code
from rollouts.envs.user.environment import EnvHosts, UserEnvironment
from rollouts.sandbox.hosts.functions import HostPool
from rollouts.sandbox.tools import SandboxTools
from rollouts.types.messages import Call
from rollouts.types.tasks import EnvError


class Offered(NamedTuple):
    schema: Any
    kind: Literal["built_in", "function", "class", "verl", "mcp"]
    entry: int
    """Its place in the harness's `tools`, or in its `mcp`."""


def sub_agents(tasks: list[str]) -> None:
    """Give each task to a sub-agent. They work at once, with your tools and files, and see nothing
    of this conversation, so write each task in full. You get their last replies."""


class HarnessTools:
    def __init__(self, harness: HarnessConfig, pool: HostPool) -> None:
        self.harness, self._pool = harness, pool
        self._offered: dict[str, Offered] | None = None
        self._loading = asyncio.Lock()
        self._classes: dict[int, EnvHosts] = {}
        self._shared = [McpSession(each, pool.config.timeout_s) for each in harness.servers]

    async def offered(self) -> Mapping[str, Offered]:
        """By name, in the harness's order. Raises `EnvError` if a tool is bad."""
        async with self._loading:
            if self._offered is None:
                found = [e for n in range(len(self.harness.tools)) for e in await self._load(n)]
                for number, session in enumerate(self._shared):
                    found += [Offered(each, "mcp", number) for each in await session.schemas()]
                    if not session.server.shared:
                        await session.close()
                names = [each.schema["function"]["name"] for each in found]
                for name in (each for each in names if names.count(each) > 1):
                    raise EnvError(f"two tools are named {name}. Rename one")
                self._offered = dict(zip(names, found, strict=True))
        return self._offered

    async def call_function(self, entry: int, call: Call) -> str:
        return await self._pool.of(serve_tool, "tool", self.harness.tools[entry]).call(
            call.arguments
        )

    def instances(self, row: str) -> dict[int, UserEnvironment]:
        """For one episode, of each entry that is a class. Call `offered` first."""
        limit = self.harness.max_result_chars
        return {n: UserEnvironment(e, row, 0, limit, "go_on") for n, e in self._classes.items()}

    def sessions(self) -> list[McpSession]:
        """For one episode, with each MCP server."""
        timeout_s = self._pool.config.timeout_s
        return [e if e.server.shared else McpSession(e.server, timeout_s) for e in self._shared]

    async def close(self) -> None:
        for session in self._shared:
            await session.close()
        for hosts in self._classes.values():
            await hosts.close()

    async def _load(self, entry: int) -> list[Offered]:
        if (code := self.harness.tools[entry]) in BUILT_IN_TOOLS:
            tool = getattr(SandboxTools, code) if code in SANDBOX_TOOLS else sub_agents
            return [Offered(schema_of(tool), "built_in", entry)]
        facts = await (hosts := self._pool.of(serve_tool, "tool", code)).facts()
        if facts["kind"] != "function":
            await hosts.close()
            isolate = is_code(code) and uses_global_state(code, {})
            self._classes[entry] = EnvHosts(
                code, self._pool.config.timeout_s, isolate, {}, TOOL_HOSTS
            )
        return [Offered(each, facts["kind"], entry) for each in facts["schemas"]]
