"""Parses and writes tool calls. A format is learned from one sample, so any chat template works.

Arguments are a JSON object, or pairs of a key and a value between tags.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rollouts.types.messages import Call
from rollouts.types.reasoning import CLOSING, OPENING

PROBE = Call("probe_name", '{"probe_a": "probe_1", "probe_b": "probe_2"}')
SAMPLES = {
    "json": f'<tool_call>\n{{"name": "probe_name", "arguments": {PROBE.arguments}}}\n</tool_call>',
    "xml": "<tool_call>\n<function=probe_name>\n<parameter=probe_a>\nprobe_1\n</parameter>\n"
    "<parameter=probe_b>\nprobe_2\n</parameter>\n</function>\n</tool_call>",
}
_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
_END = re.compile(r"\s*\Z")
_TYPE_FIRST = r'(?:\s*"type"\s*:\s*"function"\s*,(?:\s*"function"\s*:\s*\{)?)?'
_DECODER = json.JSONDecoder(strict=False)  # models often leave line breaks in a string


class MalformedCallError(ValueError):
    """The text starts a tool call that cannot be parsed."""


@dataclass(frozen=True)
class CallFormat:
    """The text around the parts of a call."""

    start: str
    after_name: str
    end: str
    pair: tuple[str, str, str] | None = None
    """The text before a key, between key and value, and after the value. None for JSON."""

    def write(self, call: Call) -> str:
        arguments = call.arguments
        if self.pair:
            before, between, after = self.pair
            texts = {
                k: v if isinstance(v, str) else json.dumps(v)
                for k, v in json.loads(arguments).items()
            }
            arguments = "".join(f"{before}{k}{between}{v}{after}" for k, v in texts.items())
        return f"{self.start}{call.name}{self.after_name}{arguments}{self.end}"

    def read(
        self, text: str, tools: Sequence[Any] = (), is_thinking: bool = False, is_cut: bool = False
    ) -> tuple[str, tuple[Call, ...]]:
        """Parse a reply into its text before any calls, and the calls outside its reasoning."""
        tags, said = _TAG.findall(self.start), self._end_of_reasoning(text, is_thinking)
        opened = [at for tag in tags if (at := text.find(tag, said)) >= 0]
        if tags and not opened:  # some models leave the first tag out
            head = self._head.search(text, said)
            if not (head and head[0][0] == "<" and _function(head["name"], tools)):
                return text, ()
            opened = [head.start()]
        first = min(opened, default=said)
        found = list(self._calls(text, first, tools))
        if not tags:
            if not (found or self.pair) and (call := _whole_object(text[said:], tools)):
                return text[:said].strip(), (call,)
            first = found[0][0] if found else first
        else:
            quoted = sum(text.count(tags[-1], begin, end) for _, begin, end, _ in found)
            if not found or text.count(tags[-1], first) - quoted > len(found):
                raise MalformedCallError("it has no name and arguments in their places")
        if found and is_cut and not self._ending.match(text, found[-1][2]):
            raise MalformedCallError("it was cut off")
        return (text[:first].strip(), tuple(each[-1] for each in found)) if found else (text, ())

    def _end_of_reasoning(self, text: str, is_thinking: bool) -> int:
        """The offset where reasoning ends. Reasoning tags inside call arguments are ignored."""

        def is_quoted(tag: re.Match[str]) -> bool:
            with suppress(MalformedCallError):
                return any(a <= tag.start() < z for _, a, z, _ in self._calls(text, 0, ()))
            return False

        opening, closing = OPENING.search(text), CLOSING.search(text)
        if is_thinking or (opening and not is_quoted(opening)):
            return closing.end() if closing else len(text)
        return closing.end() if closing and not is_quoted(closing) else 0

    def _calls(
        self, text: str, at: int, tools: Sequence[Any]
    ) -> Iterator[tuple[int, int, int, Call]]:
        """Yield (call start, arguments start, arguments end, call) for each call from `at` on."""
        while head := self._head.search(text, at):
            arguments, at = self._arguments(text, head.end(), _schemas(head["name"], tools))
            try:
                call = Call.of(head["name"], arguments)
            except ValueError as error:
                raise MalformedCallError(str(error)) from error
            yield head.start(), head.end(), at, call

    @cached_property
    def _head(self) -> re.Pattern[str]:
        """Matches a call's opening from its last tag: only a first call may have earlier tags."""
        *_, lead = parts = _TAG.split(self.start)
        lead = lead.strip().removeprefix("[") or (_TAG.findall(self.start)[-1] if parts[1:] else "")
        before = _regex(lead).replace(r'\{\s*"\s*name', rf'\{{{_TYPE_FIRST}\s*"\s*name')
        after = re.sub("arguments|parameters", "(?:arguments|parameters)", _regex(self.after_name))
        return re.compile(rf"{before}\s*(?P<name>[\w.-]{{1,128}})\s*{after}\s*")

    @cached_property
    def _ending(self) -> re.Pattern[str]:
        """Matches a call's closing up to its first tag: only a last call may have later tags."""
        tag = _TAG.search(self.end)
        return re.compile(rf"\s*{_regex(self.end[: tag.end() if tag else None])}")

    def _arguments(self, text: str, at: int, schemas: Mapping[str, Any]) -> tuple[Any, int]:
        if not self.pair:
            try:
                arguments, at = _DECODER.raw_decode(text, at)
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            except (ValueError, RecursionError) as error:
                raise MalformedCallError("its arguments are not valid JSON") from error
            if not isinstance(arguments, dict):
                raise MalformedCallError("its arguments are not a JSON object")
            return arguments, at
        before, between, after = self.pair
        opening = re.compile(rf"\s*{_regex(before)}\s*([\w.-]{{1,128}})\s*{_regex(between)}")
        texts: dict[str, str] = {}
        while key := opening.match(text, at):
            end = self._end_of_value(text, key, opening)
            value, at = text[key.end() : end], end + len(after.strip())
            texts[key[1]] = (
                value.removeprefix("\n").removesuffix("\n") if between[-1:] == "\n" else value
            )
        if text[at:].strip() and not self._ending.match(text, at):
            raise MalformedCallError("one of its arguments is not written as the others are")
        for name, value in texts.items():
            if any(e[1] in schemas and e[1] not in texts for e in opening.finditer(value)):
                raise MalformedCallError(f"the value of {name} has no end")
        return {name: _parse_value(e, schemas.get(name, {})) for name, e in texts.items()}, at

    def _end_of_value(self, text: str, key: re.Match[str], opening: re.Pattern[str]) -> int:
        """Find the closing tag that another key or the end follows. A value may contain others."""
        assert self.pair
        for end in re.compile(re.escape(self.pair[2].strip())).finditer(text, key.end()):
            at = end.end()
            if opening.match(text, at) or self._ending.match(text, at) or _END.match(text, at):
                return end.start()
        raise MalformedCallError(f"the value of {key[1]} has no end")


