"""Refuses a config whose keys are each valid, but do not go together."""

from rollouts.base.errors import InputError
from rollouts.config.schema import Config, SandboxConfig
from rollouts.config.sources.common import SourceConfig
from rollouts.config.sources.files import AgentSource, FileSource, PromptSource
from rollouts.config.sources.synthesized import (
    GraphSource,
    SynthesizedSource,
)
from rollouts.config.values import is_code

NO_EXAMPLES = (
    "cold_start.steps needs a source of examples: cold_start.chats, cold_start.runs, or a "
    "[[tasks]] entry with a solver or a graph. Add one, or remove the key."
)


def check_combinations(config: Config) -> None:
    _check_purpose(config)
    _check_cold_start(config)
    _check_training(config)
    for number, source in enumerate(config.tasks):
        _check_source(config, source, f"tasks[{number}]")
        _check_harnesses_of(config, source, f"tasks[{number}]")
        _check_judged(config, source, f"tasks[{number}]")
    _check_harnesses(config)
    _check_sandbox(
        config.sandbox,
        any(isinstance(each, AgentSource) and each.confined for each in config.tasks),
    )
    if config.effort.budgets and not any(source.needs_budgets for source in config.tasks):
        raise InputError("effort.budgets has no effect. Give a [[tasks]] entry a tau or a sigma.")
    if config.teachers:
        _check_teachers(config)


def _check_training(config: Config) -> None:
    train, effort = config.train, config.effort
    if train.lora_alpha and not train.lora_rank:
        raise InputError("train.lora_alpha has no effect without train.lora_rank. Set that.")
    if train.lora_rank and train.kind == "own":
        raise InputError("train.lora_rank is for the embedded trainer. Yours saves whole models.")
    if train.lora_rank and config.cold_start.steps:
        raise InputError(
            "train.lora_rank: a cold start trains the whole model. Make it in a run of its own, "
            "with updates = 0, and name that run's checkpoints/v0 in model.name."
        )
    for key in ("ratio_min", "ratio_max") if is_code(train.loss) else ():
        if getattr(train, key) is not None:
            raise InputError(f"train.{key} has no effect on a loss of your own. Remove it.")
    if train.minibatches > config.schedule.batch_size:
        raise InputError(
            f"train.minibatches: a batch has only {config.schedule.batch_size} trajectories. "
            "Lower it, or raise schedule.groups_per_update."
        )
    if train.keep_best and config.updates and not any(each.eval for each in config.tasks):
        raise InputError("train.keep_best needs a [[tasks]] entry with eval = true. Add one.")
    if (effort.overlong_tokens or 0) > (config.sampling.max_tokens or 0):
        raise InputError(
            "effort.overlong_tokens are the last before sampling.max_tokens. Set that to at least "
            f"{effort.overlong_tokens}."
        )


def _check_judged(config: Config, source: SourceConfig, key: str) -> None:
    if not source.is_judged:
        return
    if not (config.judge.url and config.judge.model):
        raise InputError(f'{key}.reward: "judge" needs judge.url and judge.model. Set them.')
    if config.teachers or (source.eval and not config.is_collecting):
        raise InputError(
            f"{key}: a judge only ranks siblings, which is of no use to an evaluation or under "
            "distillation. Give it another reward."
        )
    if (config.eval.samples if config.is_collecting else config.schedule.group_size) < 2:
        size = "eval.samples" if config.is_collecting else "schedule.group_size"
        raise InputError(f"{key}: a judge compares siblings. Set {size} to 2 or more.")


def _check_purpose(config: Config) -> None:
    is_cold_start_only = config.cold_start.steps and not config.updates
    if not (config.tasks or is_cold_start_only):
        raise InputError('has no tasks. Add a [[tasks]] entry with file = "...".')
    if config.is_collecting:
        return
    if not (config.updates or config.cold_start.steps):
        raise InputError(
            "updates: 0 leaves nothing to do without cold_start.steps. Raise it, or use "
            "`rollover collect` for rollouts alone."
        )
    if config.updates and all(source.eval for source in config.tasks):
        raise InputError(
            "has tasks for evaluation only. Add a [[tasks]] entry without eval, or use "
            "`rollover collect`."
        )
    sampling = config.sampling
    for key in [*sampling.distortions, *["temperature"] * (not sampling.temperature)]:
        raise InputError(
            f"sampling.{key} is refused at {getattr(sampling, key):g}: training needs samples from "
            "the whole distribution. Remove it, or use `rollover collect`."
        )


