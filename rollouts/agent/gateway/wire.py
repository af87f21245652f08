"""The one kind of request and reply, of which each API that the gateway speaks is a spelling."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Protocol, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from rollouts.types.messages import Call, Message, as_text, read_messages
from rollouts.types.reasoning import split_reasoning
from rollouts.types.tool_schemas import function_tool

T = TypeVar("T")

MODEL = "rollover"
Tokens = Annotated[int, Meta(ge=1, le=2**31)]
_TEXT_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class ChatRequest(Struct, frozen=True, kw_only=True):
    """It has no sampling settings, as training needs the run's own."""

    messages: tuple[Message, ...]
    tools: list[Any] = []
    """As chat templates take them."""
    custom_tools: frozenset[str] = frozenset()
    """The tools that take free text, which the model is shown as one argument, `input`."""
    max_tokens: int | None = None
    stops: tuple[str, ...] = ()
    is_one_call: bool = False
    shows_reasoning: bool = True
    model: str = MODEL
    is_streamed: bool = False
    own: Any = None
    """Whatever else its API needs for the reply."""


class ChatResponse(Struct, frozen=True):
    id: str
    """A restarted agent gets the same one for the same turn, and the same ids of calls."""
    message: Message
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int
    is_thinking: bool = False
    thinking_tokens: int = 0
    stop: str | None = None
    """The agent's stop string that ended it."""

    @property
    def parts(self) -> tuple[str, str]:
        """Its reasoning, and what it says."""
        reasoning, said = split_reasoning(self.message.content, self.is_thinking)
        return reasoning, said.lstrip() if said != self.message.content else said

    def calls(self, prefix: str) -> list[tuple[str, Call]]:
        return [(f"{prefix}_{self.id}_{n}", each) for n, each in enumerate(self.message.calls)]


class Api(Protocol):
    def parse(self, data: bytes) -> ChatRequest:
        """Raises `ValueError`, with a message for the agent."""

    def body(self, question: ChatRequest, answer: ChatResponse) -> dict[str, Any]: ...

    def events(self, question: ChatRequest, answer: ChatResponse) -> Iterator[bytes]:
        """A stream. The turn is already complete, as it is stored before it is sent."""


def decoded(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def event(data: dict[str, Any]) -> bytes:
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n".encode()


def text_of(content: Any) -> str:
    """Joins text parts by line breaks, as vLLM and SGLang do."""
    parts = content if isinstance(content, list) else [content or ""]
    texts: list[Any] = [
        each.get("text", each.get("refusal")) if isinstance(each, dict) else each for each in parts
    ]
    if not all(isinstance(each, str) for each in texts):
        raise ValueError("it has content that is not text")
    return "\n".join(texts)


def messages_of(values: Sequence[dict[str, Any]]) -> tuple[Message, ...]:
    """From chat messages whose content is text. An assistant's may have `reasoning`."""
    try:
        messages = read_messages([*values])
    except ValueError as error:
        raise ValueError(f"it {error}") from error
    if not messages or messages[-1].role == "assistant":
        raise ValueError(
            "it has no messages, or ends with an assistant's, which cannot be continued"
        )
    return tuple(
        replace(each, reasoning=as_text(value.get("reasoning") or ""))
        for each, value in zip(messages, values, strict=True)
    )


def custom_tool(tool: dict[str, Any]) -> dict[str, Any]:
    described = {key: tool[key] for key in ("name", "description") if key in tool}
    return function_tool(described | {"parameters": _TEXT_INPUT})


def custom_input(call: Call) -> str:
    given = json.loads(call.arguments).get("input")
    return given if isinstance(given, str) else call.arguments


def refuse_tool(kind: object) -> ValueError:
    return ValueError(f"it has a tool of the type {kind!r:.60}, which has no schema to show")
