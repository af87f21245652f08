"""An HTTP client for one inference server.

Control requests have their own connections, so they never wait behind sampling requests.
"""

import re
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families

T = TypeVar("T")

ANSWER_TIMEOUT_S = 120.0
LOAD_TIMEOUT_S = 1800.0


class ServerError(Exception):
    """A server could not be reached, refused something, or answered with nonsense."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Http:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url = url
        headers = {"Content-Type": "application/json"}
        if api_key:
            headers["Authorization"] = f"Bearer {api_key}"
        self._orders = aiohttp.ClientSession(
            headers=headers, connector=aiohttp.TCPConnector(force_close=True)
        )
        # Idle connections are given up before uvicorn closes them, after 5 s.
        self._samples = aiohttp.ClientSession(
            headers=headers, connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        )

    async def aclose(self) -> None:
        await self._orders.close()
        await self._samples.close()

    async def get(self, path: str, kind: type[T]) -> T:
        async with self._exchange(self._orders, "GET", path, None, ANSWER_TIMEOUT_S) as response:
            return msgspec.json.decode(await response.read(), type=kind)

    async def post(self, path: str, body: object = None, timeout_s: float | None = None) -> None:
        limit_s = timeout_s or ANSWER_TIMEOUT_S
        async with self._exchange(self._orders, "POST", path, body or {}, limit_s) as response:
            if re.search(rb'"success":\s*false', content := await response.read()):
                raise ServerError(f"{path} failed: {_excerpt(content)}", response.status)

    async def ask(self, path: str, body: object, kind: type[T]) -> T:
        async with self._exchange(self._samples, "POST", path, body, LOAD_TIMEOUT_S) as response:
            return msgspec.json.decode(await response.read(), type=kind)

    async def has_route(self, path: str) -> bool:
        """Probes with a GET, which a POST route answers with 405 and a missing route with 404."""
        try:
            async with self._exchange(self._orders, "GET", path, None, ANSWER_TIMEOUT_S):
                return True
        except ServerError as error:
            if error.status not in (404, 405):
                raise
            return error.status == 405

    async def metrics(self) -> Mapping[str, list[float]]:
        """Prometheus samples by name, one for each set of labels. Counters end in `_total`."""
        values = defaultdict(list)
        async with self._exchange(self._orders, "GET", "/metrics", None, ANSWER_TIMEOUT_S) as reply:
            for family in text_string_to_metric_families(await reply.text()):
                for sample in family.samples:
                    values[sample.name].append(float(sample.value))
        return values

    async def events(self, path: str, body: object, kind: type[T]) -> AsyncGenerator[T]:
        """Server-sent events. There is no time limit, as a call may queue for any time."""
        async with self._exchange(self._samples, "POST", path, body, None) as response:
            rest = b""
            async for received in response.content.iter_any():  # a line may be of any length
                *lines, rest = (rest + received).split(b"\n")
                for line in lines:
                    if line.startswith(b'data: {"error"'):
                        code: Any = msgspec.json.decode(line[6:])["error"].get("code")
                        raise ServerError(f"{path} failed: {_excerpt(line[6:])}", code)
                    if line.startswith(b"data: {"):
                        yield msgspec.json.decode(line[6:], type=kind)

    @asynccontextmanager
    async def _exchange(
        self,
        session: aiohttp.ClientSession,
        method: str,
        path: str,
        body: object,
        timeout_s: float | None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        data = None if body is None else msgspec.json.encode(body)
        limit, route = aiohttp.ClientTimeout(total=timeout_s), path.partition("?")[0]
        try:
            async with session.request(method, self.url + path, data=data, timeout=limit) as reply:
                if not reply.ok:
                    said = _excerpt(await reply.read())
                    raise ServerError(f"{route} answered {reply.status}: {said}", reply.status)
                yield reply
        except TimeoutError as error:
            raise ServerError(f"{route} gave no answer in {timeout_s} s") from error
        except aiohttp.ClientError as error:
            raise ServerError(f"{route} could not be reached: {error}") from error
        except (msgspec.DecodeError, ValueError) as error:
            raise ServerError(f"{route} gave an unexpected answer: {error}", 200) from error


def _excerpt(content: bytes) -> str:
    return " ".join(content[:400].decode(errors="replace").split())
