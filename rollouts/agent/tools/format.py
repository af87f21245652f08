"""Formats tool schemas, tool calls and tool results for one harness and one model."""

import json
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from rollouts.agent.protocol import Observation
from rollouts.config.schema import HarnessConfig
from rollouts.models.call_formats import PROBE, SAMPLES, CallFormat, learn_format
from rollouts.models.chat import ChatFormat
from rollouts.types.messages import Call, Message
from rollouts.types.tasks import Step

_EXAMPLE = Call.of("tool_name", {"argument_name": "value"})
_PYTHON_TYPES = {
    "string": "str",
    "integer": "int",
    "number": "float",
    "boolean": "bool",
    "array": "list",
    "object": "dict",
}


class ToolFormat:
    def __init__(self, harness: HarnessConfig, chat: ChatFormat | None) -> None:
        """Without a chat format, the model is taken to have no tool format of its own."""
        self._harness = harness
        self._chat = chat and chat.with_options(harness.template_options)

    @cached_property
    def format(self) -> CallFormat:
        given = self._native or learn_format(
            SAMPLES.get(self._harness.call_format, SAMPLES["json"])
        )
        assert given, "the samples can be learned"
        return given

    @property
    def example(self) -> str:
        return self.format.write(_EXAMPLE)

    def opening(self, step: Step, messages: Sequence[Message], tools: Sequence[Any]) -> Observation:
        """Merges the harness's and the task's system prompts and the schemas into one message."""
        is_native = bool(tools and self._native and self._harness.schema_style == "model")
        own = messages[0].content if messages[0].role == "system" else None
        parts = (
            self._harness.system,
            own,
            self._described(tools) if tools and not is_native else "",
        )
        system = "\n\n".join(filter(None, parts))
        shown = [Message("system", system)] if system or own is not None else []
        shown += self._for_template(messages[own is not None :])
        return Observation(step, shown, tools=tools if is_native else ())

    def follow_up(
        self,
        step: Step,
        messages: Sequence[Message],
        calls: Sequence[Call] = (),
        first_call: int = 0,
    ) -> Observation:
        native = calls if calls and self._native else ()
        return Observation(step, self._for_template(messages), native, first_call=first_call)

    @cached_property
    def _native(self) -> CallFormat | None:
        """The template's own call format, if it is wanted and the template renders tools."""
        if not (self._chat and self._harness.call_format == "model"):
            return None
        properties = {
            key: {"type": "string", "description": key} for key in json.loads(PROBE.arguments)
        }
        parameters = {"type": "object", "properties": properties, "required": list(properties)}
        function = {"name": PROBE.name, "description": "probe_tool", "parameters": parameters}
        tools, hello = [{"type": "function", "function": function}], Message("user", "probe_user")
        turn = [Message("assistant", "", (PROBE,)), Message("tool", "probe_result")]
        try:
            text = self._chat.render([hello, *turn], tools)
            plain = self._chat.render([hello, Message("assistant", "probe_text"), hello], tools)
        except TemplateError:
            return None
        if "probe_tool" not in text or "probe_result" not in text:
            return None
        called, header = text.partition("probe_user")[2], plain.partition("probe_text")[0]
        shared = commonprefix([called, header.rpartition("probe_user")[2]])  # noqa: RUF071
        if shared.rfind("<") > shared.rfind(">"):  # the common prefix ends inside a tag
            shared = shared[: shared.rfind("<")]
        return learn_format(
            self._chat.until_end(called[len(shared) :].partition("probe_result")[0])
        )

    def _for_template(self, messages: Sequence[Message]) -> list[Message]:
        """Turns calls and results into ordinary messages, unless the native format is in use."""
        if not any(each.calls or each.role == "tool" for each in messages) or self._native:
            return list(messages)
        readable = []
        for is_result, alike in groupby(messages, key=lambda each: each.role == "tool"):
            if is_result:
                results = (f"<tool_response>\n{each.content}\n</tool_response>" for each in alike)
                readable.append(Message("user", "\n".join(results)))
                continue
            for each in alike:
                parts = filter(None, (each.content, *map(self.format.write, each.calls)))
                readable.append(Message(each.role, "\n".join(parts)))
        return readable

    def _described(self, tools: Sequence[Any]) -> str:
        write = {"python": _as_python, "markdown": _as_markdown}.get(self._harness.schema_style)
        schemas = (
            write(e["function"]) if write else json.dumps(e["function"], ensure_ascii=False)
            for e in tools
        )
        listed = ("\n\n" if write else "\n").join(schemas)
        return f"You have these tools:\n\n{listed}\n\nTo call one, write:\n{self.example}"


def _parameters(function: Any) -> list[tuple[str, str, bool, str]]:
    """Lists each parameter's name, type, whether it is required, and description."""
    schema, listed = function.get("parameters") or {}, []
    for name, each in (schema.get("properties") or {}).items():
        rest = {k: v for k, v in each.items() if k not in ("description", "title")}
        kind = str(rest["type"]) if rest.keys() == {"type"} else json.dumps(rest)
        listed.append((name, kind, name in schema.get("required", ()), each.get("description", "")))
    return listed


def _as_python(function: Any) -> str:
    parameters = _parameters(function)
    typed = (
        f"{name}: {_PYTHON_TYPES.get(kind, kind)}{'' if is_required else ' = ...'}"
        for name, kind, is_required, _ in parameters
    )
    notes = [function.get("description") or "", *(f"{e[0]}: {e[3]}" for e in parameters if e[3])]
    docstring = "\n".join(notes).replace("\n", "\n    ")
    return f'def {function["name"]}({", ".join(typed)}):\n    """{docstring}"""'


def _as_markdown(function: Any) -> str:
    lines = [f"## {function['name']}", function.get("description") or ""]
    for name, kind, is_required, description in _parameters(function):
        lines.append(
            f"- {name} ({kind}{'' if is_required else ', optional'}) {description}".rstrip()
        )
    return "\n".join(lines)
