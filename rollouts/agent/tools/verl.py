"""Calls verl's `BaseTool`s, in their host process. As in verl, one object serves all episodes."""

import inspect
import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any
from uuid import uuid4

import yaml

from rollouts.base.row_keys import lookup, unpacked
from rollouts.base.tool_arguments import error_result
from rollouts.base.user_code import describe
from rollouts.types.tasks import EnvError

_NO_SCHEMA = (
    "has no schema. Give it get_openai_tool_schema, or name verl's tool config, a .yaml file, in "
    "place of the class"
)


class VerlTools:
    """An episode's instances. Its `step` gives their rewards, as JSON."""

    tools: Mapping[str, Any]

    def __init__(self, row: dict[str, Any]) -> None:
        given = lookup(row, "extra_info.tools_kwargs") or lookup(row, "tools_kwargs") or {}
        self._given = unpacked(given) if isinstance(given, str) else given
        self._ids: dict[str, str] = {}
        self._rewards: list[float] = []
        self._agent_data = SimpleNamespace(tools_kwargs=self._given, extra_fields={}, messages=[])

    @classmethod
    def schemas(cls) -> list[Any]:
        return [_plain(each.get_openai_tool_schema()) for each in cls.tools.values()]

    async def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        """`create_kwargs` go both as one argument and spread out, as verl's versions differ."""
        for name, tool in self.tools.items():
            given, own = self._arguments(name, "create"), str(uuid4())
            made = await _call(tool.create, given | {"create_kwargs": given, "instance_id": own})
            self._ids[name] = (made[0] if isinstance(made, tuple) else made) or own
        return "", {"tools": self.schemas()}

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> object:
        given = self._arguments(name, "execute") | {"agent_data": self._agent_data}
        try:
            result, reward, _ = await _call(
                self.tools[name].execute, given, self._ids[name], arguments
            )
        except Exception as error:
            return error_result(error)
        self._rewards += [] if reward is None else [float(reward)]
        return getattr(result, "text", result) or ""

    async def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        scores = {
            name: float(
                await _call(tool.calc_reward, self._arguments(name, "calc_reward"), self._ids[name])
            )
            for name, tool in self.tools.items()
            if hasattr(tool, "calc_reward")
        }
        return json.dumps({"steps": self._rewards, "final": scores}), 0.0, True, False, {}

    async def close(self) -> None:
        for name, own in self._ids.items():
            await _call(self.tools[name].release, self._arguments(name, "release"), own)

    def _arguments(self, name: str, method: str) -> dict[str, Any]:
        """Parquet fills the keys that a row lacks with nulls."""
        given = (self._given.get(name) or {}).get(f"{method}_kwargs") or {}
        return {key: each for key, each in given.items() if each is not None}


def is_verl_tool(kind: object) -> bool:
    return isinstance(kind, type) and all(
        hasattr(kind, e) for e in ("create", "execute", "release")
    )


def load_verl_tools(source: Any) -> dict[str, Any]:
    """The tools by name, from one class, or from the path of verl's tool config."""
    try:
        if isinstance(source, Path):
            sys.path += [str(source.parent), str(Path.cwd())]
            tools = [*map(_configured, yaml.safe_load(source.read_bytes())["tools"])]
        else:
            tools = [source(config={}, tool_schema=None)]
        return {_plain(each.get_openai_tool_schema())["function"]["name"]: each for each in tools}
    except Exception as error:
        name = source.name if isinstance(source, Path) else source.__name__
        if isinstance(error, AttributeError | TypeError) and (
            "tool_schema" in str(error) or "NoneType" in str(error)
        ):
            raise EnvError(f"{name} {_NO_SCHEMA}") from error
        raise EnvError(describe(f"loading {name}", error)) from error


def _configured(entry: dict[str, Any]) -> Any:
    kind, schema = resolve_name(entry["class_name"]), entry.get("tool_schema")
    if schema and (schemas := sys.modules.get("verl.tools.schemas")):
        schema = schemas.OpenAIFunctionToolSchema.model_validate(schema)
    return kind(config=entry.get("config") or {}, tool_schema=schema)


def _plain(schema: Any) -> Any:
    is_model = hasattr(schema, "model_dump")
    return schema.model_dump(exclude_unset=True, exclude_none=True) if is_model else schema


async def _call(method: Callable[..., Any], offered: dict[str, Any], *given: object) -> Any:
    """Passes only the keywords that the method takes."""
    parameters = inspect.signature(method).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    returned = method(*given, **{k: v for k, v in offered.items() if takes_any or k in parameters})
    return await returned if inspect.isawaitable(returned) else returned
