"""Reads a config's task files and tries its environment classes, with no Ray and no model."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import permutations
from pathlib import Path

from msgspec import DecodeError
from msgspec.json import decode

from rollouts.config import Config
from rollouts.envs.bundles import bundles_beside, read_bundle, write_bundle
from rollouts.envs.catalog import row_of
from rollouts.envs.protocol import EnvError, Task
from rollouts.envs.repair import Workshop, workshop_problem
from rollouts.envs.rows import Row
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


def keep_bundles(config: Config, files: TaskFiles, folder: Path) -> None:
    """Copies the bundles of synthesized tasks from beside their files."""
    for number, tasks in files.items():
        file = Path(str(config.tasks[number].file))
        rows = [] if config.tasks[number].env else [_synthesized(e, number, file) for e in tasks]
        for name, row in {row.bundle: row for row in rows}.items():
            data = read_bundle(bundles_beside(file), name)
            if row.type == "repair" and (problem := workshop_problem(decode(data, type=Workshop))):
                raise InputError(f"{file}: task {row.id} cannot be played: {problem}")
            write_bundle(folder, data)


def _synthesized(task: Task, number: int, file: Path) -> Row:
    problem = "it names no bundle"
    try:
        if (row := row_of(task)).bundle:
            return row
    except DecodeError as error:
        problem = str(error)
    raise InputError(
        f'tasks[{number}].env: name a file and a class in it, as in "my_env.py:MyEnv". Only the '
        f"tasks of `rollover synth` need none, and {task.id} of {file} is not one ({problem})."
    )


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
