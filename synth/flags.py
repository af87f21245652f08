"""The flags of `rollover crawl` and `rollover synth`, and the settings that they stand for.

Every command loads this module, so it imports the rest of the package only when it must.
"""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from rollouts.base.errors import InputError
from rollouts.config.sources.synthesized import MixConfig, check_assignments, check_mix
from rollouts.types.synthesized import ASSIGNMENT_TYPES, FORMS, MAX_DIFFICULTY, TaskType

if TYPE_CHECKING:
    from synth.assignments.file import AssignmentRequest
    from synth.endpoint import ModelOptions
    from synth.graph_job import CrawlPlan
    from synth.site import Split
    from synth.tasks.difficulty import PolicyOptions
    from synth.tasks.file import TaskRequest

_POLICY_FLAGS = ("samples", "pass_rate", "max_turn_tokens")
MAX_DEFAULT_WORKERS = 8


def _number(kind: type, least: float, most: float = 1e18) -> Callable[[str], float]:
    def number(text: str) -> float:
        value: float = kind(text)
        if not least <= value <= most:
            limit = f"from {least:g} to {most:g}" if most < 1e18 else f"at least {least:g}"
            raise ArgumentTypeError(f"{text} is not {limit}")
        return value

    return number


_COUNT, _AMOUNT = _number(int, 1), _number(float, 0.001)


def _weighted(text: str) -> tuple[str, float]:
    name, equals, weight = text.rpartition("=")
    try:
        return (name, _AMOUNT(weight)) if equals else (text, 1.0)
    except ValueError:
        raise ArgumentTypeError(f"the weight in {text} is not a number") from None


def _band(text: str) -> tuple[float, float]:
    with suppress(ValueError):
        least, most = map(float, text.split("-"))
        if 0 <= least <= most <= 1:
            return least, most
    raise ArgumentTypeError(f"write {text} as two shares, the lower first, as in 0.1-0.9")


def add_crawl_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("urls", nargs="*", metavar="URL", help="where to start; the crawl stays on these hosts")
    add("--graph", type=Path, required=True, metavar="DIR", help="new, or one to extend")
    add("--concept", action="append", default=[], help="a seed concept to grow the graph from")
    add("--search", metavar="URL", help="a SearXNG endpoint; by default the pages' own index")
    add("--max-pages", type=_COUNT, metavar="N", help="by default 10,000")
    add("--max-depth", type=_number(int, 0), metavar="N", help="links from a URL; by default 50")
    add("--max-seconds", type=_AMOUNT, metavar="S", help="for fetching; by default no limit")
    add("--max-page-bytes", type=_COUNT, metavar="N", help="by default 10,000,000")
    add("--timeout-s", type=_AMOUNT, metavar="S", help="for one reply; by default 20")
    add(
        "--rate", type=_AMOUNT, help="requests a second to a host; by default 1, or any on loopback"
    )
    workers = min(MAX_DEFAULT_WORKERS, os.cpu_count() or 1)
    add("--workers", type=_number(int, 1, 256), default=workers, metavar="N", help="Ray actors")
    _add_model_flags(parser)


def add_synth_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--graph", type=Path, metavar="DIR", help="made by `rollover crawl`")
    add("--count", type=_COUNT, required=True, metavar="N", help="how many tasks")
    add("--out", type=Path, required=True, metavar="FILE.jsonl", help="with bundles/ beside it")
    add("--seed", type=int, default=0, metavar="S")
    mix = parser.add_argument_group("the mix", "Each may be repeated, and may end in =WEIGHT.")
    for flag, text in {
        "--type": ", ".join([*get_args(TaskType), *ASSIGNMENT_TYPES]),
        "--domain": "a concept's name, for all that is under it",
        "--depth": "of concepts in the graph, such as 2 or 3-5",
        "--hops": "of tasks that have several, such as 2 or 9-36",
    }.items():
        mix.add_argument(flag, type=_weighted, action="append", default=[], help=text)
    add(
        "--held-out", type=_number(float, 0, 0.99), default=0.0, metavar="SHARE", help="of concepts"
    )
    levels = _number(int, 1, MAX_DIFFICULTY)
    add(
        "--difficulty", type=levels, metavar="N", help=f"of assignments, from 1 to {MAX_DIFFICULTY}"
    )
    add("--form", action="append", default=[], help="of assignments, such as matmul or svg")
    add("--eval", action="store_true", help="ask about the held-out concepts, and no others")
    add("--concept", action="append", default=[], help="a seed for a model's explorers and tasks")
    _add_model_flags(parser)
    add = parser.add_argument_group(
        "a policy that plays the drafts", "Its key is read from ROLLOVER_POLICY_KEY."
    ).add_argument
    add("--policy-url", metavar="URL", help="an OpenAI-compatible endpoint")
    add("--policy", metavar="NAME")
    add("--samples", type=_COUNT, metavar="N", help="episodes for each draft; by default 8")
    add("--pass-rate", type=_band, metavar="LOW-HIGH", help="to keep; by default 0.1-0.9")
    add("--max-turn-tokens", type=_COUNT, metavar="N", help="by default the server's limit")


