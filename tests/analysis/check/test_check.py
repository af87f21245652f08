"""`rollover check`, through the command line."""

import json
import subprocess
import sys

import pytest

from tests.project import ROOT

WITHOUT_MODELS = (
    "import sys, launch; code = launch.main(); "
    "assert not {'torch', 'ray', 'transformers', 'numpy'} & set(sys.modules); sys.exit(code)"
)


def check(config, *words, **options):
    command = [sys.executable, "-c", WITHOUT_MODELS, "check", config, *words]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, **options)


@pytest.mark.parametrize(("example", "tasks"), [("guess", 10), ("tools", 3), ("outside_agent", 5)])
@pytest.mark.slow
def test_the_examples_pass_with_no_model_and_no_ray(example, tasks):
    done = check(f"examples/{example}/run.toml", "--json")
    checked = json.loads(done.stdout)
    assert (done.returncode, checked["tasks"], len(checked["sample"])) == (0, tasks, min(5, tasks))
    assert all(each["messages"][-1]["role"] == "user" for each in checked["sample"])


@pytest.fixture
def config(tmp_path):
    (tmp_path / "t.csv").write_text("Question;Answer\nTwo?;Well. #### 2\n")
    (tmp_path / "r.py").write_text(
        "print('loading')\ndef f(solution_str, extra_info): return extra_info['gone']\n"
        "def g(solution_str): print('grading'); return 0.5\n"
        "def bare(solution_str, ground_truth): return float(solution_str == ground_truth)\n"
        "def tagged(solution_str): return float(solution_str == '<answer>2</answer>')\n"
        "def never(solution_str): return 0"
    )
    (tmp_path / "run.toml").write_text("tasks = [{ file = 't.csv' }]")
    return tmp_path / "run.toml"


def test_a_task_s_own_answer_is_graded_and_only_json_is_printed(config):
    assert "rewards    1," in check(config).stdout
    [task] = json.loads(check(config, "--json", "--set", "tasks.0.reward=r.py:g").stdout)["sample"]
    assert task["messages"] == [{"role": "user", "content": "Two?"}]
    assert (task["answer"], task["reference_reward"]) == ("2", 0.5)


@pytest.mark.parametrize(("name", "reply"), [("bare", "2"), ("tagged", "<answer>2</answer>")])
def test_a_function_gets_the_answer_in_the_form_that_it_reads(config, name, reply):
    done = check(config, "--json", "--set", f"tasks.0.reward=r.py:{name}")
    [task] = json.loads(done.stdout)["sample"]
    assert (task["reference_reply"], task["reference_reward"]) == (reply, 1)


def test_a_reply_that_earns_nothing_is_shown(config):
    printed = check(config, "--set", "tasks.0.reward=r.py:never").stdout
    assert r"earns nothing, as in '\\boxed{2}\n#### 2'" in printed


def test_rows_with_no_answer_are_counted_and_the_function_is_still_tried(config):
    rows = [{"prompt": "a", "answer": "4"}] * 5 + [{"prompt": "a", "anwser": "4"}]
    config.with_name("t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    done = check(config, "--set", "tasks=[{file='t.jsonl', reward='r.py:g'}]")
    assert "in 1 of 6 rows, such as t.jsonl:6 (its keys: prompt, anwser)" in done.stdout

    config.with_name("t.jsonl").write_text(json.dumps(rows[-1]))
    done = check(config, "--set", "tasks=[{file='t.jsonl', reward='r.py:f'}]")
    assert done.returncode == 2
    assert "KeyError" in done.stderr and "for the reply 'I do not know.'" in done.stderr
    assert "No answer was found in the row (its keys: prompt, anwser)" in done.stderr


@pytest.mark.slow
def test_tests_that_nothing_passes_or_that_anything_does_are_pointed_out(config):
    config.with_name("t.csv").write_text("prompt,test,code\na,assert 1,pass\nb,assert 0,pass")
    printed = check(config).stdout
    assert "t.csv:2: its tests pass when nothing" in printed
    assert "t.csv:3: its own answer earns nothing" in printed


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("tasks.0.reward=r.py:f", "on task t.csv:2: no reward: the function raised KeyError"),
        ("tasks.0.reward=tests", "t.csv, line 2: has no tests"),
        ("tasks.0.agent=['nonesuch']", "there is no program nonesuch"),
        ("tasks.0.agent=['python', 'gone.py']", "there is no file"),
        ("harnesses=[{tools=['r.py:h']}]", "has no function h"),
        ("harnesses=[{tools=['bash']}]", "apt install bubblewrap"),
        ("tasks=[{graph='gone'}]", "gone"),
        ("model.name=./gone", "gone has no config.json"),
        ("teachers=[{domain='t.csv', model='./gone'}]", "teachers[0].model: "),
    ],
)
def test_a_problem_is_found_and_named(config, setting, message):
    done = check(config, "--set", setting, env={"PATH": "/nowhere"})
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
