"""A session on an OpenEnv server, over its WebSocket protocol. It is hosted like a user's class."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import msgspec

from rollouts.config.sources.gyms import CAPACITY_WAIT_S

_MCP_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")
_ACT = "act"


class _Result(msgspec.Struct):
    observation: dict[str, Any]
    reward: float | bool | None = None
    done: bool | None = False


class OpenEnv:
    def __init__(self, task: dict[str, Any]) -> None:
        self._url, self._reset = task["name"].rstrip("/"), {"seed": task["seed"]} | task["options"]
        self._timeout_s: float = task["timeout_s"]
        self._http: aiohttp.ClientSession | None = None
        self._reader: asyncio.Task[None] | None = None

    async def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        self._http = self._http or aiohttp.ClientSession(raise_for_status=True)
        async with self._in_time(), self._http.get(f"{self._url}/schema") as response:
            schema = (await response.json())["action"]
        observation = _shown((await self._connect(self._http)).observation)
        fields = {k: v for k, v in schema.get("properties", {}).items() if k != "metadata"}
        needed, self._is_mcp = schema.get("required", []), schema.get("title") in _MCP_ACTIONS
        is_text = len(needed) == 1 and fields[needed[0]].get("type") == "string"
        self._text_field = needed[0] if is_text and not self._is_mcp else None
        if self._is_mcp:
            listed = (await self._ask("step", {"type": "list_tools"})).observation["tools"]
            tools = [_tool(e["name"], e["description"], e["input_schema"]) for e in listed]
        else:
            kept = {key: schema[key] for key in ("type", "required", "$defs") if key in schema}
            act = _tool(_ACT, schema.get("description", "Act."), kept | {"properties": fields})
            tools = [] if self._text_field else [act]
        return observation, {"tools": tools}

    async def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        """A reply is the action, where that is one text. Otherwise it ends the episode."""
        if not self._text_field:
            return "", 0.0, True, False, {}
        return *await self._act({self._text_field: action}), False, {}

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> tuple[str, float, bool]:
        call = {"type": "call_tool", "tool_name": name, "arguments": arguments}
        return await self._act(call if self._is_mcp else arguments)

    async def close(self) -> None:
        if self._reader:
            self._reader.cancel()
            await self._socket.close()
        if self._http:
            await self._http.close()

    @asynccontextmanager
    async def _in_time(self) -> AsyncIterator[None]:
        """The host's own timeout would end every session that it holds."""
        try:
            async with asyncio.timeout(self._timeout_s):
                yield
        except TimeoutError:
            silence = f"gave no answer in {self._timeout_s:g} s (env.timeout_s)"
            raise TimeoutError(f"{self._url} {silence}") from None

    async def _connect(self, http: aiohttp.ClientSession) -> _Result:
        """Opens a session and resets it. It waits its turn while the server is full."""
        deadline, wait_s = time.monotonic() + CAPACITY_WAIT_S, 0.05
        while True:
            async with self._in_time():
                self._socket = await http.ws_connect(f"{self._url}/ws", max_msg_size=2**27)
            self._replies: asyncio.Queue[str | None] = asyncio.Queue()
            self._reader = asyncio.create_task(self._read())
            try:
                return await self._ask("reset", self._reset)
            except _Refusal as error:
                if error.code != "CAPACITY_REACHED":
                    raise
                if time.monotonic() > deadline:
                    raise ConnectionError(f"{error}. Raise its max_concurrent_envs") from error
            await self._socket.close()
            await asyncio.sleep(wait_s := min(2 * wait_s, 2.0))

    async def _read(self) -> None:
        """It reads all the time, or the server's pings would go unanswered during a long turn."""
        replies = self._replies
        async for message in self._socket:
            replies.put_nowait(message.data)
        replies.put_nowait(None)

    async def _ask(self, kind: str, data: dict[str, Any]) -> _Result:
        async with self._in_time():
            if self._replies.empty():  # or the server has already refused, or gone
                await self._socket.send_json({"type": kind, "data": data})
            text = await self._replies.get()
        if not isinstance(text, str):
            raise ConnectionError(f"{self._url} closed the session")
        try:
            if (reply := json.loads(text))["type"] == "error":
                raise _Refusal(reply["data"])
            return msgspec.convert(reply["data"], _Result)
        except (ValueError, LookupError, TypeError) as error:
            raise ValueError(f"{self._url} did not answer as OpenEnv does: {text:.200}") from error

    async def _act(self, action: dict[str, Any]) -> tuple[str, float, bool]:
        try:
            result = await self._ask("step", action)
        except _Refusal as error:
            if error.code != "VALIDATION_ERROR":
                raise
            return f"Error: {error}", 0.0, False
        observation = result.observation
        text = _tool_result(observation) if self._is_mcp else _shown(observation)
        return text, float(result.reward or 0), bool(result.done)


class _Refusal(Exception):
    def __init__(self, data: dict[str, Any]) -> None:
        details = [f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in data.get("errors", ())]
        super().__init__("; ".join([data["message"], *details]))
        self.code = data.get("code")


def _tool(name: str, description: str, parameters: Any) -> dict[str, Any]:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _shown(observation: dict[str, Any]) -> str:
    """Metadata may give the answer away, so it is shown only where there is nothing else."""
    fields = {k: v for k, v in observation.items() if k != "metadata" and v is not None}
    fields = fields or observation.get("metadata") or {}
    if len(fields) == 1 and isinstance(text := next(iter(fields.values())), str):
        return text
    return json.dumps(fields, ensure_ascii=False)


def _tool_result(observation: dict[str, Any]) -> str:
    if error := observation.get("error"):
        return f"Error: {error['message']}"
    result = observation.get("result")
    if isinstance(result, dict) and isinstance(result.get("content"), list):
        return "\n".join(each.get("text", "") for each in result["content"])
    return _shown({k: v for k, v in observation.items() if k != "tool_name"})