def _add_model_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group(
        "a model", "Its key is read from ROLLOVER_API_KEY."
    ).add_argument
    add("--model-url", metavar="URL", help="an OpenAI-compatible endpoint")
    add("--model", metavar="NAME")
    add("--budget-tokens", type=_COUNT, metavar="N", help="by default 1,000,000")


def plan_of(flags: Namespace) -> "CrawlPlan":
    from synth.graph_job import CrawlPlan
    from synth.web.crawl import Limits

    concepts = _concepts(flags)
    if flags.search and not (concepts or flags.model_url):
        raise InputError("--search has no effect without a --concept to search for.")
    if not (flags.urls or (concepts and (flags.search or (flags.graph / "data.mdb").exists()))):
        raise InputError("give a URL to crawl, or a --concept and a --search endpoint.")
    given = {name: getattr(flags, name) for name in Limits.__struct_fields__}
    return CrawlPlan(
        urls=tuple(map(_url, flags.urls)),
        concepts=concepts,
        limits=Limits(**{name: value for name, value in given.items() if value is not None}),
        search_url=flags.search and _url(flags.search),
        model=_model(flags),
    )


def request_of(flags: Namespace) -> "TaskRequest | AssignmentRequest":
    from synth.site import Split
    from synth.tasks.file import TaskRequest

    if flags.out.suffix != ".jsonl" or flags.out.is_dir():
        raise InputError(f"--out {flags.out}: name a .jsonl file.")
    if flags.eval and flags.graph and not flags.held_out:
        raise InputError("--eval needs --held-out, the same as for the training tasks.")
    for name, _ in flags.type:
        if name not in (known := (*get_args(TaskType), *ASSIGNMENT_TYPES)):
            raise InputError(f"--type {name}: use one of {', '.join(known)}.")
    part = Split(flags.held_out, flags.eval)
    if any(name in ASSIGNMENT_TYPES for name, _ in flags.type):
        return _request(flags, part)
    if flags.difficulty or flags.form or not flags.graph:
        needs = "--difficulty and --form need" if flags.graph else "give a --graph, or"
        raise InputError(f"{needs} a --type among {', '.join(ASSIGNMENT_TYPES)}.")
    mix = MixConfig(*map(dict, (flags.type, flags.domain, flags.depth, flags.hops)))
    check_mix(mix, "")
    model, concepts = _model(flags), _concepts(flags)
    if concepts and not (model and "written" in (mix.types or ["written"])):
        raise InputError("--concept is for a model's written tasks. For others, use --domain.")
    return TaskRequest(
        flags.graph, flags.out, flags.count, flags.seed, mix, part, model, concepts, _policy(flags)
    )


def _request(flags: Namespace, part: "Split") -> "AssignmentRequest":
    from synth.assignments.file import AssignmentRequest

    types = dict(flags.type)
    if not types.keys() <= set(ASSIGNMENT_TYPES):
        raise InputError(
            "--type: write assignments to a file of their own, and name both in a config."
        )
    of_models = ("concept", "model_url", "model", "budget_tokens", "policy_url", "policy")
    for name in ("domain", "depth", "hops", *of_models, *_POLICY_FLAGS):
        if getattr(flags, name):
            raise InputError(f"--{name.replace('_', '-')} has no effect on assignments. Remove it.")
    if flags.held_out and not flags.graph:
        raise InputError("--held-out is for a --graph. Without one, --eval is enough.")
    strange = [e for e in flags.form if not any(e in FORMS[kind] for kind in types)]
    for kind in types:
        check_assignments(kind, strange, bool(flags.graph) and len(types) == 1)
    return AssignmentRequest(
        flags.out, flags.count, flags.seed, types, flags.difficulty, flags.form, flags.graph, part
    )


def _model(flags: Namespace) -> "ModelOptions | None":
    from synth.endpoint import ModelOptions

    if not (flags.model_url or flags.model or flags.budget_tokens):
        return None
    if not (flags.model_url and flags.model):
        raise InputError("a model needs both --model-url and --model.")
    budget = [flags.budget_tokens] if flags.budget_tokens else []
    return ModelOptions(_url(flags.model_url), flags.model, *budget)


def _policy(flags: Namespace) -> "PolicyOptions | None":
    from synth.tasks.difficulty import PolicyOptions

    given = {name: getattr(flags, name) for name in _POLICY_FLAGS if getattr(flags, name)}
    if not (flags.policy_url or flags.policy or given):
        return None
    if not (flags.policy_url and flags.policy):
        raise InputError("a policy needs both --policy-url and --policy.")
    options = PolicyOptions(url=_url(flags.policy_url), name=flags.policy, **given)
    (least, most), samples = options.pass_rate, options.samples
    if not any(least <= passed / samples <= most for passed in range(samples + 1)):
        raise InputError(f"--samples {samples} can give no pass rate from {least} to {most}.")
    return options


def _concepts(flags: Namespace) -> tuple[str, ...]:
    return tuple(filter(None, (" ".join(each.split()) for each in flags.concept)))


def _url(text: str) -> str:
    from synth.web.urls import canonical

    if url := canonical(text):
        return url
    raise InputError(f"{text}: is no web address. Write it as https://HOST/PATH.")
