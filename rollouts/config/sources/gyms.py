"""Sources whose tasks come from reasoning-gym or GEM."""

import json
from pathlib import Path
from typing import Any

from msgspec import field

from rollouts.config.sources.common import SeededSource
from rollouts.config.values import Text
from rollouts.types.tasks import Task

_ADAPTERS = Path(__file__).parents[2] / "envs/user/gyms.py"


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
