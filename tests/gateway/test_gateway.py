"""With the real openai SDK, in this process and in an agent's."""

import asyncio
import json

import aiohttp
import openai
import psutil
import pytest

from rollouts.envs.messages import Call, Message
from rollouts.gateway import server
from rollouts.gateway.server import Gateway
from rollouts.gateway.wire import Answer
from rollouts.store.records import Rewritten, Stepped
from tests.harness.test_dialect import template
from tests.playing import call, player

HELLO = {"model": "any", "messages": [{"role": "user", "content": "Hello"}]}
TOOL_USER = """
    import json, sys, openai

    client, messages = openai.OpenAI(), [{"role": "user", "content": sys.argv[1]}]
    tools = [{"type": "function", "function": {"name": "double", "parameters": {"type": "object"}}}]
    while True:
        with client.chat.completions.stream(model="m", messages=messages, tools=tools) as stream:
            messages.append(reply := stream.get_final_completion().choices[0].message)
        if not reply.tool_calls:
            break
        for each in reversed(reply.tool_calls):
            result = str(2 * json.loads(each.function.arguments)["n"])
            messages.append({"role": "tool", "tool_call_id": each.id, "content": result})
"""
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
    asked.answer.set_result(Answer(1, message, reason, 5, 2))
    return asked.question


def agent(tmp_path, code, *settings):
    command = "tasks.0.agent=['python', 'a.py']"
    return player(tmp_path, command, "tasks.0.reward=agent", *settings, a=PRELUDE + code)


async def test_a_reply_has_text_calls_and_usage_whether_or_not_it_is_streamed(gateway):
    line, message = await gateway.open_line(), Message("assistant", "é", (Call("f", '{"a": 1}'),))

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
    one, other, over = [await gateway.open_line() for _ in range(3)]
    gateway.close_line(over)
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
    async with client(await gateway.open_line()) as sdk:
        with pytest.raises(openai.BadRequestError):
            await sdk.chat.completions.create(**HELLO | change)


async def test_a_wait_that_is_longer_than_the_client_s_timeout_is_only_a_slow_reply(
    gateway, monkeypatch
):
    monkeypatch.setattr(server, "KEEP_ALIVE_S", 0.05)
    async with client(line := await gateway.open_line(), timeout=2) as sdk:
        answering = answer(line, Message("assistant", "late"), wait_s=3)
        reply, _ = await asyncio.gather(sdk.chat.completions.create(**HELLO), answering)
    assert reply.choices[0].message.content == "late"


async def test_a_request_that_is_sent_again_is_not_sampled_twice(gateway):
    line = await gateway.open_line()
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {line.key}"}) as session:
        (await session.post(f"{line.url}/chat/completions", json=HELLO)).close()
    while not line.abandoned:
        await asyncio.sleep(0.01)
    await answer(line, Message("assistant", "once"))
    async with client(line) as sdk:
        assert (await sdk.chat.completions.create(**HELLO)).choices[0].message.content == "once"
    assert line.asked.empty()


@pytest.mark.parametrize(
    "options", [{}, {"template": template("qwen")}], ids=["plain", "with tools"]
)
async def test_an_unchanged_agent_s_turns_are_one_context_of_the_very_ids_sampled(
    tmp_path, options
):
    odd = '<tool_call>{ "name":"double","arguments":{"n":1}}</tool_call>' + call("double", n=4)
    row = {"prompt": "$(touch x) {task} '", "answer": "8"}
    async with player(
        tmp_path, "tasks.0.agent=['python', 'a.py', '{prompt}']", a=TOOL_USER, **options
    ) as p:
        played = await p.play(row, [odd, "8"])
    assert (played.observations, played.result.reward) == (["2\n8", ""], 1)
    assert played.contexts[1].startswith(played.contexts[0] + odd + "<|im_end|>")
    assert row["prompt"] in played.contexts[0]


async def test_a_history_that_the_agent_has_changed_starts_a_segment(tmp_path):
    code = "a = ask('1'); earn(1); b = ask('1', a, '2'); ask('3', b, '4'); earn(0.5)"
    async with agent(tmp_path, code) as p:
        played = await p.play({}, "abc")
    kinds = [type(each).__name__[0] for each in played.pieces]
    assert "".join(kinds) == "PSSSSRSS"
    assert [each.reward for each in played.pieces if isinstance(each, Stepped)] == [1, 0, 0.5]
    assert played.contexts[2].startswith("<|im_start|>user\n3<|im_end|>\n<|im_start|>assistant\nb")


