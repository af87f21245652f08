"""The child process's side of a user's function, which always runs on the main thread."""

import asyncio
import inspect
import json
import socket
from collections.abc import Callable
from functools import cache
from typing import Any, Protocol

from rollouts.base.errors import InputError
from rollouts.base.user_code import load_function
from rollouts.sandbox.hosts.wire import HostCall, HostResult, Invoke, frame, receive
from rollouts.types.tasks import EnvError


class HostedFunction(Protocol):
    facts: dict[str, Any]
    """What the host reports to the worker once the function has loaded."""

    def begin(self, call: int, payload: str) -> Any:
        """Calls the function. It may return an awaitable."""

    def returned(self, call: int, value: Any) -> HostResult: ...

    def raised(self, call: int, error: BaseException) -> HostResult: ...


@cache
def load_hosted(name: str) -> Callable[..., Any]:
    try:
        return load_function(name, "")
    except InputError as error:
        raise EnvError(str(error).removeprefix(": ").removesuffix(".")) from error


def serve_function(
    channel: socket.socket, name: str, adapt: Callable[[Callable[..., Any]], HostedFunction]
) -> None:
    try:
        hosted = adapt(function := load_hosted(name))
    except (TypeError, NameError, ValueError) as error:
        raise EnvError(str(error).removesuffix(".")) from error
    is_async = inspect.iscoroutinefunction(function)
    channel.sendall(frame(HostResult(0, value=json.dumps(hosted.facts | {"is_async": is_async}))))
    with asyncio.Runner() as loop:
        reader, writer = loop.run(asyncio.open_connection(sock=channel))
        answering: set[asyncio.Task[None]] = set()

        async def answer(call: int, value: Any) -> None:
            try:
                result = hosted.returned(call, await value if inspect.isawaitable(value) else value)
            except BaseException as error:  # sys.exit() too
                result = hosted.raised(call, error)
            writer.write(frame(result))

        while call := loop.run(receive(reader, HostCall)):
            assert isinstance(call.request, Invoke)
            try:  # outside the loop, as a sync function may start one of its own
                value = hosted.begin(call.id, call.request.payload)
            except BaseException as error:
                writer.write(frame(hosted.raised(call.id, error)))
                continue
            answering.add(task := loop.get_loop().create_task(answer(call.id, value)))
            task.add_done_callback(answering.discard)
