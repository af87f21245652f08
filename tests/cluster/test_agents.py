"""Users' rewards, harnesses, sandboxes and agents in whole runs, with a tiny random model."""

import json
import shutil
import subprocess
from collections import Counter

import pytest
from tokenizers import Regex, decoders

from rollouts.runs import read_trajectories
from tests import tiny
from tests.agent.gateway.test_gateway import PRELUDE
from tests.playing import call
from tests.project import ROOT, Project

pytestmark = pytest.mark.slow

REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info):
    return None if ground_truth == "none" else {"score": sum(map(ord, solution_str)) % 7}
"""
AGENT = """
import os, zlib
first = ask(sys.argv[1])
time.sleep(0.3)
while sys.argv[1] == "c" and not os.path.exists(sys.argv[2]):  # so that an update carries it
    time.sleep(0.1)
second = ask(sys.argv[1], first, "More")
earn(zlib.crc32(ask("Afresh", second, "More").encode()) % 3)
"""


@pytest.fixture
def own(tmp_path, model):
    return Project(tmp_path, model)


def check_exact(project):
    """Each segment by itself gives the stored log-probabilities, and the updates come again."""
    lists = ("token_ids", "versions", "logprobs")
    rows = [
        {name: getattr(each, name)[part] for name in lists}
        for each in read_trajectories(project.run_dir)
        for part in each.segments()
    ]
    assert max(tiny.logprob_gaps(project.run_dir, rows, 1.0)) < 1e-3
    again = project.output("replay", project.run_dir, "--train", "--run-dir", project.folder / "b")
    assert "the same weights" in again.splitlines()[-2]


def test_a_table_a_reward_function_and_rewritten_contexts_are_trained_exactly(own, address):
    (own.folder / "t.csv").write_text("Question;Answer\na;1\nb;none\nc;3\n")
    (own.folder / "r.py").write_text(REWARD)
    own.write_tasks([{"id": "long", "turns": 14}])
    own.config.write_text(
        own.config.read_text().replace(
            "tasks = [", "tasks = [{ file = 't.csv', reward = 'r.py:compute_score' }, "
        )
        + "harnesses = [{ name = 'cut', context = 'truncate', max_context = 200 }, "
        "{ name = 'notes', context = 'compact', max_context = 450, summary_tokens = 8 }]"
    )
    own.run("kv.across_updates=recompute", "updates=5", address=address)
    rows = own.rows()
    ungraded = [e for e in rows if e["task_id"] == "t.csv:3" and e["outcome"] != "pending"]
    assert {(e["outcome"], e["reward"], e["in_baseline"]) for e in ungraded} == {
        ("failed", None, False)
    }
    rewritten = [e for e in rows if e["outcome"] == "trained" and len(e["segment_starts"]) > 1]
    assert {e["harness"] for e in rewritten} == {"cut", "notes"}
    assert len({(e["group_id"], e["harness"]) for e in rows}) == len({e["group_id"] for e in rows})
    check_exact(own)
    summarized = next(each for each in rewritten if each["summary_starts"])
    for way in ("--episode", "--show"):
        assert "14" in own.output("replay", own.run_dir, way, summarized["trajectory_id"])
    graded = own.output("replay", own.run_dir, "--rescore", own.folder / "r.py:compute_score")
    assert " 0 changed" in next(line for line in graded.splitlines() if line.startswith("t.csv"))


def test_an_outside_agent_is_trained_across_updates_and_a_kill(own, address):
    (own.folder / "a.py").write_text(PRELUDE + AGENT)
    own.write_tasks([{"prompt": each} for each in "abc"])
    agent = ["python", "a.py", "{prompt}", f"{own.run_dir}/checkpoints/v1"]
    source = f"tasks=[{{file='tasks.jsonl', agent={agent}, reward='agent'}}]"
    command = own.run_command(source, "kv.across_updates=recompute", address=address)
    with subprocess.Popen(command) as driver:
        own.until(driver, lambda status: status["version"] >= 1)
        driver.kill()
    own.resume(address=address)
    rows = own.rows()
    trained = [each for each in rows if each["outcome"] == "trained"]
    assert {(e["attempts"], e["turns"], len(e["segment_starts"])) for e in trained} == {(1, 3, 2)}
    assert any(len(set(each["versions"]) - {None}) > 1 for each in trained)
    check_exact(own)
    assert "3 turns" in own.output("replay", own.run_dir, "--episode", trained[0]["trajectory_id"])


def test_sub_agents_of_an_moe_model_are_trained_exactly_under_a_budget_for_thinking(own, address):
    """Its tokenizer reads a capital as a call, and a digit as the end of reasoning."""
    model = tiny.save_model(own.folder / "moe", "qwen3_moe")
    words, started = tiny.tokenizer(), call("sub_agents", tasks=["a", "b"])
    spelled = [
        decoders.Replace(Regex("[A-Z]"), started),
        decoders.Replace(Regex(r"\d"), "</think>"),
    ]
    words.backend_tokenizer.decoder = decoders.Sequence([decoders.ByteLevel(), *spelled])
    words.save_pretrained(model)
    (own.folder / "r.py").write_text(REWARD)
    own.write_tasks([{"prompt": each, "answer": 1} for each in "abc"])
    source = "tasks=[{{file='tasks.jsonl', reward='r.py:compute_score', {}}}]".format
    settings = [f"model.name={model}", "harnesses=[{tools=['sub_agents']}]", "sampling.max_turns=2"]
    own.run_dir = own.folder / "budgets"
    own.run(
        *settings,
        source("weight=1"),
        "train.kind=none",
        "eval.samples=4",
        "sampling.max_turn_tokens=40",
        address=address,
    )
    own.run_dir = own.folder / "run"
    settings += [source("tau=0.1, budget_counts='thinking'"), "effort.budgets=budgets", "updates=2"]
    own.run(*settings, "train.replay_routing=true", "kv.across_updates=recompute", address=address)
    trained = [each for each in own.rows() if each["outcome"] == "trained"]
    assert {e["reward"] == -1 for e in trained} == {True, False}
    assert all((e["reward"] == -1) == (e["thinking_tokens"] > e["budget_tokens"]) for e in trained)
    assert {each["metrics"]["replayed_share"] for each in own.status()["history"]} == {1}
    check_exact(own)
    tree = next(each for each in trained if len(each["segment_starts"]) >= 3)
    assert sorted(tree["turn_order"]) == [*range(tree["turns"])] != tree["turn_order"]
    assert "turns" in own.output("replay", own.run_dir, "--episode", tree["trajectory_id"])
    assert "turn 3" in own.output("replay", own.run_dir, "--show", tree["trajectory_id"])


def test_harnesses_are_compared_on_the_same_tasks(own, model, address):
    shutil.copytree(ROOT / "examples/tools", own.folder, dirs_exist_ok=True)
    settings = ["train.kind=none", "eval.samples=2", "sampling.max_turn_tokens=8"]
    own.run(f"model.name={model}", *settings, address=address)
    played = Counter((each["task_id"], each["harness"]) for each in own.rows())
    assert (len(played), set(played.values())) == (6, {2})
    shell, editor = json.loads(own.output("compare", own.run_dir, "--json"))["harnesses"]
    assert (shell["harness"], shell["tasks"], shell["success"], shell["failed"]) == (
        "shell",
        3,
        0,
        0,
    )
    assert shell["read_tokens"] < editor["read_tokens"]
    assert shell["seconds"] > 0
    assert "editor" in own.output("compare", own.run_dir)


def test_a_killed_run_goes_on_with_each_sandbox_s_files(own):
    """The tokenizer reads any token as the same call, so that a random model uses its tool.

    The run has its own Ray, whose workers begin with signals blocked that a sandbox must not have.
    """
    model, words = (
        tiny.save_model(own.folder / "model", max_position_embeddings=2048),
        tiny.tokenizer(),
    )
    counting = call("bash", command="sleep 0.3; echo x >> n; wc -l < n")
    words.backend_tokenizer.decoder = decoders.Replace(Regex(".+"), counting)
    words.save_pretrained(model)
    test = "[ $(wc -l < n) = 12 ] && grep 'SigBlk:.0*$' /proc/self/status"
    own.write_tasks([{"prompt": each, "test_command": test} for each in "abcd"])
    settings = [f"model.name={model}", "train.kind=none", "tasks=[{file='tasks.jsonl'}]"]
    settings += ["harnesses=[{tools=['bash']}]", "sampling={max_turn_tokens=1, max_turns=12}"]
    with subprocess.Popen(own.run_command(*settings)) as driver:
        own.until(driver, lambda status: status["sampled_tokens"] >= 12)
        driver.kill()
    assert any(0 < each["turns"] < 12 and each["outcome"] == "pending" for each in own.rows())
    own.resume()
    whole = [each for each in own.rows() if each["stop_reason"] == "max_turns"]
    assert {(each["reward"], each["attempts"]) for each in whole} == {(1, 1)}
    for each in whole:
        assert [e["content"] for e in each["messages"][2::2]] == list(map(str, range(1, 13)))
