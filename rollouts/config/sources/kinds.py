"""The table of the kinds of source, and how an entry's keys choose one."""

from typing import Any, get_args

from msgspec.structs import fields

from rollouts.base.errors import InputError
from rollouts.config.sources.files import (
    AgentSource,
    EnvSource,
    HarborSource,
    PromptSource,
    VerifiersSource,
)
from rollouts.config.sources.gyms import GemSource, OpenEnvSource, ReasoningGymSource
from rollouts.config.sources.synthesized import AssignmentSource, GraphSource

Source = (
    HarborSource
    | VerifiersSource
    | EnvSource
    | AgentSource
    | PromptSource
    | AssignmentSource
    | GraphSource
    | ReasoningGymSource
    | GemSource
    | OpenEnvSource
)
"""An entry is of the first kind whose tag is among its keys."""

_FIELDS = {each.__struct_config__.tag: fields(each) for each in get_args(Source)}


def with_kind(entry: dict[str, Any]) -> dict[str, Any]:
    """Adds the tag of the kind that its keys choose, if they choose one."""
    kind = next((each for each in _FIELDS if entry.get(each)), None)
    return entry | {"kind": kind}


def check_keys(entry: dict[str, Any], key: str) -> None:
    """Refuses an entry with no kind, or with a key that is set and belongs to another kind."""
    kind = with_kind(entry)["kind"]
    if kind is None:
        choices = [tag for tag, own in _FIELDS.items() if sum(each.required for each in own) == 1]
        raise InputError(f"{key}: has no tasks. Give it one of: {', '.join(choices)}.")
    for name, value in entry.items():
        owners = {tag: each for tag, own in _FIELDS.items() for each in own if each.name == name}
        is_unset = all(value is True if e.default is True else not value for e in owners.values())
        if kind not in owners and not is_unset:
            if name in _FIELDS:
                raise InputError(f"{key}: has both {kind} and {name}. Keep one of them.")
            raise InputError(
                f"{key}.{name} is for a source with {' or '.join(sorted(owners))}, and this one "
                f"has {kind}. Remove it."
            )
