"""Refuses a config whose keys are each valid, but do not go together."""

from collections.abc import Sequence

from rollouts.base.errors import InputError
from rollouts.config.schema import Config, MixConfig, SandboxConfig, SourceConfig, span_of
from rollouts.types.synthesized import FORMS, AssignmentType

NO_EXAMPLES = (
    "cold_start.steps needs a source of examples: cold_start.chats, cold_start.runs, or a "
    "[[tasks]] entry with a solver or a graph. Add one, or remove the key."
)


def check_combinations(config: Config) -> None:
    _check_purpose(config)
    _check_cold_start(config)
    for number, source in enumerate(config.tasks):
        _check_source(config, source, f"tasks[{number}]")
        _check_grading(source, f"tasks[{number}]")
        _check_harnesses_of(config, source, f"tasks[{number}]")
        _check_generated(source, f"tasks[{number}]")
        _check_judged(config, source, f"tasks[{number}]")
    _check_harnesses(config)
    _check_sandbox(config.sandbox, any(each.agent and each.confined for each in config.tasks))
    if config.effort.budgets and not any(source.needs_budgets for source in config.tasks):
        raise InputError("effort.budgets has no effect. Give a [[tasks]] entry a tau or a sigma.")
    if config.teachers:
        _check_teachers(config)


def check_mix(mix: MixConfig, prefix: str) -> None:
    for name, weights in {"depths": mix.depths, "hops": mix.hops}.items():
        for key in weights:
            if not span_of(key):
                raise InputError(f"{prefix}{name}: write {key!r} as a number, or as in 4-8.")
    if mix.hops and mix.types and not mix.types.keys() & {"browse", "navigate"}:
        raise InputError(f"{prefix}hops is for browse and navigate tasks. Remove it.")


def check_assignments(kind: AssignmentType, forms: Sequence[str], has_graph: bool) -> None:
    for form in forms:
        if form not in FORMS[kind]:
            raise InputError(f"{kind} tasks have no form {form!r}. Use {', '.join(FORMS[kind])}.")
    if has_graph and kind in ("kernel", "research"):
        raise InputError(f"{kind} tasks take nothing from a graph. Leave it out.")


def _check_generated(source: SourceConfig, key: str) -> None:
    if not source.type:
        if source.difficulty or source.forms:
            raise InputError(f"{key}: difficulty and forms are for a type. Remove them.")
        return
    if source.mix != MixConfig():
        raise InputError(f"{key}.mix is for a graph's own tasks. A type has difficulty and forms.")
    try:
        check_assignments(source.type, source.forms, bool(source.graph))
    except InputError as error:
        raise InputError(f"{key}: {error}") from error


def _check_judged(config: Config, source: SourceConfig, key: str) -> None:
    if not source.is_judged:
        if source.sigma:
            raise InputError(f'{key}.sigma is for reward = "judge". Remove it, or use tau.')
        return
    if len(source.rewards) > 1 or source.reward_weights:
        raise InputError(f'{key}.reward: "judge" stands alone. Remove the others, and any weights.')
    if source.answer_key:
        raise InputError(f"{key}.answer_key: a judge is shown no answer. Remove it.")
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
    may_be_solved = (e.solver or not (e.env or e.gym or e.type) for e in config.tasks if not e.eval)
    if cold.steps and not (any(may_be_solved) or cold.chats or cold.runs):
        raise InputError(NO_EXAMPLES)


def _check_source(config: Config, source: SourceConfig, key: str) -> None:
    is_played_once = source.eval or config.is_collecting
    if source.count and not is_played_once and config.updates:
        raise InputError(f"{key}.count is for eval = true, or `rollover collect`. Remove it.")
    if not source.file and is_played_once and not source.count:
        raise InputError(f"{key}: its tasks have no end. Say how many tasks to play, with count.")
    if source.held_out and not source.graph:
        raise InputError(
            f"{key}.held_out is for a graph. Put held-out rows in a file of their own."
        )
    if source.mix != MixConfig() and not source.graph:
        raise InputError(f"{key}.mix is for a graph. A file has the mix that it was written with.")
    check_mix(source.mix, f"{key}.mix.")
    if source.graph and source.eval:
        trained = [e.held_out for e in config.tasks if e.graph == source.graph and not e.eval]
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
    if source.effort and "{effort}" not in config.effort.prompt:
        raise InputError("effort.prompt: put {effort} where the level is to stand.")


def _check_grading(source: SourceConfig, key: str) -> None:
    for name in ("reward", "agent", "prompt_key", "answer_key") if source.env else ():
        if getattr(source, name):
            raise InputError(f"{key}: an env gives its own prompts and rewards. Remove {name}.")
    if source.reward_weights and len(source.reward_weights) != len(source.rewards):
        raise InputError(f"{key}.reward_weights: give one for each reward.")
    if "agent" in source.rewards and not source.agent:
        raise InputError(f'{key}.reward: "agent" needs an agent. Give its command.')
    if not source.agent and (source.agent_env or not source.confined):
        raise InputError(f"{key}: confined and agent_env are for an agent. Remove them.")
    if source.group_reward and not source.functions:
        raise InputError(f"{key}.group_reward is for a reward function in TRL's form. Remove it.")
    if source.agent and source.effort:
        raise InputError(f"{key}.effort: an agent writes its own prompts. Remove it.")
    if source.options and not source.gym:
        raise InputError(f"{key}.options is for reasoning_gym or gem. Remove it.")
    if source.isolate and not (source.env or source.gym):
        raise InputError(f"{key}.isolate is for env, reasoning_gym or gem. Remove it.")


def _check_harnesses_of(config: Config, source: SourceConfig, key: str) -> None:
    names = [each.name for each in config.harnesses]
    for name in set(source.harnesses or ()) - set(names):
        known = ", ".join(names) or "none; add a [[harnesses]] entry"
        raise InputError(f"{key}.harnesses: none is named {name!r}. Those that there are: {known}.")
    for each in config.harnesses_of(source) if source.agent else ():
        if each.tools or each.context != "keep":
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
