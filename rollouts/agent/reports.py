"""What episodes tell the coordinator, and how they learn that it is stored."""

import asyncio

from msgspec import Struct

from rollouts.base.mailbox import Mailbox
from rollouts.sandbox.protocol import Snapshot
from rollouts.scheduler.events import AttemptFailed, EngineLost, TokensSampled, TrajectoryFinished
from rollouts.types.pieces import Piece


class PieceAdded(Struct, frozen=True):
    trajectory: int
    attempt: int
    index: int
    piece: Piece
    env_snapshot: bytes | None = None
    """The environment's state after this piece. The two are committed together."""
    workspace: Snapshot | None = None


Report = PieceAdded | TokensSampled | TrajectoryFinished | AttemptFailed | EngineLost


class Reporter:
    def __init__(self) -> None:
        self._reports: Mailbox[Report] = Mailbox()
        self._collecting = asyncio.Event()
        self._handed_over = asyncio.Event()

    def send(self, report: Report) -> asyncio.Event:
        """Returns an event that is set once this report, and all before it, are committed."""
        self._reports.put(report)
        return self._collecting

    async def collect(self) -> list[Report]:
        """Returns the next batch, or [] after `close`. A call marks the last batch committed."""
        self._handed_over.set()
        batch = await self._reports.take()
        self._handed_over, self._collecting = self._collecting, asyncio.Event()
        return batch

    def close(self) -> None:
        self._reports.close()
