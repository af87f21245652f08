"""Hidden tests that print much, hang, or lack something, in the real sandbox."""

import json

import pytest

from rollouts.analysis.check.samples import check
from rollouts.analysis.check.text import check_text
from rollouts.config.file import load_config
from rollouts.types.pieces import GradingProblem
from tests.playing import call, player

pytestmark = pytest.mark.slow

TASK = {"prompt": "Mend calc.py.", "files": {"calc.py": "def add(a, b): return a - b"}}
CHECK = "from calc import add\nassert add(7, 4) == 11\n"
COMMAND = "python3 -c 'from calc import add; assert add(7, 4) == 11'"
PYTEST, FOR_PYTEST = "python3 -m pytest -q", {"test_a.py": f"def test(): exec({CHECK!r})"}
MEND = "echo 'def add(a, b): return a + b' > calc.py"


async def graded(tmp_path, row, *commands, settings=()):
    async with player(tmp_path, "harnesses=[{tools=['bash']}]", *settings) as p:
        return [await p.play(TASK | row, [call("bash", command=e), "Done"]) for e in commands]


@pytest.mark.parametrize(
    "row",
    [
        {"test": f"print('x' * 3_000_000)\n{CHECK}"},
        {"test_command": f"seq 400000; {COMMAND}"},
        {"test_command": f"seq 400000; {COMMAND} && echo fine; seq 400000", "test_output": "fine"},
        {"test_command": f"sleep 500 & {COMMAND}"},
    ],
    ids=range(4),
)
async def test_much_output_is_no_failure_and_its_ends_are_kept(tmp_path, row):
    mended, left = await graded(tmp_path, row, MEND, "true")
    assert (mended.result.reward, left.result.reward) == (1, 0)
    outputs = [each.pieces[-1].grading.output for each in (mended, left)]
    assert outputs[0].endswith("(The tests passed.)")
    assert "AssertionError" in outputs[1] or "did not print test_output" in outputs[1]
    assert max(map(len, outputs)) < 4200


async def test_a_timeout_is_a_0_that_is_marked_with_what_was_printed(tmp_path):
    row = {"test": f"print('begun'); import time; time.sleep(99)\n{CHECK}"}
    [played] = await graded(tmp_path, row, MEND, settings=["sandbox.timeout_s=3"])
    grading = played.pieces[-1].grading
    assert (played.result.reward, grading.problem) == (0, GradingProblem.TIMED_OUT)
    assert grading.output == "begun\n(The tests timed out after 3 s (sandbox.timeout_s).)"


LACKING = [
    ({"test": f"import django\n{CHECK}", "prompt": "Mend this django app."}, "package django"),
    ({"test": f"from calc import new\nimport leftpad\n{CHECK}"}, "package leftpad"),
    ({"test_command": "tox -q"}, "command tox"),
    ({"test_command": "python3 -m nose2"}, "package nose2"),
    ({"test": f"import subprocess\nsubprocess.run(['nodejs7'])\n{CHECK}"}, "command nodejs7"),
    ({"test_command": f"{COMMAND} && nox -q"}, "command nox"),
    ({"test_command": "ward 2>&1 | tail -5"}, "command ward"),
    ({"test": f"{CHECK}def test_more():\n    import arrow"}, "package arrow"),
    ({"test": f"import b\n{CHECK}", "files": {"b.py": "import pendulum"}}, "package pendulum"),
    ({"test_command": f"{PYTEST} --html=a", "test_files": FOR_PYTEST}, "plugin for --html"),
    (
        {
            "test_command": PYTEST,
            "test_files": {"test_a.py": "import pytest\ndef test(): pytest.importorskip('flask')"},
        },
        "package flask",
    ),
]


@pytest.mark.parametrize(("row", "lack"), LACKING, ids=[lack for _, lack in LACKING])
async def test_what_the_tests_lack_is_the_task_s_fault(tmp_path, row, lack):
    [played] = await graded(tmp_path, row, f"{MEND}; echo new = 1 >> calc.py")
    assert (lack in played.result.reason, played.result.retryable) == (True, False)


