"""Real outside agents, confined, against a scripted engine."""

import asyncio
import json
import os
import socket

import psutil
import pytest

from rollouts.agent.env_factory import EnvFactory, RunFiles
from rollouts.store.rows import content_of
from rollouts.types.pieces import GradingProblem
from tests.agent.gateway.test_gateway import PRELUDE
from tests.agent.tools.test_format import template
from tests.playing import call, player

pytestmark = pytest.mark.slow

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


def agent(tmp_path, code, *settings):
    command = "tasks.0.agent=['python', 'a.py']"
    return player(tmp_path, command, "tasks.0.reward=agent", *settings, a=PRELUDE + code)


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
    row = content_of(played.pieces)
    assert (len(row["segment_starts"]), row["turn_rewards"]) == (2, [1, 0, 0.5])
    assert [each["content"] for each in row["messages"]] == [*"1a2b4c", ""]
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
    assert played.contexts[1].startswith(played.contexts[0] + "a!<|im_end|>")


async def test_a_lost_agent_is_started_again_and_nothing_is_sampled_twice(tmp_path):
    code = "a = ask('1'); earn(1); earn(len(ask('1', a, a + task)))"
    code = f"task = open(os.environ['ROLLOVER_TASK']).read(); {code}"
    async with agent(tmp_path, code) as p:
        whole = await p.play({}, ["a", "bbb"])
        for cut in range(1, 5):
            rest = await p.play({}, ["a", "bbb"][cut // 2 :], whole.added[:cut])
            assert (rest.result, rest.contexts) == (whole.result, whole.contexts[cut // 2 :])
        other = await p.play({"changed": 1}, ["cc"], whole.added[:4])
    assert (whole.result.reward, other.result.reward, other.result.turns) == (4, 3, 3)
    assert other.contexts[0].startswith(whole.contexts[0] + "a<|im_end|>")
    row = content_of([*whole.pieces[:4], *other.pieces])
    assert [each["content"] for each in row["messages"][1::2]] == ["a", "bbb", "cc"]
    assert "did not ask for all its stored turns" in other.pieces[-1].note


@pytest.mark.parametrize(
    ("code", "reason", "retryable"),
    [
        ("print('no key')", "ended without a request: no key", True),
        ("ask('1'); 1 / 0", "exited with 1: ZeroDivisionError", True),
        ("ask('1'); time.sleep(99)", "no request in 3 s", True),
        ("ask('1'); os.system('rm -f ../*'); exit(3)", "exited with 3", True),
        ("ask('1')", "wrote none", False),
        ("ask('1'); earn('nan')", "not finite", False),
    ],
)
async def test_an_agent_s_failure_is_the_attempt_s(tmp_path, code, reason, retryable):
    async with agent(tmp_path, code, "env.timeout_s=3") as p:
        result = (await p.play({}, "a")).result
    assert (reason in result.reason, result.retryable) == (True, retryable)


@pytest.mark.parametrize(
    ("reply", "end", "note"),
    [
        ("x" * 200, "exit(1)", "with 1 after a reply that was cut off"),
        (call("halve", n=1), "exit(2)", "with 2 after a reply that called an unknown tool"),
        (call("double", m=1), "exit(1)", "left out an argument"),
        (call("double", n=1), "exit(1)", None),
        ("x" * 200, "os.kill(os.getpid(), 9)", None),
    ],
    ids=["cut", "unknown", "no argument", "sound", "killed"],
)
async def test_an_agent_that_gives_up_at_a_flawed_reply_is_graded(tmp_path, reply, end, note):
    schema = {"type": "object", "required": ["n"]}
    tools = [{"type": "function", "function": {"name": "double", "parameters": schema}}]
    async with agent(tmp_path, f"ask('1', tools={tools}, max_tokens=150); {end}") as p:
        played = await p.play({}, [reply])
    if note:
        assert played.result.reward == 0 and note in played.pieces[-1].note
    else:
        assert "the agent exited with" in played.result.reason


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
        assert (not (await p.play({}, "a", whole.added[:2])).requests) == goes_on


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


SEARCHING = """
import subprocess
command = ["bash", "-c", sys.argv[1]]
found = subprocess.run(command, capture_output=True, text=True, errors="replace")
ask("1", ask("1"), found.stdout + found.stderr + ".")
"""
ROW = {
    "prompt": "Mend it.",
    "city": "Oslo",
    "Final Answer": "SECRET1",
    "reward_model": {"ground_truth": "SECRET2"},
    "extra_info": json.dumps({"answer": "SECRET3", "split": "a"}),
    "canonical_solution": "SECRET4",
    "hiddenTests": ["SECRET5"],
    "FAIL_TO_PASS": "SECRET6",
    "key": "SECRET7",
}


async def found_by(tmp_path, command, *settings):
    """What the shell command shows an agent whose project has a task file and a run."""
    (tmp_path / "tasks.jsonl").write_text(json.dumps(ROW))
    (tmp_path / "run").mkdir(exist_ok=True)
    (tmp_path / "run/journal").write_text("SECRET8")
    (tmp_path / "notes.txt").write_text("NOTES")
    words = f"tasks.0.agent={json.dumps(['python', 'a.py', command])}"
    async with player(
        tmp_path, words, "tasks.0.answer_key=key", *settings, a=PRELUDE + SEARCHING
    ) as p:
        p.factory = EnvFactory(p.config, p.chat, "run", RunFiles(folders=[str(tmp_path / "run")]))
        played = await p.play(ROW, "ab")
    return played.observations[0], played


@pytest.mark.parametrize("mounts", ["[]", "['.']"])
async def test_an_agent_finds_no_answer_test_or_secret_and_cannot_pay_itself(
    tmp_path, monkeypatch, mounts
):
    monkeypatch.setenv("MY_TOKEN", "SECRET9")
    monkeypatch.setenv("MY_MODE", "wanted")
    command = (
        "grep -rsa --exclude-dir={bin,lib,lib64,share,include} '' "  # Python's may be under /tmp
        f".. ../.. {tmp_path} /proc/[0-9]*/environ /proc/[0-9]*/cmdline; env; "
        "echo 100 >> $ROLLOVER_REWARD; echo 100 >> ../reward"
    )
    settings = f"sandbox.mounts={mounts}", "tasks.0.agent_env=['MY_M*']"
    found, played = await found_by(tmp_path, command, *settings)
    assert "SECRET" not in found
    assert all(each in found for each in ("Oslo", "split", "MY_MODE=wanted"))
    assert ("NOTES" in found) == (mounts != "[]")
    assert (played.result.reward, played.pieces[-1].grading.problem) == (0, GradingProblem.IGNORED)


async def test_the_same_search_finds_the_task_file_where_an_agent_is_not_confined(tmp_path):
    found, _ = await found_by(tmp_path, f"cat {tmp_path}/tasks.jsonl", "tasks.0.confined=false")
    assert "SECRET7" in found


@pytest.mark.parametrize("network", [False, True])
async def test_an_agent_reaches_only_the_gateway_unless_it_is_given_the_network(tmp_path, network):
    with socket.create_server(("127.0.0.1", 0)) as ours:
        code = f"import socket; socket.create_connection({ours.getsockname()}); print('reached')"
        setting = f"sandbox.network={json.dumps(network)}"
        found, _ = await found_by(tmp_path, f'python -c "{code}" 2>&-', setting)
    assert ("reached" in found) == network


async def test_an_agent_in_another_environment_runs_and_reads_the_files_that_it_is_given(tmp_path):
    program = tmp_path / "other/bin/tool"
    for folder in ("bin", "lib", "share"):
        (tmp_path / "other" / folder).mkdir(parents=True)
    (tmp_path / "other/lib/code.py").write_text(PRELUDE + "ask('1'); earn(sys.argv[1])")
    (tmp_path / "other/share/private").write_text("50")
    (tmp_path / "settings").write_text("3")
    root = '"$(dirname "$0")"/..'
    program.write_text(f'#!/bin/sh\npython {root}/lib/code.py "$(cat "${{1#*=}}" {root}/share/*)"')
    program.chmod(0o700)
    command = f"tasks.0.agent=['./other/bin/tool', '--config={tmp_path}/settings']"
    async with agent(tmp_path, "", command) as p:
        assert (await p.play({}, "a")).result.reward == 3


@pytest.mark.parametrize(
    ("ending", "reward", "problem"),
    [
        ("earn(replies.count(''))", 3, None),
        ("earn(1); exit(5)", 1, None),
        ("exit(5)", 0, GradingProblem.UNPAID),
    ],
)
async def test_at_a_limit_an_agent_gets_empty_replies_and_time_to_grade_itself(
    tmp_path, ending, reward, problem
):
    code = f"replies = [ask(str(n)) for n in range(5)]; time.sleep(0.3); {ending}"
    async with agent(tmp_path, code, "sampling.max_turns=2") as p:
        played = await p.play({}, "ab")
    assert (played.result.stop_reason, played.result.reward) == ("max_turns", reward)
    assert (len(played.requests), played.pieces[-1].grading.problem) == (2, problem)


async def test_an_agent_that_breaks_on_the_turn_that_a_limit_cut_earns_0(tmp_path):
    async with agent(tmp_path, "json.loads(ask('1'))", "sampling.max_tokens=3") as p:
        played = await p.play({}, ['{"a": 1}'])
    assert (played.result.reward, played.pieces[-1].grading.problem) == (0, GradingProblem.UNPAID)


async def test_files_too_large_to_be_tested_earn_0_and_are_no_failure(tmp_path):
    row = {"prompt": "?", "files": {"m.py": ""}, "test": "import m; assert m"}
    code = "ask('?'); os.mkfifo('pipe'); open('big', 'w').write('x' * 200_000)"
    async with agent(tmp_path, code, "tasks.0.reward=tests", "sandbox.disk_bytes=100000") as p:
        played = await p.play(row, "a")
    assert played.result.reward == 0
    assert "sandbox.disk_bytes" in played.pieces[-1].grading.output


async def test_an_episode_leaves_no_descriptor_open(tmp_path):
    async with agent(tmp_path, "ask('1'); earn(1)") as p:
        counts = []
        for _ in range(3):
            await p.play({}, "a")
            await asyncio.sleep(0.1)
            counts.append(len(os.listdir("/proc/self/fd")))  # noqa: PTH208
    assert counts[2] <= counts[0]


@pytest.mark.parametrize(("last_grade", "reward"), [("", 1), ("earn(5)", 6)])
async def test_what_an_agent_pays_for_empty_replies_is_not_earned(tmp_path, last_grade, reward):
    code = f"for n in range(9): earn(int(ask(str(n)) != 'b'))\n{last_grade}"
    async with agent(tmp_path, code, "sampling.max_turns=2") as p:
        assert (await p.play({}, "ab")).result.reward == reward


async def test_an_agent_sees_the_modules_that_it_imports_and_the_keys_that_it_is_given(tmp_path):
    (tmp_path / "helper.py").write_text("WORD = 'helped'")
    (tmp_path / "other.py").write_text("")
    seen = "[helper.WORD, sorted(os.listdir(sys.path[0])), json.load(open(sys.argv[1]))]"
    code = f"import helper; ask('1', ask('1'), json.dumps({seen}))"
    settings = ("tasks.0.agent=['python', 'a.py', '{task}']", "tasks.0.agent_keys=['target']")
    async with player(tmp_path, *settings, a=PRELUDE + code) as p:
        played = await p.play({"prompt": "?", "answer": "b", "target": 3, "hint": 1}, "ab")
    word, files, row = json.loads(played.observations[0])
    assert (word, set(files) - {"__pycache__"}, row) == (
        "helped",
        {"a.py", "helper.py"},
        {"target": 3},
    )
