"""Makes the environment that a task is played in."""

from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from rollouts.config import Config, SourceConfig
from rollouts.envs.builtin import BuiltIn, is_on_a_library
from rollouts.envs.bundles import read_bundle
from rollouts.envs.protocol import Environment, Task
from rollouts.envs.rows import Row
from rollouts.envs.user.environment import Hosts, UserEnvironment

_ROW = msgspec.json.Decoder(Row)
_read_library = lru_cache(maxsize=8)(read_bundle)


class Bundle(NamedTuple):
    """What a task needs beside its row. It travels with the task, as nodes share no disk."""

    data: bytes = b""
    is_kept: bool = False
    """A catalog that has had it once does not need it again."""


class Catalog:
    def __init__(self, config: Config) -> None:
        self._built_in = BuiltIn()
        self._hosts = {
            number: Hosts(source.env, config.env.timeout_s, source.isolate)
            for number, source in enumerate(config.tasks)
            if source.env
        }

    def environment(self, source: int, task: Task, bundle: bytes) -> Environment:
        if source in self._hosts:
            return UserEnvironment(self._hosts[source], task.row)
        return self._built_in.environment(row_of(task), bundle)

    async def close(self) -> None:
        for hosts in self._hosts.values():
            await hosts.close()


def row_of(task: Task) -> Row:
    return _ROW.decode(task.row)


def bundle_of(source: SourceConfig, task: Task, bundles: Path) -> Bundle:
    if source.env:
        return Bundle()
    is_kept = is_on_a_library(row := row_of(task))
    return Bundle((_read_library if is_kept else read_bundle)(bundles, row.bundle), is_kept)
