"""An ordered queue that is emptied whole, so that messages batch themselves under load."""

import asyncio
from typing import Generic, TypeVar

T = TypeVar("T")


class Mailbox(Generic[T]):
    """A queue with one reader. It has no size limit, as admission bounds what writers send."""

    def __init__(self) -> None:
        self._items: list[T] = []
        self._wake = asyncio.Event()
        self._closed = False

    def put(self, item: T) -> None:
        self._items.append(item)
        self._wake.set()

    def close(self) -> None:
        self._closed = True
        self._wake.set()

    async def take(self) -> list[T]:
        """Wait for at least one item. The result is empty only once the mailbox is closed."""
        await self._wake.wait()
        if not self._closed:
            self._wake.clear()
        items, self._items = self._items, []
        return items
