"""Builds a tool's JSON schema from its type hints, and converts a call's arguments to those types.

Neither library is enough alone: msgspec does not know pydantic models, and pydantic refuses msgspec
structs and, on Python 3.11, `typing.TypedDict`.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, get_type_hints

import msgspec

_cached = lru_cache(
    maxsize=1024
)  # with a limit, as an environment may make functions for each episode


class ArgumentError(ValueError):
    """A call's arguments do not fit the tool. The model is shown the message."""


@_cached
def schema_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The tool's schema in OpenAI's format. Only recursive types are left as a `$ref`."""
    parameters, hints = _parameters(function), get_type_hints(function)
    definitions: dict[str, Any] = {}

    def of_pydantic(kind: Any) -> dict[str, Any]:
        if not hasattr(kind, "model_json_schema"):
            raise NotImplementedError
        definitions.update((schema := kind.model_json_schema()).pop("$defs", {}))
        return dict(schema)

    kinds = [hints.get(name, str) for name in parameters]
    schemas, named = msgspec.json.schema_components(kinds, schema_hook=of_pydantic)
    definitions |= named
    recursive: set[str] = set()
    properties = dict(
        zip(parameters, _inlined([*schemas], definitions, (), recursive), strict=True)
    )
    required = [name for name, each in parameters.items() if each.default is each.empty]
    schema = {"type": "object", "properties": properties, "required": required}
    described = {"name": function.__name__, "description": inspect.getdoc(function) or ""}
    parts = schema | ({"$defs": definitions} if recursive else {})
    return {"type": "function", "function": described | {"parameters": parts}}


def error_result(error: BaseException | None) -> str:
    """An exception as the model is shown it, since its arguments are the usual cause."""
    return (
        f"Error: {'' if isinstance(error, ArgumentError) else f'{type(error).__name__}: '}{error}"
    )


def unbound(function: Any) -> Callable[..., Any]:
    """A method's function, so that no cache keeps its instance."""
    found: Callable[..., Any] = getattr(function, "__func__", function)
    return found


def converted(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Converts the arguments to the function's types, or raises `ArgumentError`.

    Text such as "2" is accepted for a number, because some call formats have no types.
    """
    name, wanted = function.__name__, schema_of(function)["function"]["parameters"]
    is_known = _takes_any(function) or arguments.keys() <= wanted["properties"].keys()
    if not (is_known and arguments.keys() >= set(wanted["required"])):
        names = (e + " (optional)" * (e not in wanted["required"]) for e in wanted["properties"])
        raise ArgumentError(f"{name} takes these arguments: {', '.join(names) or 'none'}")
    typed = {}
    for key, value in arguments.items():
        kind = _hints(function).get(key, Any)
        try:
            typed[key] = msgspec.convert(value, kind, strict=False, dec_hook=_by_pydantic)
        except msgspec.ValidationError as error:
            raise ArgumentError(f"{name} cannot take that {key}. {error}") from error
    return typed


@_cached
def _hints(function: Callable[..., Any]) -> dict[str, Any]:
    return get_type_hints(function, include_extras=True)


@_cached
def _takes_any(function: Callable[..., Any]) -> bool:
    return any(e.kind is e.VAR_KEYWORD for e in inspect.signature(function).parameters.values())


def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return {
        name: each
        for name, each in inspect.signature(function).parameters.items()
        if name != "self" and each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    }


def _by_pydantic(kind: Any, value: Any) -> Any:
    return kind.model_validate(value)


def _inlined(
    node: Any, definitions: Mapping[str, Any], within: tuple[str, ...], recursive: set[str]
) -> Any:
    if isinstance(node, list):
        return [_inlined(each, definitions, within, recursive) for each in node]
    if not isinstance(node, dict):
        return node
    if isinstance(reference := node.get("$ref"), str):
        if (name := reference.rpartition("/")[2]) in within:
            recursive.add(name)
            return node
        rest = {key: each for key, each in node.items() if key != "$ref"}
        return _inlined(definitions[name] | rest, definitions, (*within, name), recursive)
    return {key: _inlined(each, definitions, within, recursive) for key, each in node.items()}
