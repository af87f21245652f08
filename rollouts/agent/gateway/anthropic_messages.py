"""Anthropic's Messages API. Reasoning is a thinking block, for a request that asks for those."""

import json
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from rollouts.agent.gateway import wire
from rollouts.agent.gateway.wire import ChatRequest, ChatResponse, Tokens
from rollouts.types.tool_schemas import function_tool

Block = dict[str, Any]
_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_BILLING = "x-anthropic-billing-header"
"""Claude Code begins its system prompt with this block, which differs in every request."""


class _Message(Struct):
    role: str
    content: str | list[Block]


class _Choice(Struct):
    type: str = "auto"
    disable_parallel_tool_use: bool = False


class _Body(Struct):
    messages: list[_Message]
    system: str | list[Block] | None = None
    model: str = wire.MODEL
    tools: list[Block] | None = None
    tool_choice: _Choice | None = None
    thinking: _Choice | None = None
    max_tokens: Tokens | None = None
    stop_sequences: list[str] | None = None
    stream: bool | None = None


class AnthropicMessages:
    def parse(self, data: bytes) -> ChatRequest:
        body = wire.decoded(data, _Body)
        choice, tools = body.tool_choice or _Choice(), [*map(_tool, body.tools or ())]
        system = [e for e in _blocks(body.system) if not str(e.get("text")).startswith(_BILLING)]
        messages = [{"role": "system", "content": wire.text_of(system)}] if system else []
        return ChatRequest(
            messages=wire.messages_of(messages + [e for one in body.messages for e in _chat(one)]),
            tools=tools if choice.type != "none" else [],
            max_tokens=body.max_tokens,
            stops=tuple(filter(None, body.stop_sequences or ())),
            is_one_call=choice.disable_parallel_tool_use,
            shows_reasoning=bool(body.thinking and body.thinking.type != "disabled"),
            model=body.model,
            is_streamed=bool(body.stream),
        )

    def body(self, question: ChatRequest, answer: ChatResponse) -> Block:
        reasoning, said = answer.parts
        blocks: list[Block] = []
        if reasoning and question.shows_reasoning:
            blocks.append({"type": "thinking", "thinking": reasoning, "signature": answer.id})
        if said or not answer.message.calls:
            blocks.append({"type": "text", "text": said})
        for name, call in answer.calls("toolu"):
            given = json.loads(call.arguments)
            blocks.append({"type": "tool_use", "id": name, "name": call.name, "input": given})
        stop = answer.stop if answer.finish_reason == "stop" else None
        return {
            "id": f"msg_{answer.id}",
            "type": "message",
            "role": "assistant",
            "model": question.model,
            "content": blocks,
            "stop_reason": "stop_sequence" if stop else _REASONS[answer.finish_reason],
            "stop_sequence": stop,
            "usage": {
                "input_tokens": answer.prompt_tokens,
                "output_tokens": answer.completion_tokens,
            },
        }

    def events(self, question: ChatRequest, answer: ChatResponse) -> Iterator[bytes]:
        whole = self.body(question, answer)
        ending = {key: whole[key] for key in ("stop_reason", "stop_sequence")}
        begun: Block = whole | dict.fromkeys(ending) | {"content": []}
        yield wire.event({"type": "message_start", "message": begun})
        for index, block in enumerate(whole["content"]):
            empty, deltas = _deltas(block)
            yield wire.event(
                {"type": "content_block_start", "index": index, "content_block": empty}
            )
            for delta in deltas:
                yield wire.event({"type": "content_block_delta", "index": index, "delta": delta})
            yield wire.event({"type": "content_block_stop", "index": index})
        yield wire.event({"type": "message_delta", "delta": ending, "usage": whole["usage"]})
        yield wire.event({"type": "message_stop"})


def _blocks(content: str | list[Block] | None) -> list[Block]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _tool(tool: Block) -> Block:
    if "input_schema" not in tool:
        raise wire.refuse_tool(tool.get("type"))
    described = {key: tool[key] for key in ("name", "description") if key in tool}
    return function_tool(described | {"parameters": tool["input_schema"]})


def _chat(message: _Message) -> Iterator[Block]:
    """Chat messages: one for each tool's result, and one for all the rest."""
    blocks, texts, thoughts, calls = _blocks(message.content), [], [], []
    for block in blocks:
        match block.get("type"):
            case "tool_result":
                result = wire.text_of(block.get("content"))
                yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": result}
            case "tool_use":
                function = {"name": block.get("name"), "arguments": block.get("input")}
                calls.append({"id": block.get("id"), "function": function})
            case "thinking" | "redacted_thinking":
                thoughts.append(block.get("thinking", ""))
            case _:
                texts.append(block)
    if texts or thoughts or calls or not blocks:
        rest = {"tool_calls": calls, "reasoning": wire.text_of(thoughts)}
        yield {"role": message.role, "content": wire.text_of(texts)} | rest


def _deltas(block: Block) -> tuple[Block, list[Block]]:
    if block["type"] == "tool_use":
        delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        return block | {"input": {}}, [delta]
    keys = [key for key in block if key != "type"]
    return block | dict.fromkeys(keys, ""), [{"type": f"{e}_delta", e: block[e]} for e in keys]
