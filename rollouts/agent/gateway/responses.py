"""OpenAI's Responses API. Reasoning is an item of its own, which has the text in the clear."""

import time
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from rollouts.agent.gateway import wire
from rollouts.agent.gateway.wire import ChatRequest, ChatResponse, Tokens
from rollouts.types.tool_schemas import function_tool

Item = dict[str, Any]
_STREAMED = {
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


class _Body(Struct):
    input: str | list[Item] = []
    instructions: str | None = None
    model: str = wire.MODEL
    tools: list[Item] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: Tokens | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    stream: bool | None = None
    conversation: None = None
    prompt: None = None
    background: bool | None = None


class Responses:
    """One episode's. It remembers its replies, for `previous_response_id`."""

    def __init__(self) -> None:
        self._stored: dict[str, list[bytes]] = {}
        self._items: dict[bytes, bytes] = {}  # so that each is held once

    def parse(self, data: bytes) -> ChatRequest:
        body = wire.decoded(data, _Body)
        if body.background:
            raise ValueError("background responses are not served")
        items = (
            [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
        )
        if previous := body.previous_response_id:
            if previous not in self._stored:
                raise ValueError(f"this episode has stored no response {previous!r:.60}")
            items = [*map(msgspec.json.decode, self._stored[previous]), *items]
        body.input, tools = items, [*map(_tool, body.tools or ())]
        system = [{"role": "system", "content": body.instructions}] if body.instructions else []
        return ChatRequest(
            messages=wire.messages_of([*system, *_messages(items)]),
            tools=tools if body.tool_choice != "none" else [],
            custom_tools=frozenset(e["name"] for e in body.tools or () if e["type"] == "custom"),
            max_tokens=body.max_output_tokens,
            is_one_call=body.parallel_tool_calls is False,
            model=body.model,
            is_streamed=bool(body.stream),
            own=body,
        )

    def body(self, question: ChatRequest, answer: ChatResponse) -> Item:
        asked, output, name = question.own, _output(question, answer), f"resp_{answer.id}"
        if asked.store is not False:
            items = map(msgspec.json.encode, (*asked.input, *output))
            self._stored[name] = [self._items.setdefault(each, each) for each in items]
        is_cut = answer.finish_reason == "length"
        return {
            "id": name,
            "object": "response",
            "created_at": int(time.time()),
            "model": question.model,
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "error": None,
            "instructions": asked.instructions,
            "previous_response_id": asked.previous_response_id,
            "output": output,
            "tools": asked.tools or [],
            "tool_choice": asked.tool_choice or "auto",
            "parallel_tool_calls": not question.is_one_call,
            "usage": {
                "input_tokens": answer.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": answer.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": answer.thinking_tokens},
                "total_tokens": answer.prompt_tokens + answer.completion_tokens,
            },
        }

    def events(self, question: ChatRequest, answer: ChatResponse) -> Iterator[bytes]:
        whole = self.body(question, answer)
        begun: Item = whole | {"status": "in_progress", "output": [], "usage": None}
        events = [(each, {"response": begun}) for each in ("created", "in_progress")]
        for index, item in enumerate(whole["output"]):
            place = {"output_index": index, "item_id": item["id"]}
            events += [(kind, place | fields) for kind, fields in _item_events(item)]
        for number, (kind, fields) in enumerate([*events, (whole["status"], {"response": whole})]):
            yield wire.event({"type": f"response.{kind}", "sequence_number": number} | fields)


def _tool(tool: Item) -> Item:
    if (kind := tool.get("type")) == "custom":
        return wire.custom_tool(tool)
    if kind != "function":
        raise wire.refuse_tool(kind)
    keys = ("name", "description", "parameters")
    return function_tool({key: tool[key] for key in keys if tool.get(key) is not None})


def _messages(items: list[Item]) -> list[Item]:
    """Chat messages. A turn's reasoning, text and calls are separate items, in that order."""
    messages: list[Item] = []

    def turn(*unless: str) -> Item:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(map(last.get, unless)):
            messages.append({"role": "assistant", "content": "", "tool_calls": []})
        return messages[-1]

    for item in items:
        match item.get("type") or "message":
            case "message" if item.get("role") == "assistant":
                turn("content")["content"] = wire.text_of(item.get("content"))
            case "message":
                messages.append(
                    {"role": item.get("role"), "content": wire.text_of(item.get("content"))}
                )
            case "reasoning":
                text = item.get("content") or item.get("encrypted_content") or item.get("summary")
                turn("content", "tool_calls")["reasoning"] = wire.text_of(text)
            case "function_call":
                turn()["tool_calls"].append({"id": item.get("call_id"), "function": item})
            case "custom_tool_call":
                function = {"name": item.get("name"), "arguments": {"input": item.get("input")}}
                turn()["tool_calls"].append({"id": item.get("call_id"), "function": function})
            case "function_call_output" | "custom_tool_call_output":
                result = {
                    "tool_call_id": item.get("call_id"),
                    "content": wire.text_of(item.get("output")),
                }
                messages.append({"role": "tool"} | result)
            case other:
                raise ValueError(f"it has an item of the type {other!r:.60}, which is not served")
    return messages


def _output(question: ChatRequest, answer: ChatResponse) -> list[Item]:
    reasoning, said = answer.parts
    items: list[Item] = []
    if reasoning:  # some clients send back only `encrypted_content`
        content = [{"type": "reasoning_text", "text": reasoning}]
        item = {"type": "reasoning", "id": f"rs_{answer.id}", "summary": [], "content": content}
        items.append(item | {"encrypted_content": reasoning})
    if said or not answer.message.calls:
        part = {"type": "output_text", "text": said, "annotations": [], "logprobs": []}
        message = {"type": "message", "id": f"msg_{answer.id}", "role": "assistant"}
        items.append(message | {"status": "completed", "content": [part]})
    for name, call in answer.calls("call"):
        item = {"id": f"fc_{name}", "call_id": name, "name": call.name, "status": "completed"}
        if call.name in question.custom_tools:
            items.append(item | {"type": "custom_tool_call", "input": wire.custom_input(call)})
        else:
            items.append(item | {"type": "function_call", "arguments": call.arguments})
    return items


def _item_events(item: Item) -> Iterator[tuple[str, Item]]:
    if item["type"] in _STREAMED:
        kind, key = _STREAMED[item["type"]]
        yield "output_item.added", {"item": item | {key: "", "status": "in_progress"}}
        yield f"{kind}.delta", {"delta": item[key]}
        yield f"{kind}.done", {key: item[key], "name": item["name"]}
    else:
        [part], place = item["content"], {"content_index": 0}
        yield "output_item.added", {"item": item | {"content": []}}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    yield "output_item.done", {"item": item}
