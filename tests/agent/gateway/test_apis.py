"""The Responses API with the real SDK, and what all three APIs make of their requests."""

import asyncio
import json

import pytest

from rollouts.agent.gateway.anthropic_messages import AnthropicMessages
from rollouts.agent.gateway.chat_completions import ChatCompletions
from rollouts.agent.gateway.responses import Responses
from rollouts.types.messages import Call, Message
from tests.agent.gateway.test_agents import agent
from tests.agent.gateway.test_gateway import answer, client, gateway  # noqa: F401
from tests.playing import call, segments

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
TURN = Message("assistant", "<think>hm</think>\nSo.", (Call("f", '{"a": 1}'),))
HISTORY = (
    Message("system", "Be\nbrief."),
    Message("user", "Go"),
    Message("assistant", "So.", TURN.calls, "hm"),
    Message("tool", "2"),
    Message("user", "More"),
)


def parsed(api, **body):
    return api().parse(json.dumps(body).encode())


def texts(kind, *parts):
    return [{"type": kind, "text": each} for each in parts]


def test_three_spellings_of_one_conversation_are_one_request():
    function, made = {"name": "f", "parameters": SCHEMA}, {"name": "f", "arguments": '{"a":1}'}
    go, more = ({"role": "user", "content": each} for each in ("Go", "More"))
    requests = [
        parsed(
            ChatCompletions,
            tools=[{"type": "function", "function": function}],
            messages=[
                {"role": "developer", "content": texts("text", "Be", "brief.")},
                go,
                {"role": "assistant", "content": [{"type": "refusal", "refusal": "So."}]}
                | {"reasoning_content": "hm", "tool_calls": [{"id": "c", "function": made}]},
                {"role": "tool", "tool_call_id": "c", "content": "2"},
                more,
            ],
        ),
        parsed(
            Responses,
            instructions="Be\nbrief.",
            tools=[{"type": "function", "strict": True} | function],
            input=[
                go,
                {"type": "reasoning", "summary": [], "encrypted_content": "hm"},
                {"role": "assistant", "content": texts("output_text", "So.")},
                {"type": "function_call", "call_id": "c"} | made,
                {"type": "function_call_output", "call_id": "c", "output": "2"},
                more,
            ],
        ),
        parsed(
            AnthropicMessages,
            system=texts("text", "x-anthropic-billing-header: 5", "Be", "brief."),
            tools=[{"name": "f", "input_schema": SCHEMA}],
            messages=[
                go,
                {
                    "role": "assistant",
                    "content": [
                        {"type": "thinking", "thinking": "hm"},
                        *texts("text", "So."),
                        {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}},
                    ],
                },
                {
                    "role": "user",
                    "content": [{"type": "tool_result", "content": "2"}, *texts("text", "More")],
                },
            ],
        ),
    ]
    for each in requests:
        assert (each.messages, each.tools) == (
            HISTORY,
            [{"type": "function", "function": function}],
        )


def test_a_boolean_schema_allows_anything_or_nothing():
    function = {"name": "f", "parameters": {"properties": {"any": True, "none": False}}}
    request = parsed(
        ChatCompletions, messages=[{"role": "user", "content": "?"}], tools=[{"function": function}]
    )
    assert request.tools[0]["function"]["parameters"] == {"properties": {"any": {}}}


@pytest.mark.parametrize(
    ("api", "body", "reason"),
    [
        (Responses, {"input": "?", "tools": [{"type": "web_search"}]}, "no schema"),
        (Responses, {"input": "?", "previous_response_id": "x"}, "no response 'x'"),
        (Responses, {"input": [{"type": ["odd"]}]}, "not served"),
        (
            Responses,
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "not text",
        ),
        (AnthropicMessages, {"messages": [{"role": "assistant", "content": "a"}]}, "continued"),
        (AnthropicMessages, {"messages": [], "tools": [{"type": "bash_20250124"}]}, "no schema"),
        (ChatCompletions, {"messages": [{"role": "user", "tool_calls": 3}]}, "Expected"),
    ],
)
def test_what_cannot_be_served_is_refused_with_the_reason(api, body, reason):
    with pytest.raises(ValueError, match=reason):
        parsed(api, **body)


async def test_a_response_has_reasoning_text_and_calls_and_can_be_continued_by_its_id(gateway):  # noqa: F811
    line = await gateway.open_endpoint()

    async def streamed(responses):
        async with responses.stream(model="m", input="Go") as stream:
            return await stream.get_final_response()

    async with client(line, _strict_response_validation=True) as sdk:
        for asking in (sdk.responses.create(model="m", input="Go"), streamed(sdk.responses)):
            reply, _ = await asyncio.gather(asking, answer(line, TURN, "tool_calls"))
            thought, _, made = reply.output
            assert (thought.content[0].text, reply.output_text, made.arguments) == (
                "hm",
                "So.",
                '{"a": 1}',
            )
        result = {"type": "function_call_output", "call_id": made.call_id, "output": "2"}
        asking = sdk.responses.create(model="m", input=[result], previous_response_id=reply.id)
        reply, question = await asyncio.gather(
            asking, answer(line, Message("assistant", "cu"), "length")
        )
    assert question.messages == HISTORY[1:4]
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")


SENDS_BACK = """
import openai
chat, asked = openai.OpenAI().chat.completions, [{"role": "user", "content": "1"}]
tools = [{"type": "custom", "custom": {"name": "patch"}}]
for _ in range(2):
    reply = chat.create(model="m", messages=asked, tools=tools, parallel_tool_calls=False)
    [made] = (message := reply.choices[0].message).tool_calls
    thought, said = message.content.removeprefix("<think>").split("</think>")
    asked += [
        {"role": "assistant", "content": said, "tool_calls": [made], %s},
        {"role": "tool", "tool_call_id": made.id, "content": made.custom.input},
    ]
earn(len(made.custom.input))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("field", "count"), [("'reasoning_content': thought", 1), ("", 2)])
async def test_reasoning_that_is_sent_back_apart_continues_the_tokens(tmp_path, field, count):
    turn = f"<think>\nhm\n</think>\nSo.{call('patch', input='a b')}{call('patch', input='c')}"
    async with agent(tmp_path, SENDS_BACK % field) as p:
        played = await p.play({}, [turn, turn])
    assert (played.result.reward, len(segments(played.pieces))) == (3, count)
