"""OpenAI's Chat Completions. A reply's content is the turn's text, with any reasoning in it."""

import time
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from rollouts.agent.gateway import wire
from rollouts.agent.gateway.wire import ChatRequest, ChatResponse, Tokens
from rollouts.types.tool_schemas import function_tool


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Tool(Struct):
    type: str = "function"
    function: Any = None
    custom: dict[str, Any] = {}


class _Body(Struct):
    messages: list[dict[str, Any]]
    model: str = wire.MODEL
    tools: list[_Tool] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    n: Annotated[int, Meta(ge=1, le=1)] | None = None
    max_tokens: Tokens | None = None
    max_completion_tokens: Tokens | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


class ChatCompletions:
    def parse(self, data: bytes) -> ChatRequest:
        body = wire.decoded(data, _Body)
        tools = [*map(_tool, body.tools or ())]
        return ChatRequest(
            messages=wire.messages_of([*map(_message, body.messages)]),
            tools=tools if body.tool_choice != "none" else [],
            custom_tools=frozenset(
                e.custom["name"] for e in body.tools or () if e.type == "custom"
            ),
            max_tokens=body.max_completion_tokens or body.max_tokens,
            stops=tuple(
                filter(None, [body.stop] if isinstance(body.stop, str) else body.stop or ())
            ),
            is_one_call=body.parallel_tool_calls is False,
            model=body.model,
            is_streamed=bool(body.stream),
            own=body.stream_options,
        )

    def body(self, question: ChatRequest, answer: ChatResponse) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": answer.message.content}
        if calls := _calls(question, answer):
            message |= {"content": answer.message.content or None, "tool_calls": calls}
        choice = {"index": 0, "message": message, "finish_reason": answer.finish_reason}
        return _head(question, answer, "") | {"choices": [choice], "usage": _usage(answer)}

    def events(self, question: ChatRequest, answer: ChatResponse) -> Iterator[bytes]:
        head = _head(question, answer, ".chunk")
        deltas: list[dict[str, Any]] = [{"role": "assistant", "content": answer.message.content}]
        deltas += [
            {"tool_calls": [e | {"index": n}]} for n, e in enumerate(_calls(question, answer))
        ]
        for delta in (*deltas, {}):
            reason = None if delta else answer.finish_reason
            yield wire.event(
                head | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}
            )
        if question.own and question.own.include_usage:
            yield wire.event(head | {"choices": [], "usage": _usage(answer)})
        yield b"data: [DONE]\n\n"


def _tool(tool: _Tool) -> dict[str, Any]:
    if tool.type not in ("function", "custom"):
        raise wire.refuse_tool(tool.type)
    is_custom = tool.type == "custom"
    return wire.custom_tool(tool.custom) if is_custom else function_tool(tool.function)


def _message(value: dict[str, Any]) -> dict[str, Any]:
    calls = [
        each | {"function": {"name": own.get("name"), "arguments": {"input": own.get("input")}}}
        if isinstance(own := each.get("custom"), dict)
        else each
        for each in msgspec.convert(value.get("tool_calls") or [], list[dict[str, Any]])
    ]
    reasoning = value.get("reasoning_content") or value.get("reasoning")
    return value | {
        "content": wire.text_of(value.get("content") or value.get("refusal")),
        "tool_calls": calls,
        "reasoning": reasoning if isinstance(reasoning, str) else "",
    }


def _calls(question: ChatRequest, answer: ChatResponse) -> list[dict[str, Any]]:
    return [
        {"id": name, "type": "custom", "custom": {"name": e.name, "input": wire.custom_input(e)}}
        if e.name in question.custom_tools
        else {"id": name, "type": "function", "function": msgspec.to_builtins(e)}
        for name, e in answer.calls("call")
    ]


def _usage(answer: ChatResponse) -> dict[str, int]:
    usage = {"prompt_tokens": answer.prompt_tokens, "completion_tokens": answer.completion_tokens}
    return usage | {"total_tokens": sum(usage.values())}


def _head(question: ChatRequest, answer: ChatResponse, suffix: str) -> dict[str, Any]:
    kind, now = f"chat.completion{suffix}", int(time.time())
    return {"id": f"chatcmpl-{answer.id}", "object": kind, "model": question.model, "created": now}
