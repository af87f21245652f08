"""With the real openai SDK, in this process and in an agent's."""

import asyncio
import json

import aiohttp
import openai
import pytest

from rollouts.agent.gateway import server
from rollouts.agent.gateway.server import Gateway
from rollouts.agent.gateway.wire import ChatResponse
from rollouts.types.messages import Call, Message

HELLO = {"model": "any", "messages": [{"role": "user", "content": "Hello"}]}
PRELUDE = """
import json, os, sys, time, urllib.request as web
def ask(*texts, **body):
    roles = ["user", "assistant"] * 9
    body["messages"] = [{"role": role, "content": text} for role, text in zip(roles, texts)]
    key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    request = web.Request(url, json.dumps(body).encode(), key)
    return json.load(web.urlopen(request))["choices"][0]["message"]["content"]
def earn(reward):
    with open(os.environ["ROLLOVER_REWARD"], "a") as file:
        print(reward, file=file)
"""


@pytest.fixture
async def gateway():
    yield (opened := Gateway("127.0.0.1"))
    await opened.close()


def client(line, key=None, **options):
    return openai.AsyncOpenAI(
        base_url=line.url, api_key=key or line.key, **{"max_retries": 0} | options
    )


async def answer(line, message, reason="stop", wait_s=0):
    asked = await line.asked.get()
    await asyncio.sleep(wait_s)
    asked.answer.set_result(ChatResponse("1", message, reason, 5, 2))
    return asked.question


async def test_a_reply_has_text_calls_and_usage_whether_or_not_it_is_streamed(gateway):
    line, message = (
        await gateway.open_endpoint(),
        Message("assistant", "é", (Call("f", '{"a": 1}'),)),
    )

    async def streamed(chat):
        async with chat.stream(**HELLO, stream_options={"include_usage": True}) as stream:
            return await stream.get_final_completion()

    async with client(line) as sdk:
        assert [each.id async for each in sdk.models.list()] == ["rollover"]
        for asking in (sdk.chat.completions.create(**HELLO), streamed(sdk.chat.completions)):
            reply, _ = await asyncio.gather(asking, answer(line, message, "tool_calls"))
            [choice], function = reply.choices, reply.choices[0].message.tool_calls[0].function
            assert (choice.message.content, function.name, function.arguments) == (
                "é",
                "f",
                '{"a": 1}',
            )
            assert (choice.finish_reason, reply.usage.total_tokens) == ("tool_calls", 7)


async def test_a_key_opens_only_its_own_episode_and_only_while_that_runs(gateway):
    one, other, over = [await gateway.open_endpoint() for _ in range(3)]
    gateway.close_endpoint(over)
    assert one.url.startswith("http://127.0.0.1:")
    for line, key in ((one, other.key), (one, "sk-guess"), (over, over.key)):
        async with client(line, key) as sdk:
            with pytest.raises(openai.AuthenticationError):
                await sdk.chat.completions.create(**HELLO)
            with pytest.raises(openai.AuthenticationError):
                await sdk.models.list()
    assert one.asked.empty()


@pytest.mark.parametrize(
    "change",
    [
        {"n": 2},
        {"messages": []},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
        {"messages": [{"role": "assistant", "content": "a"}]},
        {"tools": [{"type": "function"}]},
        {"max_tokens": 0},
        {"tools": [{"function": {"name": "f", "x": json.loads("[" * 200 + "]" * 200)}}]},
    ],
    ids=range(7),
)
async def test_what_cannot_be_served_is_refused(gateway, change):
    async with client(await gateway.open_endpoint()) as sdk:
        with pytest.raises(openai.BadRequestError):
            await sdk.chat.completions.create(**HELLO | change)


async def test_a_wait_that_is_longer_than_the_client_s_timeout_is_only_a_slow_reply(
    gateway, monkeypatch
):
    monkeypatch.setattr(server, "KEEP_ALIVE_S", 0.05)
    async with client(line := await gateway.open_endpoint(), timeout=2) as sdk:
        answering = answer(line, Message("assistant", "late"), wait_s=3)
        reply, _ = await asyncio.gather(sdk.chat.completions.create(**HELLO), answering)
    assert reply.choices[0].message.content == "late"


async def test_a_request_that_is_sent_again_is_not_sampled_twice(gateway):
    line = await gateway.open_endpoint()
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {line.key}"}) as session:
        (await session.post(f"{line.url}/chat/completions", json=HELLO)).close()
    while not line.abandoned:
        await asyncio.sleep(0.01)
    await answer(line, Message("assistant", "once"))
    async with client(line) as sdk:
        assert (await sdk.chat.completions.create(**HELLO)).choices[0].message.content == "once"
    assert line.asked.empty()
