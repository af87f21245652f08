"""Rollouts alone, and each stage of the K3 recipe, through the command line and real Ray."""

import json
import subprocess
import sys
from collections import Counter
from statistics import fmean, median

import psutil
import pytest
import torch

from rollouts.models.chat import ChatFormat
from tests import tiny
from tests.project import ROOT, Project
from tests.tiny import user

pytestmark = pytest.mark.slow

ENV = f"{ROOT}/tests/cluster/envs.py:Letters"


def sources(*entries):
    tables = ({"file": "tasks.jsonl", "env": ENV} | each for each in entries)
    keys = (", ".join(f"{key} = {json.dumps(value)}" for key, value in e.items()) for e in tables)
    return "tasks=[" + ", ".join(f"{{{each}}}" for each in keys) + "]"


def collect(project, *settings, address, code=0):
    command = project.run_command(*settings, address=address)
    return project.finish([*command[:2], "collect", *command[3:]], code)


def sampled(row):
    return [place for place, version in enumerate(row["versions"]) if version is not None]


def test_collect_plays_each_task_of_files_and_graphs_with_a_truncated_distribution(
    project, address, model
):
    tiny.save_graph(project.folder / "graph")
    both = sources({}).replace("}]", '}, {graph = "graph", count = 3, mix.types.navigate = 1}]')
    collect(project, both, "eval.samples=2", "sampling.top_k=3", address=address)
    rows, reference = project.rows(), tiny.load(model)
    assert {row["outcome"] for row in rows} == {"collected"}
    assert Counter(row["source"] for row in rows) == {"tasks.jsonl": 10, "graph": 6}
    assert set(Counter(row["group_id"] for row in rows).values()) == {2}
    for row in rows:
        logits, ids = reference(torch.tensor([row["token_ids"]])).logits[0].topk(3)
        for place in sampled(row):
            which = ids[place - 1].tolist().index(row["token_ids"][place])
            expected = logits[place - 1].log_softmax(-1)[which].item()
            assert row["logprobs"][place] == pytest.approx(expected, abs=1e-3)
    assert "nothing has changed" in project.resume().stdout


def test_budgets_come_from_collected_rollouts_and_tau_tightens_in_stages(project, address, model):
    early = Project(project.folder, model)
    early.run_dir = project.folder / "budgets"
    project.write_tasks([{"id": f"t{turns}", "turns": turns} for turns in (1, 2, 3, 5, 8)])
    long_turns = "sampling.max_turn_tokens=60"
    collect(
        early, sources({"domain": "d", "count": 4}), "eval.samples=3", long_turns, address=address
    )
    lengths = {}
    for row in early.rows():
        lengths.setdefault(row["task_id"], []).append(len(sampled(row)))
    b0 = {task: median(each) for task, each in lengths.items()}

    settings = ["effort.budgets=budgets", long_turns, "schedule.policy=sync", "updates=6"]
    assert "one of these: d" in project.run(*settings, sources({"tau": 1}), code=2).stderr
    project.run(*settings, sources({"domain": "d", "tau": [2, 0.9]}), address=address)
    rows = project.rows()
    assert len({row["task_id"] for row in rows}) == 5
    for row in rows:
        tau, task_b0 = 2 if row["trained_at"] < 3 else 0.9, b0.get(row["task_id"])
        assert row["budget_tokens"] == int(tau * (task_b0 or median(b0.values())) + 1e-9)
        assert row["raw_reward"] == pytest.approx(sum(row["turn_rewards"]))
        is_over = len(sampled(row)) > row["budget_tokens"]
        assert row["reward"] == (-1 if is_over else row["raw_reward"])
        assert row["advantage"] == pytest.approx(row["reward"] - row["baseline"])
    assert 0 < sum(row["reward"] == -1 for row in rows) < len(rows)


def test_a_cold_start_learns_from_a_solver_a_chat_file_and_a_stored_run(project, address, stored):
    (project.folder / "solver.py").write_text("async def solve(task, messages):\n    return 'abc'")
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "XYZ"}]
    (project.folder / "chats.jsonl").write_text(json.dumps({"messages": chat}))
    cold = (
        "steps = 150, batch_size = 3, learning_rate = 1e-2, chats = ['chats.jsonl'], runs = ['run']"
    )
    project.run_dir = project.folder / "cold"
    project.config.write_text(f"model.name = '{stored.run_dir}/checkpoints/v0'")
    project.write_tasks([{"id": "t", "turns": 2}])
    tasks = sources({"solver": "solver.py:solve"})
    done = project.run("updates=0", f"cold_start={{{cold}}}", tasks, address=address)
    assert "150 steps on 450 examples" in done.stdout
    learned, form = tiny.load(project.run_dir / "checkpoints/v0"), ChatFormat(tiny.tokenizer())
    for prompt, reply in {"Hi": "XYZ", "Write letters, t.": "abc"}.items():
        logprobs = tiny.plain_logprobs(learned, form.prompt(user(prompt)) + form.encode_turn(reply))
        assert logprobs[-3:].sum() > -1


