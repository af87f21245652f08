"""Tools that are classes, verl's, an environment's own, and those of MCP servers."""

import subprocess
import sys

import pytest

from rollouts.base.errors import InputError
from rollouts.driver.checks import check_code
from rollouts.inference.servers.process import free_port
from rollouts.types.tasks import Task
from tests.playing import call, player
from tests.project import ROOT

COUNTER = """
    import os, time

    class Counter:
        def __init__(self, task):
            self.goal, self.total = task["goal"], 0

        def add(self, amount: int):
            '''Add to the total.'''
            self.total += 1 // (amount != 0) * amount
            return f"total {self.total}", float(self.total == self.goal), self.total >= self.goal

        def clock(self) -> str:
            return str(time.time())

    class Saved(Counter):
        def snapshot(self):
            return str(self.total).encode()

        def restore(self, state):
            self.total = int(state)
"""
VERL = """
    class Submit:
        def __init__(self, config, tool_schema):
            self.bonus, self.tool_schema, self.kept = config.get("bonus", 1), tool_schema, {}

        def get_openai_tool_schema(self):
            return self.tool_schema

        async def create(self, instance_id=None, ground_truth=None, **kwargs):
            assert kwargs["create_kwargs"] == {"ground_truth": ground_truth}
            self.kept[instance_id] = [ground_truth, None]
            return instance_id, None

        async def execute(self, instance_id, parameters, **kwargs):
            self.kept[instance_id][1] = parameters["answer"]
            return "noted", -0.25, {}

        async def calc_reward(self, instance_id, **kwargs):
            return self.bonus * (self.kept[instance_id][0] == self.kept[instance_id][1])

        async def release(self, instance_id, **kwargs):
            del self.kept[instance_id]

    def score(data_source, solution_str, ground_truth, extra_info):
        return 10 * extra_info["rollout_reward_scores"]["submit"] + len(extra_info["tool_rewards"])
"""
VERL_CONFIG = """
tools:
  - class_name: tools.Submit
    config: {type: native, bonus: 2}
    tool_schema: {type: function, function: {name: submit, description: Submit.}}
"""
ENV = """
    class Shop:
        def __init__(self, task):
            self.bought = []

        def reset(self, seed):
            return "Buy two things.", {"system": "You shop.", "tools": [self.buy]}

        def buy(self, item: str):
            self.bought.append(item)
            return f"{len(self.bought)} bought"

        def step(self, action):
            return "", float(self.bought == ["a", "b"]), True, False, {}
"""
STOCK = (ROOT / "examples/mcp/stock.py").read_text()


