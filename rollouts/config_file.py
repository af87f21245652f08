"""Reads a run's config file into a `Config` whose paths are absolute."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from rollouts.config import Config, EngineConfig, SourceConfig
from rollouts.errors import InputError
from rollouts.scheduler.config import ScheduleConfig
from rollouts.settings import convert, read_table


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    table = read_table(path, overrides)
    try:
        return anchor(convert(table, Config), path.resolve().parent)
    except InputError as error:
        origin = f"{path} (with --set)" if overrides else path
        raise InputError(f"{origin}: {error}") from error


def anchor_schedule(schedule: ScheduleConfig, folder: Path) -> ScheduleConfig:
    if schedule.ranking is None:
        return schedule
    module, _, attribute = schedule.ranking.rpartition(":")
    if not (module and attribute.isidentifier()):
        raise InputError('schedule.ranking: name a file and a function, as in "my_rank.py:rank".')
    return replace(schedule, ranking=f"{_absolute(module, folder)}:{attribute}")


def anchor(config: Config, folder: Path) -> Config:
    if not config.tasks:
        raise InputError('has no tasks. Add a [[tasks]] entry with file = "..." and env = "...".')
    if all(source.eval for source in config.tasks):
        raise InputError("has tasks for evaluation only. Add a [[tasks]] entry without eval.")
    if config.cold_start.steps and not any(source.graph for source in config.tasks):
        raise InputError(
            "cold_start.steps needs a [[tasks]] entry with a graph, whose solver writes the "
            "examples. Add one, or remove the key."
        )
    sources: list[SourceConfig] = []
    for number, entry in enumerate(config.tasks):
        source = _anchor_source(entry, f"tasks[{number}]", folder)
        if any(source.name == other.name for other in sources):
            source = replace(source, name=f"{source.name}#{number}")
        sources.append(source)
    model = config.model
    if Path(local := _absolute(model.name, folder)).exists() or model.name[0] in "./~":
        model = replace(model, name=local)
    schedule = anchor_schedule(config.schedule, folder)
    store = config.store
    if store.journal_dir:
        store = replace(store, journal_dir=_absolute(store.journal_dir, folder))
    engine = _anchor_engine(config.engine, folder)
    return replace(
        config, model=model, schedule=schedule, engine=engine, store=store, tasks=tuple(sources)
    )


def _anchor_engine(engine: EngineConfig, folder: Path) -> EngineConfig:
    if engine.kind == "embedded":
        keys, reason = ["urls", "python", "options", "gpus"], 'is for kind = "vllm" or "sglang"'
    elif engine.urls:
        keys = ["count", "threads", "dtype", "python", "options", "gpus"]
        reason = "has no effect on the running servers that engine.urls names"
    else:
        keys, reason = ["dtype"], "is the embedded engine's; a server takes it in engine.options"
    for key in keys:
        if getattr(engine, key) != getattr(EngineConfig(), key):
            raise InputError(f"engine.{key} {reason}. Remove it.")
    urls = tuple(map(_server_url, engine.urls))
    if len(set(urls)) < len(urls):
        raise InputError("engine.urls names a server twice. Give each once.")
    python = engine.python
    if python and "/" in python:  # not resolved: a virtual environment's interpreter is a link
        python = os.path.normpath(folder / Path(python).expanduser())
    return replace(engine, urls=urls, python=python)


def _server_url(url: str) -> str:
    """Without the /v1 that OpenAI's clients want."""
    if not re.fullmatch(r"https?://[^\s/?#@]+(/[^\s?#]*)?", url):
        raise InputError(f'engine.urls: write {url!r} in the form "http://127.0.0.1:8000".')
    return url.rstrip("/").removesuffix("/v1")


def _absolute(path: str, folder: Path) -> str:
    return str((Path(path).expanduser() if path.startswith("~/") else folder / path).resolve())


def _anchor_source(source: SourceConfig, key: str, folder: Path) -> SourceConfig:
    if source.graph and not source.file:
        if source.env:
            raise InputError(f"{key}: a graph's tasks bring their own environment. Remove env.")
        if source.eval:
            raise InputError(f"{key}: evaluation needs fixed tasks. Give a file, not a graph.")
        name = source.name or source.graph
        return replace(source, graph=_absolute(source.graph, folder), name=name)
    if source.graph or not source.file:
        raise InputError(f"{key}: give either file or graph.")
    module, _, attribute = (source.env or "").rpartition(":")
    if not (module and attribute.isidentifier()):
        raise InputError(f'{key}.env: name a file and a class in it, as in "my_env.py:MyEnv".')
    return replace(
        source,
        file=_absolute(source.file, folder),
        env=f"{_absolute(module, folder)}:{attribute}",
        name=source.name or source.file,
    )
