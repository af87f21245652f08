"""Shares one engine among several clients: each gets the replies to its own requests."""

from collections import defaultdict
from collections.abc import Iterable

from rollouts.base.mailbox import Mailbox
from rollouts.inference.protocol import Forget, HandOver, Message, Reply, Request


class EngineMultiplexer:
    def __init__(self) -> None:
        self._client_of: dict[str, int] = {}  # for the turns that are being sampled
        self._streams: dict[int, set[str]] = defaultdict(set)  # by client; those with KV here
        self._gone: set[int] = set()
        self._replies: dict[int, Mailbox[Reply]] = defaultdict(Mailbox)

    def note(self, client: int, messages: list[Message]) -> list[Message]:
        """Record which streams `client` owns. Returns the messages to pass on to the engine."""
        if client in self._gone:
            return []
        for message in messages:
            if isinstance(message, Request):
                self._client_of[message.stream] = client
                self._streams[client].add(message.stream)
            elif isinstance(message, Forget | HandOver):
                self._streams[client].discard(message.stream)
            if isinstance(message, Forget):
                self._client_of.pop(message.stream, None)
        return messages

    def drop(self, client: int) -> list[Message]:
        """Remove a dead client. Returns the messages that make the engine forget its streams."""
        self._gone.add(client)
        self._client_of = {name: own for name, own in self._client_of.items() if own != client}
        self._replies.pop(client, Mailbox()).close()
        return list(map(Forget, self._streams.pop(client, ())))

    def deliver(self, replies: Iterable[Reply]) -> None:
        for reply in replies:
            if reply.stream in self._client_of:
                self._replies[self._client_of[reply.stream]].put(reply)
                if reply.finished or reply.handed_over:
                    del self._client_of[reply.stream]

    async def receive(self, client: int) -> list[Reply]:
        return await self._replies[client].take()
