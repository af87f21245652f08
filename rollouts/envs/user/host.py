"""The child process that holds instances of one environment class.

In a shared host each instance has a thread for its sync methods. A host that holds one instance
alone runs them on its main thread, where signals work.
"""

import asyncio
import json
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any

from msgspec.structs import replace

from rollouts.envs.user.classes import load_class
from rollouts.envs.user.instance import Instance
from rollouts.sandbox.hosts.wire import (
    Act,
    Close,
    HostCall,
    HostResult,
    Inspect,
    Open,
    frame,
    receive,
)
from rollouts.types.messages import as_text
from rollouts.types.tasks import EnvError


class _Host:
    def __init__(self, channel: socket.socket, kind: type, thread: Callable[[], Executor]) -> None:
        self._channel = channel
        self._kind = kind
        self._thread = thread
        self._instances: dict[int, Instance] = {}
        self._answering: set[asyncio.Task[None]] = set()

    async def serve(self) -> None:
        reader, writer = await asyncio.open_connection(sock=self._channel)
        writer.write(frame(HostResult(0)))
        while call := await receive(reader, HostCall):
            task = asyncio.create_task(self._answer(call, writer))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)

    async def _answer(self, call: HostCall, writer: asyncio.StreamWriter) -> None:
        try:
            result = await self._carry_out(call)
        except Exception as error:  # includes errors that a user's value raises when checked
            result = _failure(call.id, error)
        writer.write(frame(result))

    async def _carry_out(self, call: HostCall) -> HostResult:
        if isinstance(call.request, Close):
            await self._instances.pop(call.instance).close()
            return HostResult(call.id)
        if isinstance(call.request, Inspect):
            return HostResult(call.id, value=json.dumps(self._instances[call.instance].checksums()))
        if isinstance(call.request, Open):
            instance = self._instances[call.instance] = Instance(self._kind, self._thread())
            step = await instance.open(call.request)
        else:
            assert isinstance(call.request, Act)
            instance, action = self._instances[call.instance], call.request.action
            step = await (
                instance.step(action) if isinstance(action, str) else instance.call(action)
            )
        if not (step.terminated or step.truncated):
            step = replace(step, snapshot=await instance.snapshot())
        return HostResult(call.id, step)


class _MainThread(Executor):
    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((future, partial(fn, *args, **kwargs)))
        return future

    def work(self) -> None:
        while True:
            future, call = self._calls.get()
            try:
                future.set_result(call())
            except EnvError as error:
                future.set_exception(error)


def _failure(call: int, error: Exception) -> HostResult:
    reason = str(error) if isinstance(error, EnvError) else repr(error)
    return HostResult(call, error=as_text(reason))


def serve_shared(
    channel: socket.socket, code: str, load: Callable[[str], type] = load_class
) -> None:
    asyncio.run(_Host(channel, load(code), partial(ThreadPoolExecutor, 1, "env")).serve())


def serve_alone(
    channel: socket.socket, code: str, load: Callable[[str], type] = load_class
) -> None:
    main_thread = _MainThread()
    serving = _Host(channel, load(code), lambda: main_thread).serve()
    threading.Thread(target=asyncio.run, args=[serving], daemon=True).start()
    main_thread.work()
