"""The trainer's ranks, which work together or not at all.

A process group cannot take a new member. So when one rank dies, the others are killed, all are
replaced, and the job that was under way is repeated from its start.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError

from cluster.nodes import Actor, ActorSlot
from cluster.supervisor import is_death, until_death
from rollouts.base.errors import InputError, RunError

T = TypeVar("T")

DEATH_NOTICE_TIMEOUT_S = 15.0
"""How long to wait for a death after a rank's error: peers often fail before Ray notices one."""


class RankActors:
    """The actors of all the ranks in one process group."""

    def __init__(self, members: list[tuple[Actor, ActorSlot]]) -> None:
        self.members = members
        self.version: int | None = None
        """The version of the weights that the ranks hold."""
        self.leaders = {slot.node: rank for rank, (_, slot) in reversed([*enumerate(members)])}
        """The first rank on each node, which publishes the weights there."""
        self._broken = asyncio.Event()

    async def each(self, call: Callable[[int, Actor, ActorSlot], Awaitable[T]]) -> list[T]:
        try:
            return await asyncio.gather(*(call(n, *each) for n, each in enumerate(self.members)))
        except RayTaskError as error:
            if len(self.members) > 1 and not isinstance(error.cause, InputError | RunError):
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._broken.wait(), DEATH_NOTICE_TIMEOUT_S)
                    raise RayError("another rank has died") from error
            raise

    async def all(self, method: str, *arguments: object) -> Any:
        """Calls `method` on every rank, and returns rank 0's result."""
        return (await self.each(lambda _, e, __: getattr(e, method).remote(*arguments)))[0]

    async def scatter(self, method: str, shares: Sequence[object], *arguments: object) -> Any:
        """Like `all`, but each rank's first argument is its own one of `shares`."""
        results = await self.each(lambda n, e, _: getattr(e, method).remote(shares[n], *arguments))
        return results[0]

    def kill(self) -> None:
        self._broken.set()
        for actor, _ in self.members:
            ray.kill(actor)


class TrainerGroup:
    def __init__(self, size: int, set_up: Callable[[RankActors], Awaitable[None]]) -> None:
        """`set_up` runs on each new set of ranks, before any job."""
        self._size, self._set_up = size, set_up
        self._waiting: list[tuple[Actor, ActorSlot]] = []
        self._ranks: RankActors | None = None
        self._arrived = asyncio.Event()

    async def add_rank(self, actor: Actor, slot: ActorSlot) -> None:
        member = (actor, slot)
        self._waiting.append(member)
        self._arrived.set()
        try:
            await until_death(actor)
        finally:
            self._waiting = [each for each in self._waiting if each is not member]
            if self._ranks and any(each is member for each in self._ranks.members):
                self._kill_ranks()

    async def do(self, job: Callable[[RankActors], Awaitable[T]]) -> T:
        """Runs `job`, and repeats it on new ranks if one dies. Callers must not overlap jobs."""
        while True:
            try:
                return await job(self._ranks or await self._form_group())
            except RayError as error:
                if not is_death(error):
                    raise
                self._kill_ranks()

    async def _form_group(self) -> RankActors:
        while len(self._waiting) < self._size:
            self._arrived.clear()
            await self._arrived.wait()
        ranks = self._ranks = RankActors(self._waiting)
        self._waiting = []
        if self._size > 1:
            rendezvous = await ranks.members[0][0].open_rendezvous.remote()
            await ranks.each(
                lambda rank, actor, _: actor.join.remote(
                    rank, self._size, rendezvous, rank in ranks.leaders.values()
                )
            )
        await self._set_up(ranks)
        return ranks

    def _kill_ranks(self) -> None:
        if self._ranks:
            self._ranks.kill()
            self._ranks = None
