"""Sources that are a file of rows: prompts to grade, tasks for an agent, or rows for a class."""

import json
import os
from itertools import repeat
from pathlib import Path
from typing import Annotated, Any, Self

from msgspec import Meta, field
from msgspec.structs import replace

from rollouts.base.errors import InputError
from rollouts.config.built_in import REWARDS
from rollouts.config.sources.common import HostedSource, SourceConfig
from rollouts.config.values import (
    Move,
    PositiveFloat,
    Text,
    absolute,
    absolute_code,
    built_in_or_code,
    is_code,
    is_script,
    moved_code,
)

_VERIFIERS_PROGRAM = Path(__file__).parents[2] / "agent/gateway/verifiers_agent.py"


class PromptSource(SourceConfig, frozen=True, kw_only=True, tag="file"):
    """Rows with a prompt that rewards grade, or rows that `rollover synth` has written."""

    file: Text
    prompt_key: Text | None = None
    answer_key: Text | None = None
    reward: Text | tuple[Text, ...] = ()
    reward_weights: tuple[Annotated[float, Meta(ge=-1e18, le=1e18)], ...] = ()
    reward_args: dict[str, Any] = field(default_factory=dict)
    group_reward: bool | None = None
    sigma: PositiveFloat | None = None

    @property
    def origin(self) -> str:
        return self.file

    @property
    def rewards(self) -> tuple[str, ...]:
        return self.reward if isinstance(self.reward, tuple) else (self.reward,)

    @property
    def weighted_rewards(self) -> list[tuple[str, float]]:
        return list(zip(self.rewards, self.reward_weights or repeat(1.0), strict=False))

    @property
    def functions(self) -> list[str]:
        return list(filter(is_code, self.rewards))

    @property
    def is_judged(self) -> bool:
        return "judge" in self.rewards

    @property
    def needs_budgets(self) -> bool:
        return bool(self.taus or self.sigma)

    def anchored(self, folder: Path, key: str) -> Self:
        rewards = tuple(built_in_or_code(e, REWARDS, f"{key}.reward", folder) for e in self.rewards)
        if self.is_judged and (len(rewards) > 1 or self.reward_weights):
            raise InputError(
                f'{key}.reward: "judge" stands alone. Remove the others, and any weights.'
            )
        if self.is_judged and self.answer_key:
            raise InputError(f"{key}.answer_key: a judge is shown no answer. Remove it.")
        if self.sigma and not self.is_judged:
            raise InputError(f'{key}.sigma is for reward = "judge". Remove it, or use tau.')
        if self.reward_weights and len(self.reward_weights) != len(rewards):
            raise InputError(f"{key}.reward_weights: give one for each reward.")
        if "agent" in rewards and not isinstance(self, AgentSource):
            raise InputError(f'{key}.reward: "agent" needs an agent. Give its command.')
        if self.reward_args and not self.functions:
            raise InputError(f"{key}.reward_args is for a reward function. Remove it.")
        if self.group_reward and not self.functions:
            raise InputError(
                f"{key}.group_reward is for a reward function in TRL's form. Remove it."
            )
        return replace(self, file=absolute(self.file, folder), reward=rewards)

    def with_code_moved(self, move: Move) -> Self:
        return replace(self, reward=tuple(moved_code(each, move) for each in self.rewards))

    def with_data_moved(self, move: Move) -> Self:
        return replace(self, file=move(self.file))


class AgentSource(PromptSource, frozen=True, kw_only=True, tag="agent"):
    agent: tuple[str, ...]
    confined: bool = True
    agent_env: tuple[Text, ...] = ()
    agent_keys: tuple[Text, ...] = ()

    @property
    def scripts(self) -> list[str]:
        """The words of its command that name Python files."""
        return [each for each in self.agent if is_script(each)]

    @property
    def command(self) -> tuple[str, ...]:
        return self.agent

    @property
    def grades_itself(self) -> bool:
        return "agent" in self.rewards

    def anchored(self, folder: Path, key: str) -> Self:
        if self.effort:
            raise InputError(f"{key}.effort: an agent writes its own prompts. Remove it.")
        files = [*self.scripts, *(each for each in self.agent if each.startswith(("./", "../")))]
        words = tuple(os.path.normpath(folder / e) if e in files else e for e in self.agent)
        return replace(super().anchored(folder, key), agent=words)

    def with_code_moved(self, move: Move) -> Self:
        words = tuple(move(each) if each in self.scripts else each for each in self.agent)
        return replace(super().with_code_moved(move), agent=words)


class VerifiersSource(AgentSource, frozen=True, kw_only=True, tag="verifiers"):
    """An environment of verifiers', which plays and grades its episodes as an outside agent."""

    verifiers: Text
    python: Text = "python"
    options: dict[str, Any] = field(default_factory=dict)
    file: str = ""
    agent: tuple[str, ...] = ()

    @property
    def origin(self) -> str:
        return self.verifiers

    @property
    def command(self) -> tuple[str, ...]:
        """The program is given as text, since Rollover's own files are hidden from an agent."""
        options = json.dumps(self.options, default=str).encode().hex()
        return self.python, "-c", _VERIFIERS_PROGRAM.read_text(), self.verifiers, options

    def anchored(self, folder: Path, key: str) -> Self:
        if self.file or self.agent or set(self.rewards) - {"agent"} or self.effort:
            raise InputError(
                f"{key}: verifiers gives its own tasks, prompts and rewards. Remove any file, "
                "agent, reward and effort."
            )
        is_local = self.verifiers.startswith((".", "/", "~/")) or (folder / self.verifiers).exists()
        return replace(
            self,
            verifiers=absolute(self.verifiers, folder) if is_local else self.verifiers,
            # Not resolved: a virtual environment's interpreter is a link.
            python=os.path.normpath(folder / Path(self.python).expanduser())
            if "/" in self.python
            else self.python,
            reward=("agent",),
        )

    def with_data_moved(self, move: Move) -> Self:
        return self


class HarborSource(PromptSource, frozen=True, kw_only=True, tag="harbor"):
    harbor: Text
    file: str = ""

    @property
    def origin(self) -> str:
        return self.harbor

    def anchored(self, folder: Path, key: str) -> Self:
        if self.file or self.prompt_key or self.answer_key:
            raise InputError(
                f"{key}: a Harbor task has no rows. Remove any file, prompt_key and answer_key."
            )
        return replace(super().anchored(folder, key), harbor=absolute(self.harbor, folder), file="")

    def with_data_moved(self, move: Move) -> Self:
        return replace(self, harbor=move(self.harbor))


class EnvSource(HostedSource, frozen=True, kw_only=True, tag="env"):
    file: Text
    env: Text
    solver: Text | None = None

    @property
    def origin(self) -> str:
        return self.file

    @property
    def env_class(self) -> str:
        return self.env

    def anchored(self, folder: Path, key: str) -> Self:
        env_hint = f'{key}.env: name a file and a class in it, as in "my_env.py:MyEnv".'
        solver_hint = f'{key}.solver: name a file and a function, as in "my_env.py:solve".'
        return replace(
            self,
            file=absolute(self.file, folder),
            env=absolute_code(self.env, folder, env_hint),
            solver=self.solver and absolute_code(self.solver, folder, solver_hint),
        )

    def with_code_moved(self, move: Move) -> Self:
        return replace(self, env=moved_code(self.env, move))

    def with_data_moved(self, move: Move) -> Self:
        return replace(
            self, file=move(self.file), solver=self.solver and moved_code(self.solver, move)
        )


FileSource = PromptSource | EnvSource