def _check_cold_start(config: Config) -> None:
    cold = config.cold_start
    if (cold.chats or cold.runs) and not cold.steps:
        key = "chats" if cold.chats else "runs"
        raise InputError(f"cold_start.{key} has no effect without cold_start.steps. Set that.")
    may_be_solved = (
        getattr(e, "solver", None) or isinstance(e, PromptSource | GraphSource)
        for e in config.tasks
        if not e.eval
    )
    if cold.steps and not (any(may_be_solved) or cold.chats or cold.runs):
        raise InputError(NO_EXAMPLES)


def _check_source(config: Config, source: SourceConfig, key: str) -> None:
    is_played_once = source.eval or config.is_collecting
    if source.count and not is_played_once and config.updates:
        raise InputError(f"{key}.count is for eval = true, or `rollover collect`. Remove it.")
    if not isinstance(source, FileSource) and is_played_once and not source.count:
        raise InputError(f"{key}: its tasks have no end. Say how many tasks to play, with count.")
    if isinstance(source, SynthesizedSource) and source.graph and source.eval:
        others = (each for each in config.tasks if isinstance(each, SynthesizedSource))
        trained = [each.held_out for each in others if each.graph == source.graph and not each.eval]
        if not 0 < source.held_out <= min(trained, default=1):
            raise InputError(
                f"{key}: evaluation needs concepts that are not trained. Give it, and each other "
                "entry with its graph, the same held_out, such as 0.2."
            )
    if source.needs_budgets and not config.effort.budgets:
        raise InputError(
            f"{key}.{'tau' if source.taus else 'sigma'} needs budgets. Make them with `rollover "
            "collect`, and name that run's directory in effort.budgets."
        )
    if source.budget_counts == "thinking" and not source.taus:
        raise InputError(f"{key}.budget_counts has no effect without tau. Set that.")
    if source.effort and "{effort}" not in config.effort.prompt:
        raise InputError("effort.prompt: put {effort} where the level is to stand.")


def _check_harnesses_of(config: Config, source: SourceConfig, key: str) -> None:
    names = [each.name for each in config.harnesses]
    for name in set(source.harnesses or ()) - set(names):
        known = ", ".join(names) or "none; add a [[harnesses]] entry"
        raise InputError(f"{key}.harnesses: none is named {name!r}. Those that there are: {known}.")
    for each in config.harnesses_of(source) if isinstance(source, AgentSource) else ():
        if each.tools or each.mcp or each.context != "keep":
            raise InputError(
                f"{key}: an agent has its own tools and context, so it cannot take the harness "
                f"{each.name!r}. Name one without tools and context."
            )


def _check_harnesses(config: Config) -> None:
    names = [each.name for each in config.harnesses]
    for number, harness in enumerate(config.harnesses):
        if names.index(harness.name) < number:
            raise InputError(f"harnesses[{number}]: an earlier one has the same name. Rename one.")
        if harness.max_context and harness.context == "keep":
            raise InputError(
                f'harnesses[{number}].max_context needs context = "truncate" or "compact".'
            )


def _check_sandbox(sandbox: SandboxConfig, has_confined_agent: bool) -> None:
    is_embedded = sandbox.kind == "embedded"
    keys = (
        ("template", "network")
        if is_embedded
        else ("memory_bytes", "disk_bytes", "processes", "mounts")
    )
    for key in (e for e in keys if not (has_confined_agent and e in ("network", "mounts"))):
        if getattr(sandbox, key) != getattr(SandboxConfig(), key):
            other = "e2b" if is_embedded else "embedded"
            raise InputError(f'sandbox.{key} is for sandbox.kind = "{other}". Remove it.')


def _check_teachers(config: Config) -> None:
    routes = [(each.domain, each.effort) for each in config.teachers]
    for number, teacher in enumerate(config.teachers):
        key = f"teachers[{number}]"
        if not (teacher.model or teacher.url):
            raise InputError(f"{key}: give a model, or the url of a server.")
        if routes.index(routes[number]) < number:
            raise InputError(f"{key}: an earlier one has the same domain and effort. Keep one.")
        if teacher.url and config.sampling.temperature != 1:
            raise InputError(f"{key}.url: a server scores at sampling.temperature = 1 only.")
    for number, source in enumerate(config.tasks):
        if config.teacher_of(source) is None and not source.eval:
            known = "; ".join(_route(*each) for each in routes)
            raise InputError(
                f"tasks[{number}]: no teacher has {_route(source.domain, source.effort)}. Add one, "
                f"or set its domain and effort to those of one of these: {known}."
            )
        if source.taus and not source.eval:
            raise InputError(f"tasks[{number}].tau has no effect under distillation. Remove it.")


def _route(domain: str, effort: str | None) -> str:
    return f"domain {domain!r} and " + (f"effort {effort!r}" if effort else "no effort")
