"""Makes the environment that a task is played in."""

from pathlib import Path

import msgspec

from rollouts.config import Config, SourceConfig
from rollouts.envs.bundles import decode_bundle, read_bundle
from rollouts.envs.navigation import NavigationEnv, NavigationRow
from rollouts.envs.protocol import Environment, Task
from rollouts.envs.user.environment import Hosts, UserEnvironment

_ROW = msgspec.json.Decoder(NavigationRow)


class Catalog:
    def __init__(self, config: Config) -> None:
        self._hosts = {
            number: Hosts(source.env, config.env.timeout_s, source.isolate)
            for number, source in enumerate(config.tasks)
            if source.env
        }

    def environment(self, source: int, task: Task, bundle: bytes) -> Environment:
        if source in self._hosts:
            return UserEnvironment(self._hosts[source], task.row)
        return NavigationEnv(_ROW.decode(task.row), decode_bundle(bundle))

    async def close(self) -> None:
        for hosts in self._hosts.values():
            await hosts.close()


def bundle_of(source: SourceConfig, task: Task, bundles: Path) -> bytes:
    """What a task needs beside its row. It travels with the task, as nodes share no disk."""
    return b"" if source.env else read_bundle(bundles, _ROW.decode(task.row).bundle)
