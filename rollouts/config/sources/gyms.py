"""Sources whose tasks come from reasoning-gym, GEM or an OpenEnv server."""

import json
import re
from pathlib import Path
from typing import Any, Self

from msgspec import field
from msgspec.structs import replace

from rollouts.base.errors import InputError
from rollouts.config.sources.common import SeededSource
from rollouts.config.values import Text
from rollouts.types.tasks import Task

_ADAPTERS = Path(__file__).parents[2] / "envs/user/gyms.py"
CAPACITY_WAIT_S = 300.0
"""How long an episode waits for a free session on an OpenEnv server."""


class _GymSource(SeededSource, frozen=True, kw_only=True):
    options: dict[str, Any] = field(default_factory=dict)

    def task(self, seed: int) -> Task:
        row = {"name": self.origin, "options": self.options, "seed": seed}
        return Task(f"{self.origin}:{seed}", json.dumps(row, default=str))


class ReasoningGymSource(_GymSource, frozen=True, kw_only=True, tag="reasoning_gym"):
    reasoning_gym: Text

    @property
    def origin(self) -> str:
        return self.reasoning_gym

    @property
    def env_class(self) -> str:
        return f"{_ADAPTERS}:ReasoningGym"


class GemSource(_GymSource, frozen=True, kw_only=True, tag="gem"):
    gem: Text

    @property
    def origin(self) -> str:
        return self.gem

    @property
    def env_class(self) -> str:
        return f"{_ADAPTERS}:Gem"


class OpenEnvSource(_GymSource, frozen=True, kw_only=True, tag="openenv"):
    openenv: Text

    @property
    def origin(self) -> str:
        return self.openenv

    @property
    def env_class(self) -> str:
        return f"{_ADAPTERS.with_name('openenv.py')}:OpenEnv"

    def anchored(self, folder: Path, key: str) -> Self:
        if not re.fullmatch(r"(http|ws)s?://[^\s/?#@]+(/[^\s?#]*)?", self.openenv):
            raise InputError(f'{key}.openenv: write the server\'s URL, as "http://127.0.0.1:8000".')
        return replace(self, openenv=re.sub("^ws", "http", self.openenv).removesuffix("/ws"))
