"""Runs the driver's tasks, and replaces the actors that die under them.

Any caller that finds an actor unreachable kills it, so an actor that was only disconnected never
runs beside its replacement. An exception raised by an actor is not a death: it ends the run.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import ray
from ray.exceptions import ActorUnschedulableError, OutOfMemoryError, RayError, RayTaskError

from cluster.liveness import until_silent
from cluster.nodes import Actor, ActorSlot, spawn
from rollouts.analysis.progress import Progress
from rollouts.base.errors import RunError

T = TypeVar("T")

MAX_DEATHS = 10
"""The run fails after this many deaths in one slot with no call of `note_progress` between."""
PING_INTERVAL_S = 1.0
RETRY_INTERVAL_S = 0.2


def is_death(error: BaseException) -> bool:
    return isinstance(error, RayError) and not isinstance(error, RayTaskError)


@contextmanager
def unless_dead(actor: Actor) -> Iterator[None]:
    """Leaves the block if the actor has died. `Supervisor.hold` notices too, and replaces it."""
    try:
        yield
    except RayError as error:
        if not is_death(error):
            raise
        ray.kill(actor)


class Supervisor:
    def __init__(self, progress: Progress, replaced: dict[str, int], silence_s: float) -> None:
        """`replaced` is updated in place with the number of replacements of each kind of actor."""
        self.is_stopping = False
        self._progress = progress
        self._replaced, self._silence_s = replaced, silence_s
        self._tasks: set[asyncio.Task[Any]] = set()
        self._failure: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._deaths: Counter[object] = Counter()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        task.add_done_callback(self._on_task_done)
        self._tasks.add(task)
        return task

    async def watch(self, work: Coroutine[Any, Any, T]) -> T:
        """The result of `work`, unless it or any other task raises first."""
        task = self.start(work)
        try:
            await asyncio.wait([task, self._failure], return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
        if self._failure.done():
            raise self._failure.result()
        return task.result()

    async def close(self) -> None:
        self.is_stopping = True
        await cancel(*self._tasks)

    def note_progress(self) -> None:
        self._deaths.clear()

    async def hold(
        self,
        name: str,
        kind: type,
        slot: ActorSlot,
        work: Callable[[Actor, ActorSlot], Awaitable[None]],
        *arguments: object,
    ) -> None:
        """Spawns an actor in `slot` and runs `work` on it, and does so again whenever it dies."""
        while not self.is_stopping:
            actor = spawn(kind, slot, *arguments)
            watching = self.start(
                self._watch_silence(name, actor, slot, getattr(kind, "MAY_BLOCK", False))
            )
            try:
                await work(actor, slot)
            except RayError as error:
                if not is_death(error):
                    raise
                self._count_death(name, slot, error)
            finally:
                watching.cancel()
                ray.kill(actor)
            await asyncio.sleep(RETRY_INTERVAL_S)
        await asyncio.Event().wait()  # until `close`, so the node's other actors can stop cleanly

    async def _watch_silence(
        self, name: str, actor: Actor, slot: ActorSlot, may_block: bool
    ) -> None:
        with unless_dead(actor):
            await until_silent(
                actor, slot.node, self._silence_s, may_block, partial(self._say_silent, name, slot)
            )

    def _say_silent(self, name: str, slot: ActorSlot) -> None:
        self._progress.say(
            f"the {name} on node {slot.node:.8} has shown no life for {self._silence_s:g} s "
            "(cluster.silence_s)"
        )

    def _count_death(self, name: str, slot: ActorSlot, error: RayError) -> None:
        if self.is_stopping:
            return
        slot_task = asyncio.current_task()
        self._deaths[slot_task] += 1
        if self._deaths[slot_task] == MAX_DEATHS:
            raise RunError(
                f"the {name} on node {slot.node:.8} died {MAX_DEATHS} times with no progress "
                f"between, perhaps for lack of memory. Ray says: {error}"
            )
        if isinstance(error, ActorUnschedulableError):  # it never started: its node has gone
            return
        self._replaced[name] = self._replaced.get(name, 0) + 1
        cause = " for lack of memory" if isinstance(error, OutOfMemoryError) else ""
        self._progress.say(f"the {name} on node {slot.node:.8} died{cause}, and is being replaced")

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()) and not self._failure.done():
            self._failure.set_result(error)


class RetryingActor:
    """Runs jobs on the current actor of a slot. If it dies, its replacement repeats the job."""

    def __init__(self) -> None:
        self._current: tuple[Actor, ActorSlot] | None = None
        self._is_attached = asyncio.Event()

    async def attach(self, actor: Actor, slot: ActorSlot) -> None:
        self._current = (actor, slot)
        self._is_attached.set()
        try:
            await until_death(actor)
        finally:
            self._detach(actor)

    async def do(self, job: Callable[[Actor, ActorSlot], Awaitable[T]]) -> T:
        while True:
            await self._is_attached.wait()
            assert self._current
            actor, slot = self._current
            with unless_dead(actor):
                return await job(actor, slot)
            self._detach(actor)

    def _detach(self, actor: Actor) -> None:
        if self._current and self._current[0] is actor:
            self._is_attached.clear()


async def until_death(actor: Actor) -> None:
    while True:
        await actor.__ray_ready__.remote()
        await asyncio.sleep(PING_INTERVAL_S)


async def first_of(*work: Awaitable[object]) -> None:
    """Waits until one of the awaitables returns or raises, and cancels the others."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel(*tasks)
    for task in done:
        task.result()


async def cancel(*tasks: asyncio.Future[Any]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
