"""A `Sampler` for many episodes at once, over one batched, ordered channel each way.

While disconnected, a turn waits, and a request to hand it over is confirmed at once.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable

from rollouts.base.mailbox import Mailbox
from rollouts.inference.protocol import HandOver, Message, Notice, Reply, Request

Send = Callable[[list[Message]], Awaitable[None]]
Receive = Callable[[], Awaitable[list[Reply]]]


class EngineClient:
    def __init__(self) -> None:
        self._outbox: Mailbox[Message] | None = None
        self._streams: dict[str, Mailbox[Reply]] = {}
        self._leaving: set[str] = set()

    def connect(self, send: Send, receive: Receive) -> asyncio.Task[None]:
        """Start a task that carries messages until it is cancelled or the channel fails."""
        self._outbox = Mailbox()
        return asyncio.create_task(self._serve(self._outbox, send, receive))

    async def generate(self, request: Request) -> AsyncIterator[Reply]:
        replies = self._streams[request.stream] = Mailbox()
        if self._outbox:
            self._outbox.put(request)
        try:
            while True:
                for reply in await replies.take():
                    yield reply
                    if reply.finished or reply.handed_over:
                        return
        finally:
            del self._streams[request.stream]
            self._leaving.discard(request.stream)

    def tell(self, message: Notice) -> None:
        if isinstance(message, HandOver) and message.stream in self._streams:
            self._leaving.add(message.stream)
        if self._outbox:
            self._outbox.put(message)
        else:
            self._confirm_hand_overs()

    async def _serve(self, outbox: Mailbox[Message], send: Send, receive: Receive) -> None:
        async def send_messages() -> None:
            while True:
                await send(await outbox.take())

        async def deliver_replies() -> None:
            while True:
                for reply in await receive():
                    if reply.stream in self._streams:
                        self._streams[reply.stream].put(reply)

        both = [asyncio.create_task(send_messages()), asyncio.create_task(deliver_replies())]
        try:
            await asyncio.gather(*both)
        finally:
            for task in both:
                task.cancel()
            self._outbox = None
            self._confirm_hand_overs()

    def _confirm_hand_overs(self) -> None:
        while self._leaving:
            stream = self._leaving.pop()
            nothing = Reply(
                stream=stream,
                token_ids=(),
                logprobs=(),
                version=0,
                kv_version=0,
                finished=False,
                handed_over=True,
            )
            self._streams[stream].put(nothing)
