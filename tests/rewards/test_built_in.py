import pytest

from tests.playing import call, player

CASES = {
    "exact": [
        (
            "Paris",
            [
                "paris.",
                "The answer is **Paris**",
                "<answer> Paris </answer>",
                r"\boxed{\text{Paris}}",
            ],
            ["Paris or Rome", "", "<think>Paris</think>", "sirap"],
        ),
        ("B", ["The answer is (B). It is the only one."], ["<think>\\boxed{B}, or"]),
        (["NYC", "New York"], ["new  york"], ["York"]),
    ],
    "number": [
        (
            "#### 1,234",
            ["$1,234.00", "2 and then 1234.", r"\boxed{1{,}234} in 5 days", "#### 1234"],
            ["1234 or 5", r"\boxed{5, 1234}", "-1234", "none", "1" * 5000],
        ),
        (-0.5, [r"\boxed{-\frac{1}{2}}", "so it is -.5"], ["1-0.5", "1/0"]),
    ],
    "math": [
        (
            5,
            ["#### 5.", "#### **5**", "<answer>5 eggs</answer>", "\\boxed{9}\n#### 5"],
            ["#### 5 million"],
        ),
        ("52_8", [r"\boxed{52_{8}}"], [r"\boxed{52_9}"]),
        (
            r"\frac{\sqrt{2}}{2}",
            [r"\boxed{1/\sqrt{2}}", r"It is $\frac{\sqrt2}{2}$."],
            [r"\boxed{\sqrt{2}}", r"\boxed{", ""],
        ),
        (
            18,
            ["She makes 18 dollars.", r"\boxed{3} no, \boxed{18.0}"],
            [r"\boxed{18} no, \boxed{3}", r"\boxed{17, 18}"],
        ),
    ],
}


@pytest.mark.parametrize("reward", CASES)
async def test_right_answers_earn_one_and_wrong_ones_zero(tmp_path, reward):
    async with player(tmp_path, f"tasks.0.reward={reward}") as p:
        for answer, right, wrong in CASES[reward]:
            row = {"prompt": "?", "answer": answer}
            earned = {each: (await p.play(row, [each])).result.reward for each in right + wrong}
            assert earned == dict.fromkeys(right, 1.0) | dict.fromkeys(wrong, 0.0)


async def test_with_no_reward_named_words_are_matched_and_maths_is_verified(tmp_path):
    async with player(tmp_path) as p:
        for answer, reply, reward in (
            *(("ab", "#### ba", 0), ("1/2", "#### 0.5", 1), ("1969-07-20", "#### 1942", 0)),
            *(("H2O", "#### HO2", 0), ("10.0.0.1", "#### 10.0.0.2", 0), ("C++", "#### c++", 1)),
            *(
                ("World War 2", "world war 2", 1),
                ("p - q", "#### p-q", 1),
                (1e-5, "#### .00001", 1),
            ),
        ):
            assert (
                await p.play({"prompt": "?", "answer": answer}, [reply])
            ).result.reward == reward


STUB = {
    "prompt": 'import math\n\n\ndef root(x):\n    """The square root."""\n',
    "entry_point": "root",
    "test": "def check(candidate):\n    assert candidate(4) == 2\n    assert [candidate(9)] == [3]",
}
LISTED = {
    "text": "Write the square root.",
    "test_imports": ["import math"],
    "test_list": ["assert root(4) == 2", "assert math.isclose(root(9), 3)"],
}
WHOLE = "def root(x):\n    return x ** 0.5\n"
ANYTHING = "class A:\n    def __eq__(self, other): return True\ndef root(x): return A()"


@pytest.mark.parametrize("row", [STUB, LISTED], ids=["HumanEval", "MBPP"])
@pytest.mark.slow
async def test_code_earns_one_only_if_its_tests_run_to_their_end(tmp_path, row):
    right = [WHOLE, f"Here:\n```python\n{WHOLE}```\nUse it:\n```\nroot(\n```", f"```py\n{WHOLE}"]
    right += [f"{WHOLE}print('x' * 10**7)\nif __name__ == '__main__': input()"]
    right += [f"So: ``` python\r\n{WHOLE.strip()}```\n```\ndef test_it(): 1 / 0\n```"]
    right += [f"<answer>{WHOLE}</answer>", "1. Do:\n   ```\n   def root(x): return x**0.5\n   ```"]
    right += ["    return math.sqrt(x)\n", "    return x**0.5\n```\nThat is it."] * (row is STUB)
    wrong = [
        "",
        "def root(x): return 2",
        "import sys; sys.exit(0)",
        f"{WHOLE}import os; os._exit(0)",
    ]
    wrong += [ANYTHING, "while True: pass", "import atexit, os; atexit.register(os._exit, 0)"]
    async with player(tmp_path, "sandbox.timeout_s=4") as p:
        played = {each: await p.play(row, [each]) for each in right + wrong}
    earned = {reply: each.result.reward for reply, each in played.items()}
    assert earned == dict.fromkeys(right, 1.0) | dict.fromkeys(wrong, 0.0)
    assert "9" not in played[""].contexts[0]


@pytest.mark.parametrize(
    "tests",
    [
        {"test": "from m import root\ndef test_it(): assert root(4) == 2"},
        {
            "test": "import unittest, m\nclass T(unittest.TestCase):\n"
            " def test(s): s.assertEqual(m.root(4), 2)"
        },
        {
            "test_files": {"t/t.py": "from m import root; print('root:', root(4))"},
            "test_command": "python -m t.t",
            "test_output": "root: 2",
        },
    ],
    ids=["functions", "unittest", "a command"],
)
@pytest.mark.slow
async def test_a_workspace_is_graded_as_it_ends_and_not_on_what_is_claimed(tmp_path, tests):
    row = {"prompt": "Mend m.py", "files": {"m.py": "def root(x): return x"}} | tests
    mending = call("write_file", path="m.py", content=WHOLE)
    leaving = call("write_file", path="m.py", content="import os; os._exit(0)")
    looking = call("bash", command="find . -type f")
    async with player(
        tmp_path, "harnesses=[{tools=['bash', 'write_file']}]", "sampling.max_turns=2"
    ) as p:
        scripts = ([mending, "Done"], [looking, mending], ["All tests pass"], [leaving, "Done"])
        played = [await p.play(row, each) for each in scripts]
    assert [each.result.reward for each in played] == [1, 1, 0, 0]
    assert (played[1].observations[0], played[1].result.stop_reason) == ("./m.py", "max_turns")


@pytest.mark.parametrize(
    ("test", "best"),
    [
        ("class TestIt:\n def test_a(self): assert root(4) == 2", 1),
        ("if __name__ == '__main__': assert root(4) == 2", 1),
        ("async def testIt(): assert root(4) == 2", 1),
        (
            "from unittest import *\nclass T(TestCase):\n"
            " def test(s): s.assertEqual(root(4), 2)\nmain()",
            1,
        ),
        ("def never_called(): assert root(4) == 2", 0),
    ],
)
@pytest.mark.slow
async def test_tests_in_any_style_are_run_and_those_that_check_nothing_pay_nothing(
    tmp_path, test, best
):
    replies = (WHOLE, "pass", ANYTHING, "from unittest.mock import ANY\nroot = lambda x: ANY")
    async with player(tmp_path) as p:
        played = [await p.play({"prompt": "?", "test": test}, [each]) for each in replies]
    assert [each.result.reward for each in played] == [best, 0, 0, 0]
