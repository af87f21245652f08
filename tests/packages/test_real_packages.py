"""The example configs, with the real agents and environments that they name, and scripted turns."""

import asyncio
import json
import os
import subprocess
from contextlib import contextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from rollouts.base.errors import InputError
from rollouts.config.file import load_config
from rollouts.inference.servers.process import free_port
from rollouts.tasks.loading import read_task_files
from rollouts.tasks.rows import seeded_task
from tests.agent.tools.test_format import template
from tests.playing import call, playing, segments
from tests.project import ROOT

pytestmark = pytest.mark.slow
AGENTS, VERIFIERS = ROOT / ".venv-agents/bin", ROOT / ".venv-verifiers/bin/python"
LONG = "sampling.max_turn_tokens=1000"
MEND = "<think>\nIt rounds.\n</think>\n\nLet me mend it.\n" + call(
    "bash", command="sed -i s,//,/, stats.py"
)
COUNTING = """
import random, time
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

class Move(Action):
    steps: int

class Place(Observation):
    left: int

class Walk(Environment):
    state = State()

    def reset(self, seed=None, unseeded=False):
        self.left = random.randrange(9, 10**9) if unseeded else 5
        return Place(left=self.left, metadata={"secret": 1})

    def step(self, action):
        time.sleep(60 * (action.steps < 0))
        self.left -= action.steps
        return Place(left=self.left, done=self.left <= 0, reward=float(self.left == 0))

class Tools(MCPEnvironment):
    state = State()

    def __init__(self):
        super().__init__(server := FastMCP("tools"))

        @server.tool
        def double(n: int) -> int:
            return 2 * n

    def reset(self, seed=None):
        return Observation(metadata={"message": "Double 4."})

    def _step_impl(self, action, **_):
        return Observation()

walk, tools = create_app(Walk, Move, Place), create_app(Tools, CallToolAction, CallToolObservation)
"""


def example(name, *settings):
    return load_config(ROOT / "examples" / name, [LONG, *settings])


def in_its_environment(name):
    program, *words = example(f"agents/{name}.toml").tasks[0].agent
    return f"tasks.0.agent={json.dumps([str(AGENTS / program), *words])}"


def first_row(config):
    return json.loads(read_task_files(config)[0][0].row)


@pytest.mark.parametrize(
    ("name", "last"),
    [
        (
            "mini_swe_agent",
            call("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"),
        ),
        ("openai_agents", "Done."),
        ("anthropic", "Done."),
    ],
    ids=["mini-swe-agent", "openai-agents", "anthropic"],
)
async def test_a_real_agent_repairs_a_repository_in_one_segment_also_across_a_crash(name, last):
    config = example(f"agents/{name}.toml", in_its_environment(name))
    async with playing(config, template("qwen")) as p:
        whole = await p.play(row := first_row(config), [MEND, last])
        assert whole.result.reward == 1, whole.result
        rest = await p.play(row, [last], whole.added[:3])
    [text] = segments(whole.pieces)
    assert MEND in text and rest.result == whole.result


async def test_a_verifiers_environment_plays_and_grades_its_episode():
    config = example("verifiers/run.toml", f"tasks.0.python={VERIFIERS}")
    async with playing(config) as p:
        played = await p.play(row := first_row(config), ["enots"])
        assert (played.result.reward, played.pieces[0].text) == (1, "Write stone backwards.")
        assert (await p.play(row, [], played.added[:2])).result == played.result


@pytest.mark.parametrize(
    ("fault", "reason"), [("1 / 0", "ZeroDivisionError"), ("float('nan')", "finite")]
)
async def test_a_verifiers_reward_that_breaks_fails_the_attempt(tmp_path, fault, reason):
    text = (ROOT / "examples/verifiers/backwards.py").read_text()
    (file := tmp_path / "backwards.py").write_text(text.replace(".ratio()", f".ratio() * {fault}"))
    config = example(
        "verifiers/run.toml", f"tasks.0.python={VERIFIERS}", f"tasks.0.verifiers={file}"
    )
    async with playing(config) as p:
        assert reason in (await p.play(first_row(config), ["enots"])).result.reason


