"""Makes the environment that a task is played in."""

from collections.abc import Mapping
from functools import cache

from rollouts.config.code_versions import uses_global_state
from rollouts.config.schema import Config
from rollouts.config.sources.common import HostedSource
from rollouts.config.sources.files import EnvSource
from rollouts.config.sources.gyms import OpenEnvSource
from rollouts.envs.synthesized.factory import SynthesizedEnvs
from rollouts.envs.user.environment import EnvHosts, UserEnvironment
from rollouts.sandbox.hosts.wire import MAX_OBSERVATION_CHARS
from rollouts.types.synthesized import row_of
from rollouts.types.tasks import Environment, Task


class TaskEnvs:
    def __init__(self, config: Config, texts: Mapping[str, bytes] = {}) -> None:
        self._max_context = config.sampling.max_context or 0
        self._sources, self._built_in = config.tasks, SynthesizedEnvs()

        @cache  # so that sources with the same class share its process
        def hosts(code: str, isolate: bool) -> EnvHosts:
            return EnvHosts(code, config.env.timeout_s, isolate, texts)

        self._hosts = {
            number: hosts(source.env_class, is_isolated(source, texts))
            for number, source in enumerate(config.tasks)
            if isinstance(source, HostedSource)
        }

    def environment(
        self, source: int, task: Task, bundle: bytes, result_chars: int = MAX_OBSERVATION_CHARS
    ) -> Environment:
        if source in self._hosts:
            is_remote = isinstance(self._sources[source], OpenEnvSource)
            limits = self._max_context, result_chars
            hosts = self._hosts[source]
            return UserEnvironment(hosts, task.row, *limits, "fail" if is_remote else "restart")
        return self._built_in.environment(row_of(task), bundle)

    async def close(self) -> None:
        for hosts in self._hosts.values():
            await hosts.close()


def is_isolated(source: HostedSource, texts: Mapping[str, bytes]) -> bool:
    """Whether each episode has a process of its own."""
    if source.isolate is None:
        return isinstance(source, EnvSource) and uses_global_state(source.env, texts)
    return source.isolate
