"""Reads a config's task files and tries its environment classes, with no Ray and no model."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import permutations
from pathlib import Path

from rollouts.config import Config
from rollouts.envs.protocol import EnvError, Task
from rollouts.envs.task_file import first_shared, read_tasks
from rollouts.envs.user.environment import Hosts
from rollouts.errors import InputError

TaskFiles = Mapping[int, list[Task]]
"""By the number of their source."""


def read_task_files(config: Config) -> TaskFiles:
    sources = config.tasks
    files = {n: read_tasks(Path(source.file)) for n, source in enumerate(sources) if source.file}
    for held_out, trained in permutations(files, 2):
        is_pair = sources[held_out].eval and not sources[trained].eval
        if is_pair and (task := first_shared(files[held_out], files[trained])):
            raise InputError(
                f"tasks[{held_out}] is for evaluation, but its task {task.id} is also in "
                f"{sources[trained].file}, which is trained. Remove it from one of them."
            )
    return files


def changed_files(config: Config, stored: TaskFiles) -> list[str]:
    """Those that can still be read, and no longer hold the stored tasks."""
    changed = []
    for number, tasks in stored.items():
        file = str(config.tasks[number].file)
        with suppress(InputError):
            if read_tasks(Path(file)) != tasks:
                changed.append(file)
    return changed


async def check_classes(config: Config, where: str = "") -> None:
    for number, source in enumerate(config.tasks):
        try:
            if source.env:
                await Hosts(source.env, config.env.timeout_s).check()
        except EnvError as error:
            raise InputError(f"tasks[{number}].env{where}: {error}.") from error
