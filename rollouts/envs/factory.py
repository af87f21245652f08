"""Makes the environment that a task is played in."""

import json
from collections.abc import Mapping
from functools import cache

from rollouts.config.code_versions import uses_global_state
from rollouts.config.schema import Config
from rollouts.config.sources.common import HostedSource
from rollouts.config.sources.files import EnvSource
from rollouts.config.sources.gyms import CAPACITY_WAIT_S, OpenEnvSource
from rollouts.envs.synthesized.factory import SynthesizedEnvs
from rollouts.envs.user.environment import EnvHosts, UserEnvironment
from rollouts.sandbox.hosts.wire import MAX_OBSERVATION_CHARS
from rollouts.types.synthesized import row_of
from rollouts.types.tasks import Environment, Task


class TaskEnvs:
    def __init__(self, config: Config, texts: Mapping[str, bytes] = {}) -> None:
        self._max_context = config.sampling.max_context or 0
        self._sources, self._built_in = config.tasks, SynthesizedEnvs()
        self._timeout_s = timeout_s = config.env.timeout_s
        remote_s = CAPACITY_WAIT_S + 5 * timeout_s  # a reset's requests each time out first

        @cache  # so that sources with the same class share its process
        def hosts(code: str, isolate: bool, is_remote: bool) -> EnvHosts:
            return EnvHosts(code, remote_s if is_remote else timeout_s, isolate, texts)

        self._hosts = {
            number: hosts(
                source.env_class, is_isolated(source, texts), isinstance(source, OpenEnvSource)
            )
            for number, source in enumerate(config.tasks)
            if isinstance(source, HostedSource)
        }

    def environment(
        self, source: int, task: Task, bundle: bytes, result_chars: int = MAX_OBSERVATION_CHARS
    ) -> Environment:
        if source in self._hosts:
            hosts, limits = self._hosts[source], (self._max_context, result_chars)
            if isinstance(self._sources[source], OpenEnvSource):
                row = json.dumps(json.loads(task.row) | {"timeout_s": self._timeout_s})
                return UserEnvironment(hosts, row, *limits, "fail")
            return UserEnvironment(hosts, task.row, *limits)
        return self._built_in.environment(row_of(task), bundle)

    async def close(self) -> None:
        for hosts in self._hosts.values():
            await hosts.close()


def is_isolated(source: HostedSource, texts: Mapping[str, bytes]) -> bool:
    """Whether each episode has a process of its own."""
    if source.isolate is None:
        return isinstance(source, EnvSource) and uses_global_state(source.env, texts)
    return source.isolate