async def test_the_agent_s_own_reward_takes_its_weight_also_after_a_resume(tmp_path):
    code = "a = ask('1'); earn(2); ask('1', a, '2'); earn(4)"
    weighted = "tasks.0.reward=['agent', 'exact']", "tasks.0.reward_weights=[0.5, 10]"
    row = {"prompt": "?", "answer": "b"}
    async with agent(tmp_path, code, *weighted) as p:
        whole = await p.play(row, "ab")
        rest = await p.play(row, "b", whole.added[:3])
    assert whole.result.reward == rest.result.reward == 13


async def test_the_agent_s_limit_and_stop_strings_hold(tmp_path):
    code = "a = ask('1', stop='!'); earn(len(a)); assert ask('1', a, '2', max_tokens=2) == 'bc'"
    async with agent(tmp_path, code) as p:
        played = await p.play({}, ["a!unseen", "bcd"])
    assert played.result.reward == 1
    assert "unseen" not in played.contexts[1]
    assert any(isinstance(each, Rewritten) for each in played.pieces)


async def test_a_lost_agent_is_started_again_and_nothing_is_sampled_twice(tmp_path):
    code = "a = ask('1'); earn(1); earn(len(ask('1', a, a + task)))"
    code = f"task = open(os.environ['ROLLOVER_TASK']).read(); {code}"
    async with agent(tmp_path, code) as p:
        whole = await p.play({}, ["a", "bbb"])
        for cut in range(1, 5):
            rest = await p.play({}, ["a", "bbb"][cut // 2 :], whole.added[:cut])
            assert (rest.result, rest.contexts) == (whole.result, whole.contexts[cut // 2 :])
        other = await p.play({"changed": 1}, [], whole.added[:3])
    assert whole.result.reward == 4
    assert "something else by request 1" in other.result.reason


@pytest.mark.parametrize(
    ("code", "reason", "retryable"),
    [
        ("print('no key')", "ended without a request: no key", True),
        ("ask('1'); 1 / 0", "exited with 1: ZeroDivisionError", True),
        ("ask('1'); time.sleep(99)", "no request in 3 s", True),
        ("ask('1'); os.remove('../log'); exit(3)", "exited with 3", True),
        ("ask('1')", "wrote none", False),
        ("ask('1'); earn('nan')", "not finite", False),
    ],
)
async def test_an_agent_s_failure_is_the_attempt_s(tmp_path, code, reason, retryable):
    async with agent(tmp_path, code, "env.timeout_s=3") as p:
        result = (await p.play({}, "a")).result
    assert (reason in result.reason, result.retryable) == (True, retryable)


async def test_at_a_limit_the_agent_and_its_children_are_ended(tmp_path):
    code = "os.system('sleep 733 &')\nwhile True: ask('1'); earn(1)"
    async with agent(tmp_path, code, "sampling.max_turns=2") as p:
        result = (await p.play({}, "ab")).result
    assert (result.stop_reason, result.reward) == ("max_turns", 2)
    async with asyncio.timeout(20):
        while any(e.info["cmdline"] == ["sleep", "733"] for e in psutil.process_iter(["cmdline"])):
            await asyncio.sleep(0.05)


@pytest.mark.parametrize(("told", "goes_on"), [("os.getcwd()", True), ("str(time.time())", False)])
async def test_every_message_counts_in_a_resume_and_the_folder_stays_the_same(
    tmp_path, told, goes_on
):
    async with agent(tmp_path, f"ask({told}, 'a', 'b'); earn(1)") as p:
        whole = await p.play({}, "a")
        assert ((await p.play({}, "a", whole.added[:1])).result == whole.result) == goes_on


@pytest.mark.slow
async def test_the_files_that_an_agent_leaves_are_graded_by_hidden_tests(tmp_path):
    row = {"prompt": "?", "files": {"d/m.py": "x = 1"}, "test": "from d.m import x; assert x == 12"}
    code = "open('d/m.py', 'a').write(ask('?'))"
    async with agent(tmp_path, code, "tasks.0.reward=tests") as p:
        assert [(await p.play(row, each)).result.reward for each in "23"] == [1, 0]


async def test_whatever_a_template_raises_fails_only_that_attempt(tmp_path):
    settings, broken = (
        "tasks.0.agent=['python', 'a.py']",
        "{{ 1 + 'a' if 'Q' in messages[0].content }}",
    )
    async with player(
        tmp_path, settings, template=broken + template("qwen"), a=PRELUDE + "ask('Q')"
    ) as p:
        assert (
            "template refuses it" in (await p.play({"prompt": "?", "answer": 1}, "a")).result.reason
        )
