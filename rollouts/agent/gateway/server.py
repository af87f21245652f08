"""The gateway's HTTP server. Each episode has its own endpoint: a URL, and a key for it alone.

A reply may take as long as an update does. Meanwhile the server sends keep-alive bytes, so that no
client times out. A request that is sent again gets the turn that was already begun for it.
"""

import asyncio
import json
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from aiohttp import web
from jinja2 import TemplateError

from rollouts.agent.gateway import wire
from rollouts.agent.gateway.anthropic_messages import AnthropicMessages
from rollouts.agent.gateway.chat_completions import ChatCompletions
from rollouts.agent.gateway.responses import Responses
from rollouts.agent.gateway.wire import Api, ChatRequest, ChatResponse
from rollouts.base.scratch import scratch_folder
from rollouts.types.tasks import EnvError

KEEP_ALIVE_S = 0.5
MAX_BODY_BYTES = 2**26
MAX_WAITING = 256
"""The most unanswered requests that one episode may have."""
_APIS: dict[str, Callable[[], Api]] = {
    "chat/completions": ChatCompletions,
    "responses": Responses,
    "messages": AnthropicMessages,
}
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


@dataclass(eq=False)
class PendingRequest:
    question: ChatRequest
    answer: asyncio.Future[ChatResponse]


@dataclass(eq=False)
class EpisodeEndpoint:
    name: str
    url: str
    key: str = field(default_factory=lambda: f"sk-{secrets.token_hex(24)}")
    asked: asyncio.Queue[PendingRequest] = field(default_factory=asyncio.Queue)
    abandoned: list[PendingRequest] = field(default_factory=list)
    """The requests whose clients hung up before they were answered."""
    unanswered: set[PendingRequest] = field(default_factory=set)
    apis: dict[str, Api] = field(default_factory=lambda: {k: make() for k, make in _APIS.items()})
    count_tokens: Callable[[ChatRequest], int] | None = None


class Gateway:
    def __init__(self, host: str) -> None:
        self._host, self._root = host, ""
        self._endpoints: dict[str, EpisodeEndpoint] = {}
        self._starting = asyncio.Lock()
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        app.router.add_post(f"/{{endpoint}}/v1/{{api:{'|'.join(_APIS)}}}", self._chat)
        app.router.add_post("/{endpoint}/v1/{api:messages}/{counts:count_tokens}", self._chat)
        app.router.add_get("/{endpoint}/v1/models", self._models)
        app.router.add_route("*", "/{rest:.*}", self._unknown)
        self._runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1
        )

    async def open_endpoint(self, own_port: int | None = None) -> EpisodeEndpoint:
        """`own_port` is for an agent in its own network, whose socket then goes to `serve_on`."""
        async with self._starting:
            if not self._runner.server:
                with scratch_folder():  # this also removes the folders of dead workers' agents
                    await self._runner.setup()
            if not (self._root or own_port):
                try:
                    await web.TCPSite(self._runner, self._host, 0, backlog=4096).start()
                except OSError as error:
                    raise EnvError(f"gateway.host: cannot listen there ({error})") from error
                host = f"[{self._host}]" if ":" in self._host else self._host
                self._root = f"http://{host}:{self._runner.addresses[0][1]}"
        name, root = (
            secrets.token_hex(8),
            f"http://127.0.0.1:{own_port}" if own_port else self._root,
        )
        self._endpoints[name] = EpisodeEndpoint(name, f"{root}/{name}/v1")
        return self._endpoints[name]

    async def serve_on(self, listening: socket.socket) -> asyncio.Server:
        """Serves the gateway on this socket, until the caller closes the returned server."""
        assert self._runner.server, "an endpoint is open"
        loop = asyncio.get_running_loop()
        return await loop.create_server(self._runner.server, sock=listening, backlog=4096)

    def close_endpoint(self, endpoint: EpisodeEndpoint) -> None:
        del self._endpoints[endpoint.name]
        for each in endpoint.unanswered:
            each.answer.cancel()

    async def close(self) -> None:
        await self._runner.cleanup()

    def _endpoint(self, request: web.Request) -> EpisodeEndpoint | None:
        endpoint = self._endpoints.get(request.match_info["endpoint"])
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        key = (request.headers.get("X-Api-Key") or bearer).encode(errors="replace")
        return endpoint if endpoint and secrets.compare_digest(key, endpoint.key.encode()) else None

    async def _unknown(self, request: web.Request) -> web.Response:
        return _refusal(404, f"Only {', '.join(_APIS)} and models are served.", "unknown_url")

    async def _models(self, request: web.Request) -> web.Response:
        if not self._endpoint(request):
            return _wrong_key()
        model = {"id": wire.MODEL, "object": "model", "created": 0, "owned_by": wire.MODEL}
        return web.json_response({"object": "list", "data": [model]})

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        if not (endpoint := self._endpoint(request)):
            return _wrong_key()
        api = endpoint.apis[request.match_info["api"]]
        try:
            question = api.parse(await request.read())
            if "counts" in request.match_info and endpoint.count_tokens:
                return web.json_response({"input_tokens": endpoint.count_tokens(question)})
        except (ValueError, TemplateError) as error:
            return _refusal(400, f"The request cannot be served: {error}.", "invalid_request")
        if endpoint.name not in self._endpoints:
            return _wrong_key()
        if asked := next((each for each in endpoint.abandoned if each.question == question), None):
            endpoint.abandoned.remove(asked)
        elif len(endpoint.unanswered) >= MAX_WAITING:
            return _refusal(429, "Too many requests of this episode are waiting.", "rate_limit")
        else:
            asked = PendingRequest(question, asyncio.get_running_loop().create_future())
            endpoint.unanswered.add(asked)
            endpoint.asked.put_nowait(asked)
        response, is_delivered = web.StreamResponse(), False
        try:
            with suppress(ConnectionError):
                await _deliver(request, response, asked, api)
                is_delivered = True
        finally:
            endpoint.unanswered.remove(asked) if is_delivered else endpoint.abandoned.append(asked)
        return response


async def _deliver(
    request: web.Request, response: web.StreamResponse, asked: PendingRequest, api: Api
) -> None:
    question = asked.question
    response.content_type = "text/event-stream" if question.is_streamed else "application/json"
    await response.prepare(request)
    while not (await asyncio.wait([asked.answer], timeout=KEEP_ALIVE_S))[0]:
        await response.write(b":\n\n" if question.is_streamed else b" ")
    if asked.answer.cancelled():  # the episode is over, so the client must see an error
        if request.transport:
            request.transport.abort()
    elif question.is_streamed:
        await response.write(b"".join(api.events(question, asked.answer.result())))
    else:
        await response.write(json.dumps(api.body(question, asked.answer.result())).encode())


def _wrong_key() -> web.Response:
    return _refusal(401, "No running episode has this URL and this key.", "invalid_api_key")


def _refusal(status: int, message: str, code: str) -> web.Response:
    """In a form that both OpenAI's and Anthropic's clients read."""
    kind = _ERROR_TYPES.get(status, "invalid_request_error")
    error = {"message": message, "type": kind, "code": code}
    return web.json_response({"type": "error", "error": error}, status=status)