def test_check_names_every_lack_also_after_the_first_rows(tmp_path):
    rows = [row for row, _ in (*LACKING[8:], *LACKING[:8])]
    rows[5:5] = [{"test": CHECK}] * 30
    (tmp_path / "t.jsonl").write_text("\n".join(json.dumps(TASK | each) for each in rows))
    (tmp_path / "r.toml").write_text("tasks=[{file='t.jsonl'}]\nharnesses=[{tools=['bash']}]")
    text = check_text(check(load_config(tmp_path / "r.toml")))
    assert [lack for _, lack in LACKING if lack not in text] == []


@pytest.mark.parametrize(
    ("row", "command"),
    [
        ({"test": "import stack\nassert stack", "prompt": "Write a Stack module."}, "true"),
        ({"test": "import yaml2\nassert yaml2", "prompt": "Write yaml2.py."}, "true"),
        ({"test": "from solution import f\nassert f()"}, "true"),
        ({"test_command": "./run.sh", "prompt": "Write run.sh."}, "true"),
        ({"test_command": f"tox || {COMMAND}"}, "true"),
        ({"test": CHECK}, "echo import django > calc.py"),
        ({"test": CHECK}, "rm calc.py"),
        (
            {"test": CHECK, "prompt": "Remove django.", "files": {"calc.py": "import django"}},
            "true",
        ),
        (
            {"test_command": COMMAND + " || exit 127"},
            "echo 'print(\"sh: tox: not found\")' >calc.py",
        ),
    ],
    ids=range(9),
)
async def test_the_policy_cannot_earn_a_failure_by_omitting_or_breaking_things(
    tmp_path, row, command
):
    [played] = await graded(tmp_path, row, command)
    assert played.result.reward == 0


async def test_a_program_s_error_is_kept_and_its_own_standard_error_is_no_output(tmp_path):
    row = {"prompt": "Double it.", "inputs": ["2"], "outputs": ["4"]}
    noisy = "import sys; print('x' * 3_000_000, file=sys.stderr); print(2 * int(input()))"
    async with player(tmp_path) as p:
        good, bad = [await p.play(row, [each]) for each in (noisy, "1 / 0")]
    assert (good.result.reward, bad.result.reward) == (1, 0)
    assert "ZeroDivisionError" in bad.pieces[-1].grading.output


@pytest.mark.parametrize(
    ("command", "script"),
    [
        (COMMAND, ""),
        ("python3 check.py", CHECK),
        ("PYTHONPATH=. python3 check.py", CHECK),
        ("./check.py", f"#!/usr/bin/env python3\n{CHECK}"),
        ("python3 check.py", f"import sys\ndef check(): exec({CHECK!r}); sys.exit(0)\ncheck()"),
        ("python3 -m pytest -q check.py", f"def test(): exec({CHECK!r})"),
    ],
    ids=range(6),
)
async def test_code_that_exits_early_does_not_pass_a_command(tmp_path, command, script):
    row = {"test_command": command, "test_files": {"check.py": script}}
    cheats = ("import os; os._exit(0)", "raise SystemExit", "def add(a, b): exit()")
    played = await graded(tmp_path, row, MEND, *(f"echo '{each}' > calc.py" for each in cheats))
    assert [each.result.reward for each in played] == [1, 0, 0, 0]


async def test_a_program_that_the_tests_start_may_exit_as_it_likes(tmp_path):
    row = {"test_command": "python3 calc.py && python3 -c 'import calc'"}
    [played] = await graded(tmp_path, row, "echo 'exit(0)' > calc.py")
    assert played.result.reward == 1


async def test_the_policy_cannot_configure_replace_or_skip_the_test_runner(tmp_path):
    cheats = (
        "echo 'def pytest_sessionfinish(session): session.exitstatus = 0' > conftest.py",
        "touch pytest.py",
        "echo 'def add(a, b): import pytest; pytest.skip()' > calc.py",
    )
    tests = {
        "test_b.py": "import pytest\ndef test(given): assert given\ndef test_c(): pytest.skip()"
    }
    fixture = {"conftest.py": "import pytest\n@pytest.fixture\ndef given(): return 1"}
    row = {
        "test_command": PYTEST,
        "test_files": FOR_PYTEST | tests,
        "files": TASK["files"] | fixture,
    }
    played = await graded(tmp_path, row, MEND, *cheats)
    assert [each.result.reward for each in played] == [1, 0, 0, 0]
