"""Conversations that are trees: a harness's sub-agents, and an outside agent's."""

import pytest

from rollouts.types.pieces import Sampled, Stepped
from tests.agent.gateway.test_agents import agent
from tests.playing import ByContext, call, player, segments

TREE = """
from concurrent.futures import ThreadPoolExecutor
plan = ask("lead")
def work(n):
    first = ask(f"task {n}")
    return ask(f"task {n}", first, "more")
def fork(n):
    return ask("lead", plan, f"part {n}")
with ThreadPoolExecutor(8) as pool:
    found = [*pool.map(work, range(8))]
    forked = [*pool.map(fork, range(2))]
earn(int(found == [f"more{n}" for n in range(8)] and forked == ["did0", "did1"]))
"""


def tree_policy(context):
    if "part " in context:
        return "did" + context.split("part ")[1][0]
    if "task " in context:
        return ("more" if "more" in context else "first") + context.split("task ")[1][0]
    return "plan"


def sampled(pieces):
    return sum(len(each.token_ids) for each in pieces if isinstance(each, Sampled))


@pytest.mark.slow
async def test_an_agent_s_requests_run_at_once_and_each_branch_is_one_segment(tmp_path):
    async with agent(tmp_path, TREE) as p:
        whole = await p.play({}, ByContext(tree_policy), wait_s=0.5)
        assert (whole.result.reward, whole.result.turns, whole.most_at_once) == (1, 19, 8)
        lead, *workers, fork = segments(whole.pieces)
        assert len(workers) == 8 and all(each.count("assistant") == 2 for each in workers)
        assert fork.partition("part")[0] == lead.partition("part")[0]
        assert len({each.stream for each in whole.requests}) == 10
        assert len({each.seed for each in whole.requests}) == 10
        for cut in range(1, len(whole.added) - 10, 5):
            rest = await p.play({}, ByContext(tree_policy), whole.added[:cut])
            assert rest.result == whole.result and not rest.pieces[-1].note
            assert sampled([*whole.pieces[:cut], *rest.pieces]) == sampled(whole.pieces)


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "most"), [("max_turns=5", 33), ("max_tokens=20", 27)])
async def test_the_limits_hold_over_all_its_branches(tmp_path, limit, most):
    async with agent(tmp_path, TREE, f"sampling.{limit}") as p:
        played = await p.play({}, ByContext(tree_policy), wait_s=0.2)
    assert played.result.stop_reason == limit.partition("=")[0]
    assert 20 <= sampled(played.pieces) <= most
    assert sum(isinstance(each, Stepped) for each in played.pieces) == len(played.requests)


@pytest.mark.slow
async def test_turns_that_a_restart_has_lost_count_against_no_limit(tmp_path):
    code = (
        "a = ask('1'); t = str(time.time()); b = ask('1', a, t); earn(len(ask('1', a, t, b, '3')))"
    )
    async with agent(tmp_path, code, "sampling.max_turns=3", "sampling.max_tokens=9") as p:
        whole = await p.play({}, ["a", "bb", "ccc"])
        rest = await p.play({}, ["bb", "ccc"], whole.added[:5])
    assert rest.result.reward == whole.result.reward == 3


@pytest.mark.slow
async def test_lost_turns_do_not_fill_the_default_budget(tmp_path):
    code = "earn(len([ask(f'{time.time():.6f}' + 'x' * 150) for _ in range(20)]))"
    async with agent(tmp_path, code, "sampling.max_context=256") as p:
        whole = await p.play({}, "a" * 20)
        rest = await p.play({}, "a" * 20, whole.added[:38])
    assert (rest.result.stop_reason, len(rest.requests)) == ("terminated", 20)


@pytest.mark.slow
async def test_a_last_payment_counts_though_a_limit_held_several_requests(tmp_path):
    code = (
        "from concurrent.futures import ThreadPoolExecutor as P; [*P(5).map(ask, '12345')]; earn(4)"
    )
    async with agent(tmp_path, code, "sampling.max_turns=1") as p:
        assert (await p.play({}, "a", wait_s=0.5)).result.reward == 4


def lead_policy(context):
    if "Sum them" in context:
        if "tool_response" not in context:
            return call("sub_agents", tasks=["job 1", "job 2", "job 3"])
        return (
            "9"
            if "1\n2\n3" in context.replace("did ", "").replace("\n\n", "\n")
            else call("bash", command="cat $(ls)")
        )
    number = context.split("job ")[1][0]
    if "tool_response" in context:
        return f"<think>hm</think>did {number}"
    return call("bash", command=f"echo {number} >> f{number}")


async def test_a_harness_s_sub_agents_share_its_prompt_and_files_and_survive_a_crash(tmp_path):
    row, policy = {"prompt": "Sum them", "answer": 9}, ByContext(lead_policy)
    async with player(
        tmp_path, "harnesses=[{tools=['bash', 'sub_agents'], system='Be brief.'}]"
    ) as p:
        whole = await p.play(row, policy, wait_s=0.01)
        lead, *others = segments(whole.pieces)
        assert (whole.result.reward, whole.result.turns, whole.most_at_once) == (1, 9, 3)
        assert "1. did 1\n\n2. did 2\n\n3. did 3" in lead
        assert {each.partition("user")[0] for each in others} == {lead.partition("user")[0]}
        assert sum(e.thinking_tokens for e in whole.pieces if isinstance(e, Stepped)) == 3 * 17
        for cut in range(1, len(whole.added)):
            rest = await p.play(row, policy, whole.added[:cut])
            assert segments([*whole.pieces[:cut], *rest.pieces]) == [lead, *others]


async def test_a_sub_agent_starts_no_others_and_a_bad_call_starts_none(tmp_path):
    again = call("sub_agents", tasks=["x"])
    async with player(tmp_path, "harnesses=[{tools=['sub_agents']}]") as p:
        played = await p.play(
            {"prompt": "?", "answer": 1}, [call("sub_agents", tasks=[]), again, again, "no", "1"]
        )
    first, own, _, report, _ = played.observations
    assert ("from 1 to 32" in first, "cannot start others" in own, report) == (True, True, "1. no")
