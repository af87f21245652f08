"""Users' reward functions, written as for verl, TRL and slime."""

import asyncio
import json
import re

import pytest

from rollouts.agent.env_factory import EnvFactory, RunFiles
from rollouts.agent.protocol import EpisodeSpec
from rollouts.base.errors import InputError
from rollouts.config.code_versions import read_code, reward_code
from rollouts.driver.checks import check_code
from rollouts.scheduler.events import AttemptFailed
from rollouts.types.actions import Action
from rollouts.types.tasks import Task
from tests.playing import call, player

REWARDS = """
    import asyncio, json, os, pathlib, signal, time

    SEEN = pathlib.Path(__file__).with_name("seen.json")

    def verl(data_source, solution_str, ground_truth, extra_info=None):
        SEEN.write_text(json.dumps([data_source, solution_str, ground_truth, extra_info]))
        return {"score": 0.5, "acc": True}

    def trl(completions, level, trainer_state, completion_ids, **columns):
        seen = [columns["prompts"], completions, level, len(completion_ids[0])]
        SEEN.write_text(json.dumps([*seen, trainer_state.global_step]))
        return [2]

    def passing(completions, **_):
        return [None]

    def does(solution_str, **_):
        return eval(solution_str)

    async def awaits(completions, **_):
        return [await eval(completions[0])]

    def alarm():
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        signal.alarm(1)
        try:
            time.sleep(9)
        except ZeroDivisionError:
            return 1

    def once():
        return SEEN.exists() or SEEN.touch() or os._exit(1)

    waiting = []
    async def all_of(count):
        waiting.append(1)
        while len(waiting) < count:
            await asyncio.sleep(0.01)
        return 1

    def strange(text): ...

    async def slime(args, sample, **kwargs):
        seen = [sample.prompt, sample.response, sample.label, sample.metadata, sample.status.value]
        SEEN.write_text(json.dumps(seen))
        return {"acc": args.scale * sample.response_length, "other": 1}

    async def slime_group(args, samples):
        return [len(samples)] * len(samples)
"""
CHAT = [{"role": "user", "content": "Q"}]


def using(tmp_path, *names, settings=()):
    listed = json.dumps([f"r.py:{each}" for each in names])
    return player(tmp_path, f"tasks.0.reward={listed}", *settings, r=REWARDS)


async def test_slime_s_function_gets_a_sample_and_its_args(tmp_path):
    row = {"prompt": "Q", "label": "#### 4", "metadata": '{"n": 1}'}
    settings = ["tasks.0.reward_args={scale=3, reward_key='acc'}"]
    async with using(tmp_path, "slime", settings=settings) as p:
        assert (await p.play(row, ["A"])).result.reward == 6
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert seen == ["Q", "A", "#### 4", {"n": 1}, "completed"]
    async with using(tmp_path, "slime_group") as p:
        assert await check_code(p.config, files={0: [Task("a", json.dumps(row))]}) == (0,)


async def test_verl_s_function_gets_its_four_arguments(tmp_path):
    row = {"data_source": "s", "prompt": CHAT, "reward_model": {"ground_truth": ["#### 1"]}}
    async with using(tmp_path, "verl") as p:
        assert (await p.play(row | {"extra_info": {"n": 10**30}}, ["A"])).result.reward == 0.5
    extra = {"n": 10**30, "num_turns": 2, "rollout_reward_scores": {}}
    assert json.loads((tmp_path / "seen.json").read_text()) == ["s", "A", ["#### 1"], extra]


@pytest.mark.parametrize(
    ("prompt", "completion"), [("Q", "A"), (CHAT, [{"role": "assistant", "content": "A"}])]
)
async def test_trl_s_function_gets_a_batch_in_the_prompt_s_form(tmp_path, prompt, completion):
    async with using(tmp_path, "trl") as p:
        assert (await p.play({"prompt": prompt, "Level": 7}, ["A"])).result.reward == 2
    assert json.loads((tmp_path / "seen.json").read_text()) == [[prompt], [completion], [7], 2, 3]


@pytest.mark.slow
async def test_trl_s_function_sees_tool_calls_the_same_after_a_resume(tmp_path):
    row, both = {"prompt": CHAT, "level": 1}, call("bash", command="echo a") + call("none")
    async with using(tmp_path, "trl", settings=["harnesses=[{tools=['bash']}]"]) as p:
        whole, seen = await p.play(row, [both, "A"]), (tmp_path / "seen.json").read_text()
        await p.play(row, ["A"], stored=whole.added[:3])
    assert (tmp_path / "seen.json").read_text() == seen
    assert [e["role"] for e in json.loads(seen)[1][0]] == ["assistant", "tool", "tool", "assistant"]


async def test_several_rewards_are_weighted_and_one_may_pass(tmp_path):
    weights = ["tasks.0.reward_weights=[4, 1, -0.25]"]
    async with using(tmp_path, "verl", "passing", "trl", settings=weights) as p:
        assert (await p.play({"prompt": "Q", "level": 1}, ["A"])).result.reward == 1.5


@pytest.mark.parametrize(
    ("does", "reason"),
    [
        ("None", "returned None"),
        ("float('nan')", "returned nan"),
        ("-1e999", "returned -inf"),
        ("10**400", "too large"),
        ("'1'", "returned '1'"),
        ("{'acc': 1}", "not a finite number"),
        ("1 / 0", "ZeroDivisionError"),
        ("exit(0)", "SystemExit"),
        ("os._exit(0)", "process died"),
        ("sum(range(10**18))", "longer than 2 s"),
    ],
)
async def test_no_reward_is_not_a_zero_and_the_next_one_is_graded(tmp_path, does, reason):
    async with using(tmp_path, "does", settings=["env={timeout_s=2, retries=0}"]) as p:
        bad, good = [(await p.play({"prompt": "Q"}, [each])).result for each in (does, "True")]
    assert isinstance(bad, AttemptFailed)
    assert (reason in bad.reason, bad.retryable, good.reward) == (True, False, 1)


