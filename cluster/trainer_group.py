"""The trainer's ranks, which work together or not at all.

A process group cannot take a newcomer. So when one rank dies the others are killed, their seats are
filled again, and the job that was under way is done from its start.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError

from cluster.nodes import Actor, ActorSlot
from cluster.supervisor import is_death, until_death
from rollouts.base.errors import InputError, RunError

T = TypeVar("T")

INQUEST_S = 15.0
"""A rank's peers often meet an error before Ray has noticed its death."""


class RankActors:
    """One whole set of them."""

    def __init__(self, members: list[tuple[Actor, ActorSlot]]) -> None:
        self.members = members
        self.version: int | None = None
        """Of the weights that they hold."""
        self._broken = asyncio.Event()

    async def each(self, call: Callable[[int, Actor, ActorSlot], Awaitable[T]]) -> list[T]:
        try:
            return await asyncio.gather(*(call(n, *each) for n, each in enumerate(self.members)))
        except RayTaskError as error:
            if len(self.members) > 1 and not isinstance(error.cause, InputError | RunError):
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._broken.wait(), INQUEST_S)
                    raise RayError("another rank has died") from error
            raise

    async def all(self, method: str, *arguments: object) -> Any:
        """What rank 0 answers."""
        return (await self.each(lambda _, e, __: getattr(e, method).remote(*arguments)))[0]

    def disband(self) -> None:
        self._broken.set()
        for actor, _ in self.members:
            ray.kill(actor)


class TrainerGroup:
    def __init__(self, size: int, induct: Callable[[RankActors], Awaitable[None]]) -> None:
        """`induct` is the first job of each new set of ranks."""
        self._size, self._induct = size, induct
        self._newcomers: list[tuple[Actor, ActorSlot]] = []
        self._ranks: RankActors | None = None
        self._arrived = asyncio.Event()

    async def staff(self, actor: Actor, slot: ActorSlot) -> None:
        member = (actor, slot)
        self._newcomers.append(member)
        self._arrived.set()
        try:
            await until_death(actor)
        finally:
            self._newcomers = [each for each in self._newcomers if each is not member]
            if self._ranks and any(each is member for each in self._ranks.members):
                self._disband()

    async def do(self, job: Callable[[RankActors], Awaitable[T]]) -> T:
        """One job at a time."""
        while True:
            try:
                return await job(self._ranks or await self._form())
            except RayError as error:
                if not is_death(error):
                    raise
                self._disband()

    async def _form(self) -> RankActors:
        while len(self._newcomers) < self._size:
            self._arrived.clear()
            await self._arrived.wait()
        ranks = self._ranks = RankActors(self._newcomers)
        self._newcomers = []
        if self._size > 1:
            meeting = await ranks.members[0][0].convene.remote()
            await ranks.each(lambda rank, actor, _: actor.join.remote(rank, self._size, meeting))
        await self._induct(ranks)
        return ranks

    def _disband(self) -> None:
        if self._ranks:
            self._ranks.disband()
            self._ranks = None
