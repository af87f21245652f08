"""Makes the environment that a task is played in."""

from collections.abc import Mapping
from pathlib import Path

from rollouts.config.code_versions import uses_global_state
from rollouts.config.schema import Config, SourceConfig
from rollouts.envs.synthesized.factory import SynthesizedEnvs
from rollouts.envs.user.environment import EnvHosts, UserEnvironment
from rollouts.types.synthesized import row_of
from rollouts.types.tasks import Environment, Task

_GYMS = Path(__file__).with_name("user") / "gyms.py"


class TaskEnvs:
    def __init__(self, config: Config, texts: Mapping[str, bytes] = {}) -> None:
        self._built_in = SynthesizedEnvs()
        self._hosts = {
            number: EnvHosts(kind, config.env.timeout_s, is_isolated(source, texts), texts)
            for number, source in enumerate(config.tasks)
            if (kind := class_of(source))
        }

    def environment(self, source: int, task: Task, bundle: bytes) -> Environment:
        if source in self._hosts:
            return UserEnvironment(self._hosts[source], task.row)
        return self._built_in.environment(row_of(task), bundle)

    async def close(self) -> None:
        for hosts in self._hosts.values():
            await hosts.close()


def is_isolated(source: SourceConfig, texts: Mapping[str, bytes]) -> bool:
    """Whether each episode has a process of its own."""
    if source.isolate is None:
        return bool(source.env and uses_global_state(source.env, texts))
    return source.isolate


def class_of(source: SourceConfig) -> str | None:
    """The one that is hosted for its tasks, if any is."""
    adapter = "ReasoningGym" if source.reasoning_gym else "Gem"
    return f"{_GYMS}:{adapter}" if source.gym else source.env