@pytest.mark.parametrize("does", ["alarm()", "once()", "asyncio.run(all_of(1))"])
async def test_a_function_may_use_signals_fail_once_or_run_its_own_loop(tmp_path, does):
    async with using(tmp_path, "does") as p:
        assert (await p.play({"prompt": "Q"}, [does])).result.reward == 1


async def test_calls_of_an_async_function_run_at_the_same_time(tmp_path):
    async with using(tmp_path, "awaits", settings=["env={timeout_s=20, processes=1}"]) as p:
        played = await asyncio.gather(*(p.play({"prompt": "Q"}, ["all_of(9)"]) for _ in range(9)))
    assert [each.result.reward for each in played] == [1] * 9


@pytest.mark.parametrize(
    ("name", "message"), [("strange", "must take verl's"), ("gone", "has no function")]
)
async def test_a_function_that_cannot_be_called_is_refused_at_the_start(tmp_path, name, message):
    async with using(tmp_path, name) as p:
        with pytest.raises(InputError, match=rf"tasks\[0\].reward: .*{message}"):
            await check_code(p.config)


@pytest.mark.slow
async def test_verl_s_function_gets_the_whole_response_as_the_model_read_it(tmp_path):
    calling = call("bash", command="echo seen")
    async with using(tmp_path, "verl", settings=["harnesses=[{tools=['bash']}]"]) as p:
        played = await p.play({"prompt": "Q", "extra_info": {}}, [calling, "A"])
    _, response, _, extra = json.loads((tmp_path / "seen.json").read_text())
    between = played.contexts[1].removeprefix(played.contexts[0])
    assert response == re.sub(r"<\|im_(start|end)\|>", "", between) + "A"
    assert (response.startswith(calling), "seen\n" in response, extra["num_turns"]) == (
        True,
        True,
        4,
    )


async def test_trl_s_nan_passes_over_a_task_and_every_part_is_kept_by_name(tmp_path):
    listed = json.dumps(["exact", "r.py:verl", "r.py:awaits"])
    async with player(tmp_path, f"tasks.0.reward={listed}", r=REWARDS) as p:
        played = await p.play({"prompt": "Q", "answer": "x"}, ["asyncio.sleep(0, float('nan'))"])
    grading = played.pieces[-1].grading
    assert played.result.reward == 0.5
    assert grading.parts | grading.function_parts == {
        "exact": 0,
        "verl": 0.5,
        "score": 0.5,
        "acc": 1,
    }


@pytest.mark.parametrize(
    ("body", "compares"),
    [
        ("[len(e) for e in completions]", False),
        ("[1 / 0 for e in completions]", False),
        ("[len(e) - min(map(len, completions)) for e in completions]", True),
        ("[e[-15:] == statistics.mode(c[-15:] for c in completions) for e in completions]", True),
        ("[a / b for a, b in zip(map(len, completions), [1, 2, 3, 4], strict=True)]", True),
        (
            "[e.endswith('FINAL') and len(e) == min(map(len, completions)) for e in completions]",
            True,
        ),
        ("[e.endswith('FINAL') for e in completions]", False),
        ("[1 / completions.count(e) for e in completions]", True),
        ("[statistics.stdev(map(len, completion_ids))] * len(completions)", True),
        (
            "[('12' in e) / sum('12' in c or c == e for c in completions) for e in completions]",
            True,
        ),
    ],
    ids=range(10),
)
async def test_a_function_that_compares_its_batch_is_found_by_trying_it(tmp_path, body, compares):
    code = f"import statistics\ndef f(completions, completion_ids, **_): return {body}"
    async with player(tmp_path, "tasks.0.reward=r.py:f", r=code) as p:
        files = {0: [Task("a", '{"prompt": "Q", "answer": 12}')]}
        assert await check_code(p.config, files=files) == (0,) * compares


async def test_an_edit_to_a_function_or_its_neighbour_waits_for_a_resume(tmp_path):
    files = {"r": "import n\ndef f(solution_str, **_): return n.VALUE + 1", "n": "VALUE = 1"}
    async with player(tmp_path, "tasks.0.reward=r.py:f", **files) as p:
        [source], before = p.config.tasks, read_code(p.config)
        p.factory = EnvFactory(p.config, p.chat, "run", RunFiles(before))
        (tmp_path / "n.py").write_text("VALUE = 50")
        (tmp_path / "unused.py").write_text("")
        assert (await p.play({"prompt": "Q"}, ["A"])).result.reward == 2
    now, then = (reward_code(source, each) for each in (read_code(p.config), before))
    assert now.changes_since(then) == ["n.py"]


async def test_sources_with_the_same_function_share_its_processes(tmp_path):
    sources = ", ".join(["{file='t.jsonl', reward='r.py:does'}"] * 5)
    async with player(tmp_path, f"tasks=[{sources}]", r=REWARDS) as p:
        pids = set()
        for number in range(5):
            env = p.factory.env(EpisodeSpec(source=number, task=Task("a", '{"prompt": "Q"}')))
            await env.open(0)
            await env.step(Action("os.getpid()", p.chat.encode_turn("os.getpid()")))
            pids.add((await env.grade()).reward)
    assert len(pids) == 1
