"""The child process's side of a user's function, which always runs on the main thread."""

import asyncio
import inspect
import json
import socket
from collections.abc import Callable
from typing import Any

import msgspec

from rollouts.envs.messages import as_text
from rollouts.envs.protocol import EnvError
from rollouts.envs.user.arguments import ArgumentError, converted, schema_of
from rollouts.envs.user.wire import Call, Invoke, Result, frame, receive
from rollouts.errors import InputError
from rollouts.rewards.conventions import RewardFunction, Submission
from rollouts.user_code import describe, load_function


class _Reward:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = RewardFunction(function)
        self.facts: dict[str, Any] = {"takes_batches": self._function.takes_batches}
        self._counts: dict[int, int] = {}

    def begin(self, call: int, payload: str) -> Any:
        batch = msgspec.json.decode(payload, type=list[Submission])
        self._counts[call] = len(batch)
        return self._function.call(batch)

    def returned(self, call: int, value: Any) -> Result:
        try:
            scores = self._function.scores(value, self._counts.pop(call))
            return Result(call, value=msgspec.json.encode(scores).decode())
        except (TypeError, ValueError, OverflowError) as error:
            return Result(call, error=as_text(str(error)))

    def raised(self, call: int, error: BaseException) -> Result:
        self._counts.pop(call, None)
        return Result(call, error=as_text(describe("the function", error)))


class _Tool:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.facts = {"schema": schema_of(function)}

    def begin(self, call: int, payload: str) -> Any:
        return self._function(**converted(self._function, json.loads(payload)))

    def returned(self, call: int, value: Any) -> Result:
        text = (
            value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        )
        return Result(call, value=as_text(text))

    def raised(self, call: int, error: BaseException) -> Result:
        """Most often the model's arguments were wrong, so it is told."""
        kind = "" if isinstance(error, ArgumentError) else f"{type(error).__name__}: "
        return Result(call, value=as_text(f"Error: {kind}{error}"))


def serve_function(channel: socket.socket, name: str, kind: str) -> None:
    try:
        function = load_function(name, "")
        hosted = _Reward(function) if kind == "reward" else _Tool(function)
    except (InputError, TypeError, NameError, ValueError) as error:
        raise EnvError(str(error).removeprefix(": ").removesuffix(".")) from error
    is_async = inspect.iscoroutinefunction(function)
    channel.sendall(frame(Result(0, value=json.dumps(hosted.facts | {"is_async": is_async}))))
    with asyncio.Runner() as loop:
        reader, writer = loop.run(asyncio.open_connection(sock=channel))
        answering: set[asyncio.Task[None]] = set()

        async def answer(call: int, value: Any) -> None:
            try:
                result = hosted.returned(call, await value if inspect.isawaitable(value) else value)
            except BaseException as error:  # sys.exit() too
                result = hosted.raised(call, error)
            writer.write(frame(result))

        while call := loop.run(receive(reader, Call)):
            assert isinstance(call.request, Invoke)
            try:  # outside the loop, as a sync function may start one of its own
                value = hosted.begin(call.id, call.request.payload)
            except BaseException as error:
                writer.write(frame(hosted.raised(call.id, error)))
                continue
            answering.add(task := loop.get_loop().create_task(answer(call.id, value)))
            task.add_done_callback(answering.discard)