def test_a_python_without_verifiers_is_refused_with_the_way_out():
    with pytest.raises(InputError, match=r"No module named 'verifiers'.*python -m venv"):
        read_task_files(example("verifiers/run.toml", "tasks.0.python=python"))


@contextmanager
def openenv_server(folder, app, port=None):
    (folder / "counting.py").write_text(COUNTING)
    port = port or free_port()
    command = [AGENTS / "uvicorn", app, "--port", str(port), "--no-access-log"]
    variables = os.environ | {"GRADIO_ANALYTICS_ENABLED": "0", "FASTMCP_CHECK_FOR_UPDATES": "off"}
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, env=variables) as server:
        try:
            next(line for line in server.stderr if b"Uvicorn running" in line)
            yield server, f"tasks.0.openenv=http://127.0.0.1:{port}"
        finally:
            server.kill()


def seeded_row(config):
    return json.loads(seeded_task(config, 0, 0).row)


async def test_an_openenv_server_s_episodes_wait_their_turn_and_are_rebuilt_or_say_why_not(
    tmp_path,
):
    replies = [call("act", steps=2), call("act", steps="far"), call("act", steps=3)]
    with openenv_server(tmp_path, "counting:walk") as (server, url):
        async with playing(config := example("openenv/run.toml", url, "env.timeout_s=10")) as p:
            row = seeded_row(config)
            whole, other = await asyncio.gather(p.play(row, replies), p.play(row, replies))
            assert whole.result == other.result and whole.result.reward == 1
            assert whole.observations[0] == '{"left": 3}' and "steps: " in whole.observations[1]
            assert (await p.play(row, replies[1:], whole.added[:3])).result == whole.result

            unseeded = row | {"options": {"unseeded": True}}
            begun = await p.play(unseeded, [*replies, "I give up."])
            lost = (await p.play(unseeded, replies[1:], begun.added[:3])).result
            assert ("observation 0 differed" in lost.reason, lost.retryable) == (True, False)

            def then_it_dies():
                yield replies[0]
                server.kill()
                server.wait()
                yield replies[1]

            failed = (await p.play(row, then_it_dies())).result
    assert "Connection" in failed.reason and failed.keeps_turns


async def test_an_openenv_server_that_hangs_fails_the_attempt_with_that_reason(tmp_path):
    with openenv_server(tmp_path, "counting:walk") as (_, url):
        async with playing(config := example("openenv/run.toml", url, "env.timeout_s=5")) as p:
            hung = (await p.play(seeded_row(config), [call("act", steps=-1)])).result
    assert "gave no answer in 5 s" in hung.reason and hung.keeps_turns


@pytest.mark.parametrize(
    "nonsense",
    ["<html>", "[1]", '{"type": "x", "data": {"observation": {}, "reward": "lots"}}'],
)
async def test_a_server_that_answers_nonsense_fails_the_attempt_with_its_words(nonsense):
    async def schema(request):
        return web.json_response({"action": {}})

    async def session(request):
        await (socket := web.WebSocketResponse()).prepare(request)
        for reply in ('{"type": "observation", "data": {"observation": {"a": "Go."}}}', nonsense):
            await socket.receive()
            await socket.send_str(reply)
        return socket

    (app := web.Application()).add_routes([web.get("/schema", schema), web.get("/ws", session)])
    async with TestServer(app, host="127.0.0.1") as server:
        config = example("openenv/run.toml", f"tasks.0.openenv={server.make_url('')}")
        async with playing(config) as p:
            failed = (await p.play(seeded_row(config), [call("act")])).result
    assert f"did not answer as OpenEnv does: {nonsense}" in failed.reason and failed.keeps_turns


async def test_an_openenv_server_s_mcp_tools_are_offered_as_tools(tmp_path):
    with openenv_server(tmp_path, "counting:tools") as (_, url):
        async with playing(config := example("openenv/run.toml", url)) as p:
            played = await p.play(seeded_row(config), [call("double", n=4), call("double"), "8"])
    assert (played.pieces[0].text, played.observations[0]) == ("Double 4.", "8")
    assert (
        played.observations[1].startswith("Error: ") and played.result.stop_reason == "terminated"
    )
