"""Finds an actor that has frozen, and kills its process, so that it is replaced as a dead one is.

An actor shows life by answering a ping. A long step or a compilation may keep it from answering,
so before it is killed, its node is asked whether its process still computes or reads.
"""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import psutil
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster.nodes import Actor

PINGS_PER_SILENCE = 4
MIN_START_S = 120.0
"""The least time that an actor gets for its first answer, as its process must first start."""
BUSY_SHARE = 0.03
"""Of one core. Ray's own threads use less than this in a process that does nothing."""


class Usage(NamedTuple):
    cpu_s: float
    io_bytes: int
    is_stopped: bool


async def until_silent(
    actor: Actor, node: str, silence_s: float, may_block: bool, announce: Callable[[], None]
) -> None:
    """Once the actor has shown no life for `silence_s`, calls `announce`, kills it, and returns.

    With `may_block`, it can wait for other actors with its event loop held, as a trainer's rank
    does in a collective. It then counts as silent only if its whole process has stopped.
    """
    try:
        async with asyncio.timeout(max(silence_s, MIN_START_S)):
            pid = await actor.__ray_call__.remote(lambda _: os.getpid())
    except TimeoutError:
        announce()
        ray.kill(actor)
        return
    interval_s = silence_s / PINGS_PER_SILENCE
    while True:
        ping, pinged_at = asyncio.ensure_future(actor.__ray_ready__.remote()), time.monotonic()
        try:
            if not await _answers_or_works(ping, node, pid, silence_s, may_block):
                announce()
                await _on_node(node, _kill, pid)
                return
        finally:
            ping.cancel()
        await asyncio.sleep(pinged_at + interval_s - time.monotonic())


async def _answers_or_works(
    ping: asyncio.Future[Any], node: str, pid: int, silence_s: float, may_block: bool
) -> bool:
    """Waits for the ping's answer for as long as the process is at work."""
    before, wait_s = None, silence_s / PINGS_PER_SILENCE
    while not (await asyncio.wait([ping], timeout=wait_s))[0]:
        now: Usage | None = await _on_node(node, _usage, pid)
        if before and now and not ping.done() and now.io_bytes == before.io_bytes:
            used_s = now.cpu_s - before.cpu_s
            # A child that has ended takes its time with it, and that is life too.
            if now.is_stopped or (not may_block and 0 <= used_s <= BUSY_SHARE * wait_s):
                return False
        wait_s = silence_s if before else silence_s - wait_s
        before = now
    ping.result()
    return True


async def _on_node(node: str, function: Callable[[int], Any], pid: int) -> Any:
    """None if the node has gone, which Ray reports by itself."""
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    with suppress(RayError):
        return await ray.remote(function).options(num_cpus=0, scheduling_strategy=there).remote(pid)
    return None


def _usage(pid: int) -> Usage | None:
    with suppress(psutil.Error):
        process, cpu_s = psutil.Process(pid), 0.0
        for each in (process, *_compilers(process)):
            cpu_s += sum(each.cpu_times()[:2])
        is_stopped = process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        io_bytes = 0
        with suppress(AttributeError, OSError, psutil.AccessDenied):  # not every kernel counts it
            io_bytes = process.io_counters().read_bytes
        return Usage(cpu_s, io_bytes, is_stopped)
    return None


def _compilers(process: psutil.Process) -> list[psutil.Process]:
    """Its descendants in its own session. Environments, sandboxes and servers have theirs."""
    session = os.getsid(process.pid)
    with suppress(ProcessLookupError):
        return [e for e in process.children(recursive=True) if os.getsid(e.pid) == session]
    return []


def _kill(pid: int) -> None:
    with suppress(psutil.Error):
        psutil.Process(pid).kill()
