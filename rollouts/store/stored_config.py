"""The config of a stored run: what may change in it, and where its files are now."""

import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from rollouts.base.errors import InputError
from rollouts.config.file import anchor, code_paths, config_of, with_code_moved
from rollouts.config.schema import Config, TrainConfig
from rollouts.config.toml import overridden
from rollouts.config.values import is_code, moved_code
from rollouts.store.records import UpdateRecord
from rollouts.store.run_dir import RunDir
from rollouts.store.tables import View

JOB_FOLDER = "working_dir_files"
"""Where Ray unpacks the working directory of a job."""
CHANGEABLE_ON_RESUME = (
    *("updates", "train.*", "engine.*", "kv.*", "env.*", "cluster.*", "store.*", "eval.every"),
    *("tasks.*.env", "tasks.*.isolate", "distill.*", "teachers.*.model", "teachers.*.url"),
    *("tasks.*.reward.*", "tasks.*.agent.*", "gateway.*", "judge.*", "sandbox.*", "metrics.*"),
    *("sampling.max_*", "tasks.*.confined", "tasks.*.agent_*", "tasks.*.group_reward"),
    *("eval.max_wait_s", "tasks.*.writer.*"),
)
_NEVER_CHANGEABLE = ("train.kind", "sandbox.kind", "train.lora_rank", "train.lora_alpha")


def stored_config(view: View, overrides: Sequence[str], changeable: Sequence[str]) -> Config:
    """The run's config with `overrides`, which may change only keys that match `changeable`."""
    stored, folder = view.config(), Path(view.meta("config_folder", str))
    if not overrides:
        return stored
    table = overridden(_table(stored), overrides)
    try:
        config = anchor(config_of(table), folder)
    except InputError as error:
        raise InputError(f"--set: {error}") from error
    before = dict(_leaves(_table(anchor(stored, folder))))
    after = dict(_leaves(_table(config)))
    for key in before | after:
        is_free = key not in _NEVER_CHANGEABLE and any(fnmatch(key, e) for e in changeable)
        if after.get(key) != before.get(key) and not is_free:
            was = "unset" if before.get(key) is None else before[key]
            raise InputError(
                f"--set: {key} cannot change, because the stored work depends on it. It is {was}. "
                f"What can change: {', '.join(changeable)}."
            )
    if [each.is_judged for each in config.tasks] != [each.is_judged for each in stored.tasks]:
        raise InputError('--set: a reward cannot change to or from "judge". Start a new run.')
    return config


def located(config: Config, view: View, run_dir: RunDir) -> Config:
    """Returns the config with its paths changed to where its files are now.

    Where the run has been moved or copied, a file is first looked for in the same place beside it.
    One that is gone from the config's folder is sought in the current folder, then in the run.
    A Ray job's files count as gone: the next job has its own, and Ray may delete the old ones.
    """
    folder = Path(view.meta("config_folder", str))
    here = run_dir.path.resolve()
    made_in = _original_run_dir(config, view, here, folder)
    crawled_later = run_dir.demo_graph if run_dir.demo_config.exists() else None

    def find(file: str) -> str:
        beside = os.path.normpath(here / os.path.relpath(file, made_in))
        if made_in != here and Path(file).is_absolute() and Path(beside).exists():
            return beside
        is_there = Path(file).exists() and JOB_FOLDER not in folder.parts
        if is_there or not Path(file).is_relative_to(folder):
            return file
        places = (root / Path(file).relative_to(folder) for root in (Path.cwd(), run_dir.path))
        found = (each for each in places if each.exists() or each == crawled_later)
        return str(next(found, file))

    config, ranking, train = with_code_moved(config, find), config.schedule.ranking, config.train
    return replace(
        config,
        model=replace(config.model, name=find(config.model.name)),
        train=replace(
            train, **{e: moved_code(getattr(train, e), find) for e in ("loss", "advantage")}
        ),
        schedule=replace(config.schedule, ranking=ranking and moved_code(ranking, find)),
        tasks=tuple(each.with_data_moved(find) for each in config.tasks),
        teachers=tuple(replace(e, model=e.model and find(e.model)) for e in config.teachers),
    )


def settings_of(update: UpdateRecord, config: Config) -> TrainConfig:
    """The settings that an update was made with. A user's loss is taken from where it is now."""
    loss = config.train.loss
    is_same = is_code(loss) and Path(loss).name == Path(update.train.loss).name
    return replace(update.train, loss=loss) if is_same else update.train


def _original_run_dir(config: Config, view: View, here: Path, folder: Path) -> Path:
    """Returns where the run was created. For format 1, infers that from a copied project."""
    if view.has_meta("run_folder"):
        return Path(view.meta("run_folder", str))
    files = list(map(Path, (*code_paths(config), *config.task_files.values())))
    own = [each.relative_to(folder) for each in files if each.is_relative_to(folder)]
    copies = (e for e in here.parents[:2] if own and all((e / name).exists() for name in own))
    return next((folder / here.relative_to(each) for each in copies), here)


def _table(config: Config) -> dict[str, Any]:
    """Returns the config as a table without tags, as a user would write it."""
    table: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(config))
    for source in table["tasks"]:
        del source["kind"]
    return table


def _leaves(node: object, prefix: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(node, dict | list):
        for name, value in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _leaves(value, f"{prefix}{name}.")
    else:
        yield prefix[:-1], node