def test_each_token_of_carried_work_is_scored_by_the_teacher_of_its_domain_and_effort(
    project, address, model
):
    routes = [("a", "low"), ("a", "max"), ("b", "low")]
    folders = [tiny.save_model(project.folder / f"t{n}", seed=n + 1) for n in range(3)]
    teachers = ", ".join(
        f"{{domain = '{domain}', effort = '{effort}', model = 't{number}'}}"
        for number, (domain, effort) in enumerate(routes)
    )
    project.write_tasks([{"id": f"t{turns}", "turns": turns, "reward": 0} for turns in (1, 2, 9)])
    tasks = sources(
        *({"name": f"{n}", "domain": d, "effort": e} for n, (d, e) in enumerate(routes))
    )
    settings = [tasks, f"teachers=[{teachers}]", "distill.memory_bytes=200_000", "updates=12"]

    words = tiny.tokenizer()
    words.add_tokens(["another"])
    words.save_pretrained(folders[2])
    refused = project.run(*settings, address=address, code=2).stderr
    assert "teachers[2]" in refused and "another vocabulary" in refused
    assert not project.run_dir.exists()
    tiny.tokenizer().save_pretrained(folders[2])

    project.run(*settings, address=address)
    rows, form = project.rows(), ChatFormat(words)
    trained = [row for row in rows if row["outcome"] == "trained"]
    for row in trained:
        number, first = int(row["source"]), row["messages"][0]["content"]
        prompt = form.prompt(user(f"Effort: {routes[number][1]}\n\n{first}"))
        assert row["token_ids"][: len(prompt)] == prompt
        seen = form.prompt(user(first)) + row["token_ids"][len(prompt) :]
        plain = tiny.plain_logprobs(tiny.load(folders[number]), seen).tolist()
        assert [row["teacher_logprobs"][place] for place in sampled(row)] == pytest.approx(
            [plain[place - len(row["token_ids"])] for place in sampled(row)], abs=1e-3
        )
        assert (row["baseline"], row["advantage"]) == (None, None)
    assert {row["source"] for row in trained} == {"0", "1", "2"}
    assert any(len(set(row["versions"])) > 2 for row in trained)
    # On the same tokens, since batches differ with timing by more than twelve updates gain.
    first, last = (tiny.load(project.run_dir / f"checkpoints/v{each}") for each in (0, 12))
    gains = []
    for row in trained:
        before, after = (tiny.plain_logprobs(e, row["token_ids"]).tolist() for e in (first, last))
        for place in sampled(row):
            at, taught = place - len(row["token_ids"]), row["teacher_logprobs"][place]
            gains.append((taught - before[at]) ** 2 - (taught - after[at]) ** 2)
    assert fmean(gains) > 0
    assert all(update["metrics"]["teacher_kl"] > 0 for update in project.status()["history"])
    again = project.output("replay", project.run_dir, "--train", "--run-dir", project.folder / "x")
    assert "the same weights" in again.splitlines()[-2]


def test_steps_whose_gradient_is_not_finite_are_skipped_and_five_in_a_row_end_the_run(
    project, address
):
    project.write_tasks([{"id": "huge", "turns": 1, "scale": 1e38}])
    done = project.run("updates=9", address=address, code=1)
    assert done.stdout.count("so the step was skipped") == 5 and "5 updates in a row" in done.stderr
    assert project.status()["ledger"]["trained"] == 0
    first, last = (project.run_dir / f"checkpoints/{e}/model.safetensors" for e in ("v0", "v5"))
    assert first.read_bytes() == last.read_bytes()


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "domains", ["copy", pytest.param("copy next flip", marks=pytest.mark.exhaustive)]
)
def test_the_example_goes_through_every_stage_though_it_is_killed(
    tmp_path, background, forked_workers, domains
):
    command = [sys.executable, ROOT / "examples/recipe/recipe.py", tmp_path, "--scale", "0.05"]
    command += ["--domains", *domains.split()]
    recipe = background(command, stdout=subprocess.PIPE, text=True)
    next(line for line in recipe.stdout if "version 0 on copy-high" in line)
    for process in [recipe, *recipe.children()]:
        process.kill()
    psutil.wait_procs([recipe])
    output = subprocess.check_output(command, text=True)
    assert output.count("nothing has changed") == 3 and output.count("resuming at version") == 1
    assert "KL from the teachers" in output and "of its teachers' gain" in output