def learn_format(sample: str) -> CallFormat | None:
    """Learn a format from `PROBE` as a model writes it. None if it cannot parse `sample` back."""
    start, _, rest = sample.partition(PROBE.name)
    start = re.sub(r"(?s)^.*</think>", "", start).lstrip()
    learned = None
    if found := re.search(r'\{\s*"probe_a"[^{}]*\}', rest):
        learned = CallFormat(start, rest[: found.start()], rest[found.end() :].rstrip())
    elif found := re.fullmatch("(?s)(.*)probe_a(.*)probe_1(.*)probe_b.*probe_2(.*)", rest):
        first, between, gap, end = found.groups()
        cut = tag.end() if (tag := _TAG.search(gap)) else len(gap)
        after, before = gap[:cut], gap[cut:]
        after_name = (
            first.removesuffix(before)
            if first.endswith(before)
            else first.removesuffix(before.lstrip())
        )
        learned = CallFormat(start, after_name, end[cut:].rstrip(), (before, between, after))
    with suppress(MalformedCallError):
        if learned and start and learned.read(sample)[1] == (PROBE,):
            return learned
    return None


def _regex(literal: str) -> str:
    """A regex for `literal` that allows any spacing, and any number or boolean where it has one."""
    words = re.findall(r"\d+|\w+|\S", literal)
    free = dict.fromkeys(("true", "false", "string"), r"\w+")
    return r"\s*".join(r"\d+" if e.isdigit() else free.get(e, re.escape(e)) for e in words)


def _whole_object(text: str, tools: Sequence[Any]) -> Call | None:
    """Parse a reply that is only a JSON tool call, with its keys in any order."""
    with suppress(ValueError, RecursionError, AttributeError, TypeError):
        found = _DECODER.decode(text.strip())
        found = found.get("function", found)
        if _function(found.get("name"), tools):
            return Call.of(found["name"], dict(found.get("parameters", found.get("arguments", {}))))
    return None


def _function(name: str, tools: Sequence[Any]) -> Any:
    return next((each["function"] for each in tools if each["function"]["name"] == name), {})


def is_as_offered(call: Call, tools: Sequence[Any]) -> bool:
    """Whether the call is of one of the tools, with every argument that it requires."""
    function = _function(call.name, tools)
    required = (function.get("parameters") or {}).get("required")
    names = map(str, required if isinstance(required, list) else ())
    return bool(function) and json.loads(call.arguments).keys() >= set(names)


def _schemas(name: str, tools: Sequence[Any]) -> Mapping[str, Any]:
    """The JSON schemas of the named tool's parameters, by parameter name."""
    return (_function(name, tools).get("parameters") or {}).get("properties") or {}


def _parse_value(value: str, schema: Mapping[str, Any]) -> Any:
    """Parse a tagged argument as JSON if its schema rules out a string. Otherwise keep the text."""
    options = [
        schema,
        *(e for key in ("anyOf", "oneOf") if type(schema.get(key)) is list for e in schema[key]),
    ]
    kinds = [each["type"] for each in options if type(each) is dict and "type" in each]
    if "string" in str(kinds) or not (kinds or (schema and value.startswith(("[", "{")))):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value.lower() if "boolean" in kinds else value)
    return value
