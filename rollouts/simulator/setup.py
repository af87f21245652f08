"""Turns a workload's name, a config file and `--set` overrides into a scenario."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct, to_builtins
from msgspec.structs import replace

from rollouts.base.errors import InputError
from rollouts.config.file import anchor_schedule
from rollouts.config.toml import convert, read_table
from rollouts.scheduler.config import SchedulerSpec, SourceSpec
from rollouts.simulator.config import SimulatedKvConfig, SimulationConfig
from rollouts.simulator.costs import GPUS, MODELS, Costs, derive_costs
from rollouts.simulator.recorded import Recording, read_recording
from rollouts.simulator.scenario import Scenario
from rollouts.simulator.workload import REASONING, Workload, read_workload, reasoning_workload
from rollouts.store.run_dir import RunDir

GROUPS_PER_UPDATE = 32
GPU, MODEL = "h100", "qwen3-8b"

_Table = dict[str, Any]


def load_scenario(
    workload: str, config_file: Path | None = None, overrides: Sequence[str] = ()
) -> Scenario:
    table = read_table(config_file, overrides)
    recording = read_recording(RunDir(Path(workload))) if Path(workload).is_dir() else None
    sources = recording.sources if recording else [(_workload(workload), 1.0)]
    workloads = tuple(each for each, _ in sources)
    try:
        config, costs = _settings(table, workloads[0], recording)
        schedule = anchor_schedule(config.schedule, config_file.parent if config_file else Path())
    except InputError as error:
        raise InputError(f"{config_file or '--set'}: {error}") from error
    for each in workloads:
        if each.longest_context >= costs.device_tokens:
            raise InputError(
                f"{each.name}: an episode reaches {each.longest_context:,} tokens, and an engine "
                f"holds {costs.device_tokens:,}. Raise cluster.gpus_per_engine or kv.device_bytes."
            )
    weights = tuple(SourceSpec(weight=weight) for _, weight in sources)
    return Scenario(
        spec=SchedulerSpec(schedule=schedule, updates=config.updates, sources=weights),
        workloads=workloads,
        costs=costs,
        engines=config.engine.count,
        max_batch=config.engine.max_batch,
        engines_leave=config.engine.leaves,
        kv_lifetime=schedule.kv_lifetime(config.kv.across_updates, config.kv.max_age),
        seed=config.seed,
    )


def _workload(name: str) -> Workload:
    if name in REASONING:
        return reasoning_workload(name)
    if not Path(name).exists():
        raise InputError(
            f"--workload {name}: there is no such file or directory. Name a JSONL file, a run's "
            f"directory, or one of: {', '.join(REASONING)}."
        )
    return read_workload(Path(name))


def _settings(
    table: _Table, workload: Workload, recording: Recording | None
) -> tuple[SimulationConfig, Costs]:
    defaults: _Table = {
        "schedule": {"groups_per_update": GROUPS_PER_UPDATE, "group_size": workload.group_size},
        "gpu": _preset(table, "gpu", GPUS, GPU),
        "model": _preset(table, "model", MODELS, MODEL),
    }
    if recording:
        if hardware := table.keys() & {"gpu", "model", "cluster"}:
            raise InputError(f"{min(hardware)}: a run's costs are measured. Set costs.* instead.")
        defaults |= recording.settings
    table = _with_defaults(defaults, table)
    config = convert({key: table[key] for key in table.keys() - {"costs"}}, SimulationConfig)
    if recording:
        costs, token_bytes = recording.costs, float(recording.token_bytes)
    else:
        colocated = config.schedule.placement == "colocated"
        costs = derive_costs(
            config.gpu, config.model, config.cluster, config.engine.count, colocated
        )
        token_bytes = config.model.kv_bytes
    costs = _with_capacities(costs, config.kv, token_bytes)
    config = convert(_with_defaults({"costs": to_builtins(costs)}, table), SimulationConfig)
    return config, config.costs or costs


def _preset(table: _Table, key: str, presets: Mapping[str, Struct], default: str) -> _Table:
    chosen = table.get(key, {})
    if isinstance(chosen, str):  # gpu = "h200" is short for gpu.name = "h200"
        chosen = table[key] = {"name": chosen}
    name = chosen.get("name", default) if isinstance(chosen, dict) else default
    if not isinstance(name, str) or name.lower() not in presets:
        raise InputError(
            f"{key}.name: there is no preset {name!r}. Use one of: {', '.join(presets)}, and set "
            "the figures that differ."
        )
    figures: _Table = to_builtins(presets[name.lower()])
    return figures


def _with_defaults(defaults: _Table, table: _Table) -> _Table:
    merged = defaults | table
    for key in defaults.keys() & table.keys():
        if isinstance(defaults[key], dict) and isinstance(table[key], dict):
            merged[key] = defaults[key] | table[key]
    return merged


def _with_capacities(costs: Costs, kv: SimulatedKvConfig, token_bytes: float) -> Costs:
    sizes = {"device": kv.device_bytes, "host": kv.host_bytes, "disk": kv.disk_bytes}
    tokens = {
        f"{tier}_tokens": max(1, int(size / token_bytes)) if size else 0
        for tier, size in sizes.items()
        if size is not None
    }
    return replace(costs, **tokens)
