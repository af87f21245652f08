"""Reads a run's config file into a `Config` whose paths are absolute."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from rollouts.base.errors import InputError
from rollouts.config.rules import check_combinations
from rollouts.config.schema import (
    BUILT_IN_REWARDS,
    BUILT_IN_TOOLS,
    ColdStartConfig,
    Config,
    EngineConfig,
    HarnessConfig,
    SourceConfig,
    is_code,
)
from rollouts.config.toml import convert, read_table
from rollouts.scheduler.config import ScheduleConfig


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    table = read_table(path, overrides)
    try:
        return anchor(convert(table, Config), path.resolve().parent)
    except InputError as error:
        origin = f"{path} (with --set)" if overrides else path
        raise InputError(f"{origin}: {error}") from error


def anchor_schedule(schedule: ScheduleConfig, folder: Path) -> ScheduleConfig:
    hint = 'schedule.ranking: name a file and a function, as in "my_rank.py:rank".'
    return replace(schedule, ranking=schedule.ranking and _code(schedule.ranking, folder, hint))


def anchor(config: Config, folder: Path) -> Config:
    """With its paths absolute, and the defaults that follow from other keys filled in."""
    if config.is_collecting:
        config = replace(config, updates=0, cold_start=ColdStartConfig(), teachers=())
    sources: list[SourceConfig] = []
    for number, entry in enumerate(config.tasks):
        source = _anchor_source(entry, f"tasks[{number}]", folder)
        source = replace(source, domain=source.domain or source.name)
        if any(source.name == other.name for other in sources):
            source = replace(source, name=f"{source.name}#{number}")
        sources.append(source)

    def path(name: str | None) -> Any:
        return name and _absolute(name, folder)

    cold, effort, judge = config.cold_start, config.effort, config.judge
    stages = max((len(source.taus) for source in sources), default=0)
    stage_updates = effort.stage_updates or (max(1, config.updates // stages) if stages else None)
    teachers = (
        replace(
            each,
            model=each.model and (each.model if each.url else _model(each.model, folder)),
            url=each.url and _server_url(each.url, f"teachers[{number}].url"),
        )
        for number, each in enumerate(config.teachers)
    )
    anchored = replace(
        config,
        model=replace(config.model, name=_model(config.model.name, folder)),
        schedule=anchor_schedule(config.schedule, folder),
        engine=_anchor_engine(config.engine, folder),
        store=replace(config.store, journal_dir=path(config.store.journal_dir)),
        cold_start=replace(
            cold, chats=tuple(map(path, cold.chats)), runs=tuple(map(path, cold.runs))
        ),
        effort=replace(effort, budgets=path(effort.budgets), stage_updates=stage_updates),
        sandbox=replace(config.sandbox, mounts=tuple(map(path, config.sandbox.mounts))),
        judge=replace(judge, url=judge.url and _server_url(judge.url, "judge.url")),
        tasks=tuple(sources),
        harnesses=tuple(_anchor_harness(e, n, folder) for n, e in enumerate(config.harnesses)),
        teachers=tuple(teachers),
    )
    check_combinations(anchored)
    return anchored


def _model(name: str, folder: Path) -> str:
    """Unless it is a name on the hub."""
    local = _absolute(name, folder)
    return local if Path(local).exists() or name[0] in "./~" else name


def _code(name: str | None, folder: Path, hint: str) -> str:
    module, _, attribute = (name or "").rpartition(":")
    if not (module and attribute.isidentifier()):
        raise InputError(hint)
    return f"{_absolute(module, folder)}:{attribute}"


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
    urls = tuple(_server_url(url, "engine.urls") for url in engine.urls)
    if len(set(urls)) < len(urls):
        raise InputError("engine.urls names a server twice. Give each once.")
    python = engine.python
    if python and "/" in python:  # not resolved: a virtual environment's interpreter is a link
        python = os.path.normpath(folder / Path(python).expanduser())
    return replace(engine, urls=urls, python=python)


def _server_url(url: str, key: str) -> str:
    """Without the /v1 that OpenAI's clients want."""
    if not re.fullmatch(r"https?://[^\s/?#@]+(/[^\s?#]*)?", url):
        raise InputError(f'{key}: write {url!r} in the form "http://127.0.0.1:8000".')
    return url.rstrip("/").removesuffix("/v1")


def _absolute(path: str, folder: Path) -> str:
    return str((Path(path).expanduser() if path.startswith("~/") else folder / path).resolve())


def _named(name: str, built_in: Sequence[str], key: str, folder: Path) -> str:
    """Something built in, or a function of the user's."""
    hint = f'{key}: {name!r} is neither a function, as in "my_file.py:my_function", nor one of: '
    return name if name in built_in else _code(name, folder, f"{hint}{', '.join(built_in)}.")


def _anchor_harness(harness: HarnessConfig, number: int, folder: Path) -> HarnessConfig:
    key = f"harnesses[{number}].tools"
    tools = tuple(_named(each, BUILT_IN_TOOLS, key, folder) for each in harness.tools)
    return replace(harness, name=harness.name or f"harness {number}", tools=tools)


def _anchor_source(source: SourceConfig, key: str, folder: Path) -> SourceConfig:
    given = (source.file, source.type or source.graph, source.reasoning_gym, source.gem)
    origins = [each for each in given if each]
    if len(origins) != 1:
        raise InputError(f"{key}: give either file or graph, or else type, reasoning_gym or gem.")
    source = replace(source, name=source.name or origins[0])
    if not source.file:
        for name in ("env", "solver", "reward", "agent", "prompt_key", "answer_key"):
            if getattr(source, name):
                raise InputError(f"{key}: only a file's tasks take {name}. Remove it.")
        return replace(source, graph=source.graph and _absolute(source.graph, folder))
    env_hint = f'{key}.env: name a file and a class in it, as in "my_env.py:MyEnv".'
    solver_hint = f'{key}.solver: name a file and a function, as in "my_env.py:solve".'
    files = [*source.agent_scripts, *(e for e in source.agent if e.startswith(("./", "../")))]
    return replace(
        source,
        file=_absolute(source.file, folder),
        env=_code(source.env, folder, env_hint) if source.env or source.solver else None,
        solver=source.solver and _code(source.solver, folder, solver_hint),
        reward=tuple(_named(e, BUILT_IN_REWARDS, f"{key}.reward", folder) for e in source.rewards),
        agent=tuple(os.path.normpath(folder / e) if e in files else e for e in source.agent),
    )


def with_code_moved(config: Config, move: Callable[[str], str]) -> Config:
    """With `move` applied to the path of each file that episode workers run."""

    def moved(name: Any) -> Any:
        file, _, attribute = (name or "").rpartition(":")
        return f"{move(file)}:{attribute}" if name and is_code(name) else name

    sources = (
        replace(
            each,
            env=moved(each.env),
            reward=tuple(map(moved, each.rewards)),
            agent=tuple(move(e) if e in each.agent_scripts else e for e in each.agent),
        )
        for each in config.tasks
    )
    harnesses = (replace(each, tools=tuple(map(moved, each.tools))) for each in config.harnesses)
    return replace(config, tasks=tuple(sources), harnesses=tuple(harnesses))


def code_paths(config: Config) -> list[str]:
    paths: dict[str, str] = {}
    with_code_moved(config, lambda path: paths.setdefault(path, path))
    return list(paths)
