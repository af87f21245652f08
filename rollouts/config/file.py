"""Reads a run's config file into a `Config` whose paths are absolute."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from rollouts.base.errors import InputError
from rollouts.config.built_in import BUILT_IN_TOOLS, LOSSES
from rollouts.config.mcp import anchored_server
from rollouts.config.rules import check_combinations
from rollouts.config.schema import (
    HOST_IMAGE,
    ColdStartConfig,
    Config,
    EngineConfig,
    HarnessConfig,
    SandboxConfig,
    TrainConfig,
)
from rollouts.config.sources.kinds import Source, check_keys, with_kind
from rollouts.config.toml import convert, read_table
from rollouts.config.values import (
    Move,
    absolute,
    absolute_code,
    built_in_or_code,
    is_verl_file,
    moved_code,
    server_url,
)
from rollouts.scheduler.advantages import ESTIMATORS
from rollouts.scheduler.config import ScheduleConfig


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    table = read_table(path, overrides)
    try:
        return anchor(config_of(table), path.resolve().parent)
    except InputError as error:
        origin = f"{path} (with --set)" if overrides else path
        raise InputError(f"{origin}: {error}") from error


def config_of(table: dict[str, Any]) -> Config:
    """Checks the keys and their types. The paths are still as the user wrote them."""

    def tagged(table: dict[str, Any]) -> dict[str, Any]:
        entries = table.get("tasks")
        if not (isinstance(entries, list) and all(isinstance(each, dict) for each in entries)):
            return table
        for number, entry in enumerate(entries):
            check_keys(entry, f"tasks[{number}]")
        return table | {"tasks": list(map(with_kind, entries))}

    return convert(table, Config, tagged)


def anchor_schedule(schedule: ScheduleConfig, folder: Path) -> ScheduleConfig:
    hint = 'schedule.ranking: name a file and a function, as in "my_rank.py:rank".'
    return replace(
        schedule, ranking=schedule.ranking and absolute_code(schedule.ranking, folder, hint)
    )


def anchor(config: Config, folder: Path) -> Config:
    """Makes the paths absolute, fills in derived defaults, and checks that the keys agree."""
    if config.is_collecting:
        config = replace(config, updates=0, cold_start=ColdStartConfig(), teachers=())
    sources: list[Source] = []
    for number, entry in enumerate(config.tasks):
        source = replace(entry, name=entry.name or entry.origin).anchored(
            folder, f"tasks[{number}]"
        )
        source = replace(source, domain=source.domain or source.name)
        if any(source.name == other.name for other in sources):
            source = replace(source, name=f"{source.name}#{number}")
        sources.append(source)

    def path(name: str | None) -> Any:
        return name and absolute(name, folder)

    cold, effort, judge = config.cold_start, config.effort, config.judge
    stages = max((len(source.taus) for source in sources), default=0)
    stage_updates = effort.stage_updates or (max(1, config.updates // stages) if stages else None)
    teachers = (
        replace(
            each,
            model=each.model and (each.model if each.url else _model(each.model, folder)),
            url=each.url and server_url(each.url, f"teachers[{number}].url"),
        )
        for number, each in enumerate(config.teachers)
    )
    anchored = replace(
        config,
        model=replace(config.model, name=_model(config.model.name, folder)),
        schedule=anchor_schedule(config.schedule, folder),
        train=_anchor_train(config.train, folder),
        engine=_anchor_engine(config.engine, folder),
        store=replace(config.store, journal_dir=path(config.store.journal_dir)),
        cold_start=replace(
            cold, chats=tuple(map(path, cold.chats)), runs=tuple(map(path, cold.runs))
        ),
        effort=replace(effort, budgets=path(effort.budgets), stage_updates=stage_updates),
        sandbox=_anchor_sandbox(config.sandbox, folder),
        judge=replace(judge, url=judge.url and server_url(judge.url, "judge.url")),
        tasks=tuple(sources),
        harnesses=tuple(_anchor_harness(e, n, folder) for n, e in enumerate(config.harnesses)),
        teachers=tuple(teachers),
    )
    check_combinations(anchored)
    return anchored


def _model(name: str, folder: Path) -> str:
    """Returns a local model's absolute path, or a Hugging Face Hub name unchanged."""
    local = absolute(name, folder)
    return local if Path(local).exists() or name[0] in "./~" else name


def _anchor_sandbox(sandbox: SandboxConfig, folder: Path) -> SandboxConfig:
    images = {
        name: place if place == HOST_IMAGE or sandbox.kind == "e2b" else absolute(place, folder)
        for name, place in sandbox.images.items()
    }
    return replace(
        sandbox, mounts=tuple(absolute(e, folder) for e in sandbox.mounts), images=images
    )


def _anchor_train(train: TrainConfig, folder: Path) -> TrainConfig:
    return replace(
        train,
        advantage=built_in_or_code(train.advantage, ESTIMATORS, "train.advantage", folder),
        loss=built_in_or_code(train.loss, LOSSES, "train.loss", folder),
    )


def _anchor_engine(engine: EngineConfig, folder: Path) -> EngineConfig:
    if engine.kind == "embedded":
        keys, reason = ["urls", "python", "options", "gpus"], 'is for kind = "vllm" or "sglang"'
    elif engine.urls:
        keys = ["count", "threads", "dtype", "python", "options", "gpus"]
        reason = "has no effect on the running servers that engine.urls names"
    else:
        is_in_options = any(each.partition("=")[0] == "--dtype" for each in engine.options)
        keys, reason = ["dtype"] * is_in_options, "is overridden by --dtype in engine.options"
    for key in keys:
        if getattr(engine, key) != getattr(EngineConfig(), key):
            raise InputError(f"engine.{key} {reason}. Remove it.")
    urls = tuple(server_url(url, "engine.urls") for url in engine.urls)
    if len(set(urls)) < len(urls):
        raise InputError("engine.urls names a server twice. Give each once.")
    python = engine.python
    if python and "/" in python:  # not resolved: a virtual environment's interpreter is a link
        python = os.path.normpath(folder / Path(python).expanduser())
    return replace(engine, urls=urls, python=python)


def _anchor_harness(harness: HarnessConfig, number: int, folder: Path) -> HarnessConfig:
    key = f"harnesses[{number}].tools"
    tools = tuple(
        absolute(e, folder) if is_verl_file(e) else built_in_or_code(e, BUILT_IN_TOOLS, key, folder)
        for e in harness.tools
    )
    servers = tuple(anchored_server(e, folder, f"harnesses[{number}].mcp") for e in harness.servers)
    return replace(harness, name=harness.name or f"harness {number}", tools=tools, mcp=servers)


def with_code_moved(config: Config, move: Move) -> Config:
    """Returns the config with `move` applied to the path of each file that episode workers run."""
    harnesses = (
        replace(
            each,
            tools=tuple(moved_code(tool, move) for tool in each.tools),
            mcp=tuple(server.with_code_moved(move) for server in each.servers),
        )
        for each in config.harnesses
    )
    sources = tuple(each.with_code_moved(move) for each in config.tasks)
    return replace(config, tasks=sources, harnesses=tuple(harnesses))


def code_paths(config: Config) -> list[str]:
    paths: dict[str, str] = {}
    with_code_moved(config, lambda path: paths.setdefault(path, path))
    return list(paths)
