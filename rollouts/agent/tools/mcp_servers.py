"""A session with an MCP server, through the `mcp` SDK. It connects when it is first used."""

import asyncio
import json
import os
from collections.abc import Awaitable, Callable, Iterator
from importlib.util import find_spec
from typing import Any, TypeVar

from rollouts.base.tether import search_path
from rollouts.config.mcp import McpServer
from rollouts.types.messages import Call, as_result
from rollouts.types.tasks import EnvError, Step
from rollouts.types.tool_schemas import function_tool

T = TypeVar("T")

_BAD_CALL_CODES = (-32602, -32601)
"""JSON-RPC's codes for invalid parameters and an unknown method."""
CLOSE_TIMEOUT_S = 10.0


class McpSession:
    def __init__(self, server: McpServer, timeout_s: float) -> None:
        self.server, self._timeout_s = server, timeout_s
        self.has_lost_state = False
        """Set it if the episode has used an earlier session."""
        self._client: asyncio.Future[Any] | None = None
        self._holding: asyncio.Task[None] | None = None

    async def schemas(self) -> list[Any]:
        async def listed(client: Any) -> list[Any]:
            tools = [*(page := await client.list_tools()).tools]
            while page.next_cursor:
                tools += (page := await client.list_tools(cursor=page.next_cursor)).tools
            return tools

        tools, wanted = await self._use(listed), self.server.tools
        if missing := set(wanted) - {each.name for each in tools}:
            raise EnvError(f"the MCP server {self.server.name} has no tool {min(missing)}")
        functions = (
            {
                "name": each.name,
                "description": each.description or "",
                "parameters": each.input_schema,
            }
            for each in tools
            if each.name in wanted or not wanted
        )
        try:
            return [*map(function_tool, functions)]
        except ValueError as error:
            raise EnvError(f"the MCP server {self.server.name} has a bad tool: {error}") from error

    async def call(self, call: Call) -> Step:
        async def called(client: Any) -> str:
            from mcp import MCPError

            try:
                result = await client.call_tool(call.name, json.loads(call.arguments))
            except MCPError as error:
                if error.code not in _BAD_CALL_CODES:
                    raise
                return f"Error: {error.message}"
            text = "\n".join(_texts(result.content)) or as_result(result.structured_content or "")
            return f"Error: {text.removeprefix('Error ')}" if result.is_error else text

        text, has_lost = as_result(await self._use(called)), self.has_lost_state
        self.has_lost_state = False
        note = f"the MCP server {self.server.name} has a new session, without any state of the last"
        return Step(text, 0.0, note=note * has_lost)

    async def close(self) -> None:
        holding, self._holding, self._client = self._holding, None, None
        if holding:
            self._closing.set()
            if (await asyncio.wait([holding], timeout=CLOSE_TIMEOUT_S))[1]:
                holding.cancel()

    async def _use(self, work: Callable[[Any], Awaitable[T]]) -> T:
        if not find_spec("mcp"):
            raise EnvError("it needs the MCP SDK. Install it: pip install 'rollover[mcp]'")
        if not self._client:
            self._client, self._closing = (
                asyncio.get_running_loop().create_future(),
                asyncio.Event(),
            )
            self._holding = asyncio.create_task(self._hold(self._client, self._closing))
        client = self._client
        try:
            async with asyncio.timeout(self._timeout_s):
                return await work(await asyncio.shield(client))
        except Exception as error:  # the SDK's errors, and its transports', share no other base
            if not await self._serves_others(client) and self._client is client:
                if self._holding and not client.done():
                    self._holding.cancel()
                await self.close()
            raise EnvError(f"the MCP server {self.server.name} {self._problem(error)}") from error

    async def _serves_others(self, client: asyncio.Future[Any]) -> bool:
        """Whether a shared session still answers, so that one failed call need not end it."""
        if not (self.server.shared and client.done()):
            return False
        try:
            async with asyncio.timeout(self._timeout_s):
                await client.result().list_tools(cache_mode="bypass")
        except Exception:
            return False
        return True

    def _problem(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, TimeoutError):
            return f"gave no answer in {self._timeout_s:g} s (env.timeout_s)"
        return f"failed: {type(error).__name__}: {error!s:.300}"

    async def _hold(self, client: asyncio.Future[Any], closing: asyncio.Event) -> None:
        """The SDK's contexts must be entered and left by one task."""
        try:
            async with self._new_client() as connected:
                client.set_result(connected)
                await closing.wait()
        except Exception as error:  # a later failure shows in the call that meets it
            if not client.done():
                client.set_exception(error)

    def _new_client(self) -> Any:
        import httpx2
        from mcp import Client, StdioServerParameters

        server = self.server
        if not server.url:
            inherited = {name: os.environ[name] for name in server.env if name in os.environ}
            program, *words = server.words
            variables = inherited | {"PATH": search_path()}
            return Client(StdioServerParameters(command=program, args=words, env=variables))
        token = os.environ[server.token_env] if server.token_env else None

        def authorized(request: httpx2.Request) -> httpx2.Request:
            request.headers["Authorization"] = f"Bearer {token}"
            return request

        return Client(server.url, auth=httpx2.FunctionAuth(authorized) if token else None)


def _texts(content: list[Any]) -> Iterator[str]:
    for part in content:
        text = getattr(getattr(part, "resource", part), "text", None)
        yield f"({part.type} content, which cannot be shown)" if text is None else text