async def resumed_anywhere(p, row, replies):
    whole = await p.play(row, replies)
    for cut in range(1, len(whole.added)):
        rest = await p.play(row, replies[cut // 2 :], whole.added[:cut])
        assert rest.result == whole.result and rest.contexts == whole.contexts[cut // 2 :]
    return whole


@pytest.mark.parametrize("kind", ["Counter", "Saved"])
async def test_a_class_sees_its_row_keeps_its_state_and_may_pay_and_end(tmp_path, kind):
    replies = [
        call("add", amount=2),
        call("add", amount=0),
        call("add", amount=3) + call("add", amount=1),
    ]
    settings = f"harnesses=[{{tools=['tools.py:{kind}']}}]", "tasks.0.reward=tools"
    async with player(tmp_path, *settings, tools=COUNTER) as p:
        whole = await resumed_anywhere(p, {"prompt": "?", "goal": 5}, replies)
    first, second, last = whole.observations
    assert (first, last) == ("total 2", "total 5\nThe episode is over.")
    assert second.startswith("Error: ZeroDivisionError")
    assert (whole.result.reward, whole.result.stop_reason) == (1, "terminated")


@pytest.mark.parametrize(("kind", "says_so"), [("Counter", True), ("Saved", False)])
async def test_a_class_that_cannot_be_rebuilt_exactly_goes_on_and_says_so(tmp_path, kind, says_so):
    row, replies = {"prompt": "?", "goal": 1, "answer": 7}, [call("clock"), call("add", amount=1)]
    async with player(tmp_path, f"harnesses=[{{tools=['tools.py:{kind}']}}]", tools=COUNTER) as p:
        rest = await p.play(row, replies[1:], (await p.play(row, replies)).added[:3])
    assert (rest.result.reward, "observation 1 differed" in rest.pieces[-1].note) == (1, says_so)


@pytest.mark.parametrize(("reward", "earned"), [("tools", 1.5), ("tools.py:score", 22)])
async def test_verl_s_tools_get_their_row_s_arguments_and_give_their_rewards(
    tmp_path, reward, earned
):
    (tmp_path / "tools.yaml").write_text(VERL_CONFIG)
    given = {"submit": {"create_kwargs": {"ground_truth": "7", "unset": None}}}
    row = {"prompt": "?", "extra_info": {"tools_kwargs": given}}
    settings = "harnesses=[{tools=['tools.yaml']}]", f"tasks.0.reward={reward}"
    async with player(tmp_path, *settings, tools=VERL) as p:
        replies = [call("submit", answer="6"), call("submit", answer="7"), "done"]
        assert (await resumed_anywhere(p, row, replies)).result.reward == earned


@pytest.mark.parametrize(
    ("tool", "message"),
    [("verl.py:Submit", "Submit has no schema"), ("tools.py:Counter", "KeyError")],
)
async def test_check_finds_a_class_that_could_never_work(tmp_path, tool, message):
    async with player(tmp_path, f"harnesses=[{{tools=['{tool}']}}]", verl=VERL, tools=COUNTER) as p:
        with pytest.raises(InputError, match=f"harnesses.0..tools: .*{message}"):
            await check_code(p.config, files={0: [Task("a", '{"prompt": "?"}')]})


async def test_an_environment_gives_its_own_system_prompt_and_tools(tmp_path):
    async with player(tmp_path, "tasks.0.env=shop.py:Shop", shop=ENV) as p:
        whole = await resumed_anywhere(
            p, {}, [call("buy", item="a"), call("buy", item="b"), "done"]
        )
    assert (whole.observations[1], whole.result.reward) == ("2 bought", 1)
    assert (
        whole.contexts[0].startswith("<|im_start|>system\nYou shop.")
        and '"buy"' in whole.contexts[0]
    )


@pytest.mark.parametrize(
    ("function", "shown"),
    [
        ({"name": "f", "parameters": {"properties": {"any": True, "none": False}}}, '{"any": {}}'),
        ({"name": "f", "description": "a\ud800"}, '"a?"'),
        ({"name": "f", "parameters": {"properties": 1}}, "$.parameters.properties"),
        ({"name": None}, "$.name"),
    ],
)
async def test_an_environment_s_odd_schema_is_shown_or_fails_the_attempt(tmp_path, function, shown):
    shop = ENV.replace("[self.buy]", ascii([{"function": function}])).replace("buy(", "call_tool(")
    async with player(tmp_path, "tasks.0.env=shop.py:Shop", shop=shop) as p:
        played = await p.play({}, ["done"])
    assert shown in (played.result.reason if "$" in shown else played.contexts[0])


@pytest.mark.slow
async def test_a_shared_mcp_session_outlives_one_call_s_timeout(tmp_path):
    slow = STOCK.replace(
        "stock[item] -= count", "import time; time.sleep(30 * (count == 9)); stock[item] -= count"
    )
    settings = "harnesses=[{mcp=[{command='python stock.py', shared=true}]}]", "env.timeout_s=8"
    async with player(tmp_path, *settings, stock=slow) as p:
        played = [
            await p.play({"prompt": "?", "answer": 1}, [call("take", item="nuts", count=n), "1"])
            for n in (5, 9, 5)
        ]
    assert "gave no answer" in played[1].result.reason and played[2].observations[0] == "7"


@pytest.mark.slow
async def test_each_episode_has_its_own_mcp_server_and_a_resumed_one_says_that_it_is_new(tmp_path):
    row = {"prompt": "?", "answer": 7}
    replies = [call("take", item="nuts", count=5)] * 2 + [call("take", item=3), "7"]
    async with player(tmp_path, "harnesses=[{mcp=['python stock.py']}]", stock=STOCK) as p:
        whole, other = await p.play(row, replies), await p.play(row, replies)
        rest = await p.play(row, replies[1:], whole.added[:3])
    assert whole.observations[:2] == other.observations[:2] == ["12", "7"]
    assert whole.observations[2].startswith("Error: ") and whole.result.reward == 1
    assert "stock.py has a new session" in rest.pieces[1].note


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("time.sleep(99)", "gave no answer in 8 s"),
        ("os._exit(1)", "Connection closed"),
    ],
)
async def test_an_mcp_server_that_hangs_or_dies_fails_only_the_attempt(tmp_path, fault, reason):
    broken = STOCK.replace("stock[item] -= count", f"import os, time; count and {fault}")
    settings = "harnesses=[{mcp=[{command='python', args=['stock.py']}]}]", "env.timeout_s=8"
    async with player(tmp_path, *settings, stock=broken) as p:
        result = (await p.play({"prompt": "?"}, [call("take", item="nuts", count=1)])).result
        assert reason in result.reason and result.keeps_turns
        again = await p.play({"prompt": "?", "answer": 1}, [call("take", item="nuts"), "1"])
    assert again.observations[0] == "17"


@pytest.mark.slow
async def test_an_mcp_server_that_answers_nonsense_fails_the_attempt(tmp_path):
    babbler = """
        import json, sys
        for line in sys.stdin:
            reply = {"jsonrpc": "2.0", "id": json.loads(line).get("id"), "result": {"a": 1}}
            print(json.dumps(reply), flush=True)
    """
    async with player(tmp_path, "harnesses=[{mcp=['python stock.py']}]", stock=babbler) as p:
        result = (await p.play({"prompt": "?"}, ["1"])).result
    assert "stock.py failed: ValidationError" in result.reason


@pytest.mark.slow
async def test_an_mcp_server_is_reached_over_http_and_check_names_one_that_is_not_there(tmp_path):
    port = free_port()
    served = STOCK.replace("run()", f"run('streamable-http', host='127.0.0.1', port={port})")
    async with player(tmp_path, f"harnesses=[{{mcp=['http://127.0.0.1:{port}/mcp']}}]") as p:
        with pytest.raises(InputError, match=r"the MCP server http.* failed"):
            await check_code(p.config)
        with subprocess.Popen([sys.executable, "-c", served], stderr=subprocess.PIPE) as server:
            try:
                next(line for line in server.stderr if b"Uvicorn running" in line)
                played = await p.play(
                    {"prompt": "?", "answer": 1}, [call("take", item="bolts"), "1"]
                )
            finally:
                server.kill()
    assert played.observations[0] == "41"
