"""Chooses where attached servers load each version from: their machine's memory, or the run's disk.

Memory needs a node of the Ray cluster on each server's machine. Only a server knows what it can
see, so each is asked to load from there as the run starts. If one cannot, all use the disk.
"""

import asyncio
import ipaddress
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from urllib.parse import urlsplit

import ray

from cluster.actors.weights import SHARED_FOLDER, ServerWeightsActor
from cluster.context import DriverContext
from cluster.nodes import Actor, ActorSlot, this_node
from cluster.staging import Staging
from cluster.supervisor import PING_INTERVAL_S, cancel, first_of, unless_dead

_DRIVER_HOST = "localhost"


class AttachedServers:
    def __init__(self, context: DriverContext, staging: Staging) -> None:
        self._context, self._staging = context, staging
        self.hosts: dict[str, str] = {}
        """The machine of each URL, as `Staging` knows it. Empty if servers load from the disk."""

    async def choose_source(self, engines: Mapping[str, Actor]) -> None:
        """`engines` has the actor of each URL. The run must have a checkpoint."""
        context = self._context
        hosts = {url: await _host_of(url) for url in context.config.engine.urls}
        holders = [context.supervisor.start(self._hold_weights(e)) for e in {*hosts.values()}]
        if obstacle := await self._obstacle(hosts, engines):
            await cancel(*holders)
            context.published.is_used = False
            context.progress.say(f"each version is written for the servers to load: {obstacle}")
        else:
            self.hosts = hosts

    def lacks_weights(self, url: str) -> bool:
        """Whether the server's machine has no place for a version at present."""
        return url in self.hosts and not self._staging.holder(self.hosts[url])

    async def _obstacle(self, hosts: Mapping[str, str], engines: Mapping[str, Actor]) -> str | None:
        uses_lora = self._context.config.train.lora_rank
        version = 0 if uses_lora else self._context.coordinator.checkpoint_version
        needed = 2 * sum(self._staging.file_sizes(version).values())
        for url, host in hosts.items():
            room = None
            while room is None and _node_at(host):
                if holder := self._staging.holder(host):
                    with unless_dead(holder):
                        room = await holder.room.remote()
                await asyncio.sleep(0.05)
            if room is None:
                return f"{url} is on no node of this Ray cluster"
            if room < needed:
                return f"{SHARED_FOLDER} at {url} has no room for two versions"
        await self._staging.stage(version, hosts.values())
        for url, host in hosts.items():
            can_load = False
            if url in engines and (folder := self._staging.folder(version, host)):
                with unless_dead(engines[url]):
                    can_load = await engines[url].can_load.remote(folder)
            if not can_load:
                return f"{url} did not load from {SHARED_FOLDER}"
        return None

    async def _hold_weights(self, host: str) -> None:
        """The machine may leave the cluster, and join it again as another node."""

        async def until_gone(node: str) -> None:
            while _node_at(host) == node:
                await asyncio.sleep(PING_INTERVAL_S)

        hold, work = self._context.supervisor.hold, partial(self._staging.run_node, place=host)
        while True:
            if node := _node_at(host):
                holding = hold("weights holder", ServerWeightsActor, ActorSlot(node), work)
                await first_of(holding, until_gone(node))
            await asyncio.sleep(PING_INTERVAL_S)


async def _host_of(url: str) -> str:
    """The address that Ray would know the server's machine by."""
    name, found = urlsplit(url).hostname or "", set[str]()
    with suppress(OSError):
        found = {str(e[4][0]) for e in await asyncio.get_running_loop().getaddrinfo(name, None)}
    if any(ipaddress.ip_address(each).is_loopback for each in found):
        return _DRIVER_HOST
    return next((each for each in sorted(found) if _node_at(each)), name)


def _node_at(host: str) -> str | None:
    if host == _DRIVER_HOST:
        return this_node()
    nodes = (each for each in ray.nodes() if each["Alive"] and each["NodeManagerAddress"] == host)
    return min((each["NodeID"] for each in nodes), default=None)
