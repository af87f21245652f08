"""Parses requests and encodes responses in OpenAI's chat completions format."""

import json
import time
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from rollouts.base.row_limits import is_too_deep
from rollouts.types.messages import Message, read_messages

MODEL = "rollover"
_Tokens = Annotated[int, Meta(ge=1, le=2**31)]


class _Schema(Struct):
    properties: dict[str, dict[str, Any]] | None = None
    required: list[str] = []


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: _Schema | None = None


class _Tool(Struct):
    function: _Function


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Body(Struct):
    """A request's body. Its sampling settings are ignored, as training needs the run's own."""

    messages: Annotated[list[Any], Meta(min_length=1)]
    model: str = MODEL
    tools: list[Any] | None = None
    tool_choice: Any = None
    n: Annotated[int, Meta(ge=1, le=1)] | None = None
    max_tokens: _Tokens | None = None
    max_completion_tokens: _Tokens | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


class ChatRequest(Struct, frozen=True):
    messages: tuple[Message, ...]
    tools: list[Any]
    max_tokens: int | None
    stops: list[str]
    model: str
    is_streamed: bool
    wants_usage: bool


class ChatResponse(Struct, frozen=True):
    turn: int
    """The completion's and calls' ids derive from this, so a restarted agent gets the same ids."""
    message: Message
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int


def parse_request(data: bytes) -> ChatRequest:
    """Parses a request's body. Raises `ValueError`, with a message for the agent."""
    try:
        body = msgspec.json.decode(data, type=_Body)
        msgspec.convert(body.tools, list[_Tool] | None)
        messages = read_messages(body.messages)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"The request cannot be served: {error}.") from error
    except ValueError as error:
        raise ValueError(f"The request {error}.") from error
    if is_too_deep(body.tools):
        raise ValueError("The request has tools that are nested too deeply.")
    if messages[-1].role == "assistant":
        raise ValueError("The request ends with an assistant's message, which cannot be continued.")
    return ChatRequest(
        messages=messages,
        tools=(body.tools or []) if body.tool_choice != "none" else [],
        max_tokens=body.max_completion_tokens or body.max_tokens,
        stops=[e for e in ([body.stop] if isinstance(body.stop, str) else body.stop or []) if e],
        model=body.model,
        is_streamed=bool(body.stream),
        wants_usage=bool(body.stream_options and body.stream_options.include_usage),
    )


def completion(question: ChatRequest, answer: ChatResponse) -> bytes:
    message: dict[str, Any] = {"role": "assistant", "content": answer.message.content}
    if calls := _calls(answer):
        message |= {"content": answer.message.content or None, "tool_calls": calls}
    choice = {"index": 0, "message": message, "finish_reason": answer.finish_reason}
    return _encoded(question, answer, "chat.completion", choices=[choice], usage=_usage(answer))


def events(question: ChatRequest, answer: ChatResponse) -> Iterator[bytes]:
    """Yields a stream's events. The turn is already complete, as it is stored before it is sent."""
    kind = "chat.completion.chunk"
    deltas: list[dict[str, Any]] = [{"role": "assistant", "content": answer.message.content}]
    deltas += [{"tool_calls": [e | {"index": n}]} for n, e in enumerate(_calls(answer))]
    for delta in (*deltas, {}):
        choice = {
            "index": 0,
            "delta": delta,
            "finish_reason": None if delta else answer.finish_reason,
        }
        yield _encoded(question, answer, kind, choices=[choice])
    if question.wants_usage:
        yield _encoded(question, answer, kind, choices=[], usage=_usage(answer))
    yield b"[DONE]"


def error_body(message: str, code: str) -> dict[str, Any]:
    return {"error": {"message": message, "type": "invalid_request_error", "code": code}}


def _calls(answer: ChatResponse) -> list[dict[str, Any]]:
    return [
        {"id": f"call_{answer.turn}_{n}", "type": "function", "function": msgspec.to_builtins(each)}
        for n, each in enumerate(answer.message.calls)
    ]


def _usage(answer: ChatResponse) -> dict[str, int]:
    usage = {"prompt_tokens": answer.prompt_tokens, "completion_tokens": answer.completion_tokens}
    return usage | {"total_tokens": sum(usage.values())}


def _encoded(question: ChatRequest, answer: ChatResponse, kind: str, **fields: object) -> bytes:
    head = {"id": f"chatcmpl-{answer.turn}", "object": kind, "model": question.model}
    return json.dumps(head | {"created": int(time.time())} | fields).encode()
