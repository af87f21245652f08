"""Rewards and tool calls, as `rollover check --replies` shows them."""

import json
import os
import signal
import subprocess
import sys

import pytest

import launch
from rollouts.models.chat import ChatFormat
from rollouts.models.loading import end_token_ids
from tests import tiny
from tests.playing import call
from tests.project import ROOT

TOOLS = '''
from enum import Enum
from typing import TypedDict
from pydantic import BaseModel

class Size(Enum):
    BIG = "big"
class Spot(TypedDict):
    x: int
class Inner(BaseModel):
    n: int
class Order(BaseModel):
    inner: Inner

def find(text: str, count: int = 1):
    """Finds it."""
    return f"FOUND {text!r} {count!r}"

def place(size: Size, spot: Spot, order: Order):
    """Places it."""
    return f"PLACED {size.name} {spot['x'] + order.inner.n}"
'''
HARNESS = "harnesses=[{tools=['tools.py:find', 'tools.py:place']}]"
WRITTEN = {
    "json": '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>',  # noqa: E501
    "bare": '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
    "numbered": "<call>{{ c.id }}<with>{{ f.arguments | tojson }}</call>",
    "xml": "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}"
    "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    "typed": '<use>\n<tool name="{{ f.name }}">\n{% for k, v in f.arguments.items() %}'
    '<value key="{{ k }}" text="{{ (v is string) | tojson }}">{{ v }}</value>\n'
    "{% endfor %}</tool>\n</use>",
}


def template(calls="json", opener=""):
    return (
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ m.tool_call_id }}{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{% set f = c.function %}"
        f"{WRITTEN[calls]}{{% endfor %}}<|im_end|>\n{{% endfor %}}<|im_start|>assistant\n{opener}"
    )


def cut(text):
    return {"text": text, "cut": True}


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    (tmp_path / "tools.py").write_text(TOOLS)
    (tmp_path / "run.toml").write_text('model.name = "./model"\n[[tasks]]\nfile = "tasks.jsonl"')

    def check(rows, scripts, *settings, template=tiny.CHATML):
        """The episodes, or the message of a refusal."""
        tiny.tokenizer(template).save_pretrained(tmp_path / "model")
        lines = [{"row": row, "replies": replies} for row, replies in scripts]
        for name, table in {"tasks.jsonl": rows, "replies.jsonl": lines}.items():
            (tmp_path / name).write_text("\n".join(map(json.dumps, table)))
        words = ["check", tmp_path / "run.toml", "--replies", tmp_path / "replies.jsonl", "--json"]
        code = launch.main([*map(str, words), *(f"--set={each}" for each in settings)])
        printed = capsys.readouterr()
        return printed.err if code == 2 else json.loads(printed.out)["episodes"]

    return check


def assert_graded(check, cases, *settings, **options):
    """Each case is an answer, replies that earn 1, and replies that earn 0."""
    rows = [{"prompt": "?", "answer": answer} for answer, _, _ in cases]
    lines = [(n, reply, int(reply in e[1])) for n, e in enumerate(cases) for reply in e[1] + e[2]]
    played = check(rows, [(n, [reply]) for n, reply, _ in lines], *settings, **options)
    pairs = zip(lines, played, strict=True)
    assert [(cases[n][0], reply) for (n, reply, right), e in pairs if e["reward"] != right] == []


def test_the_last_stated_answer_is_graded_whole(check):
    right = [r"\boxed{3}, so twice that.", r"The answer is $3$. No, twice that.", "#### 3"]
    right = [f"{each}\n\n**Final Answer:** 6" for each in right]
    right += [
        "#### 6\n\nThat is 2 rows of 3.",
        "#### Answer\n6",
        "<answer>The answer is 6.</answer>",
    ]
    right += ["Answer:\n\\[\n6\n\\]", "The answer is 6, since 2 + 4 is not 7.", "Answer: x = 6"]
    right += ["\\boxed{6}\n#### Check of step 2\nThe answer is consistent with 2 + 4."]
    right += ["Answer: She has **6** left.", r"Answer: \$6.00", r"\boxed{6 \text{ cm}}"]
    wrong = [r"Answer: 6\sqrt{2}", r"Answer: 6\pi", "Answer: 6^{10}", "Answer: 5 or 6", "#### 6!"]
    wrong += ["\\boxed{6}\nAnswer: 7", "#### 5\nIt is not 6", "Answer: 6 million", "#### 6.0000001"]
    assert_graded(check, [("6", right, wrong)])
    assert_graded(check, [("6", right, wrong)], "tasks.0.reward=number")


def test_choices_units_and_very_large_or_small_numbers_are_understood(check):
    choices = [r"\boxed{\text{C}}", "Answer: C) a plum", r"\boxed{\textbf{(C) } plum}", "C."]
    cases = [
        ("C", [*choices, r"Answer: \(C\)", r"\boxed{\mathbf{C}}"], ["Answer: C) or D)", "#### A"]),
        ("6.02e23", [r"\boxed{6.02 \times 10^{23}}", "#### 602E21"], [r"\boxed{6.03e23}"]),
        (r"9.1 \times 10^{-31}", ["Answer: 9.1e-31"], [r"\boxed{1.8 \times 10^{-30}}", "#### 0"]),
        ("2.5 hours", [r"\boxed{2.5}", "#### 5/2 hrs"], ["#### 2.5 minutes", "#### 2"]),
        ("4 (figs)", ["#### 4 figs", "#### 4"], ["#### 4 dozen"]),
        (r"\frac{1}{3}", [r"Answer: \dfrac{2}{6}", "#### 0.333333"], ["#### 0.33"]),
        (str(10**30), [r"\boxed{10^{30}}"], [f"#### {10**30 + 1}", r"\boxed{9^{9^{2}}}"]),
    ]
    assert_graded(check, cases)


def test_a_cut_reply_is_paid_only_for_an_answer_that_it_stated_and_closed(check):
    closed = [cut(r"So \boxed{12}. To check, we"), cut("Answer: 12\nTo check")]
    unclosed = [cut("Let me try 12"), cut("Answer: 12"), cut(r"\boxed{12} no, \boxed{1")]
    assert_graded(check, [("12", closed, [*unclosed, cut("<answer>12")])])


@pytest.mark.parametrize(("opener", "closer"), [("<think>\n", "</think>"), ("[THINK]", "[/THINK]")])
def test_nothing_in_reasoning_that_the_template_opened_is_an_answer_or_a_call(
    check, opener, closer
):
    draft = f"Perhaps {call('find', text='a')} or \\boxed{{12}}"
    scripts = [[draft], [cut(draft)], [f"{draft}{closer}#### 12"], [f"{draft}{closer}No."]]
    scripts += [[f"So.{closer}{call('find', text=closer)}", f"{closer}12"]]
    played = check(
        [{"prompt": "?", "answer": 12}],
        [(0, each) for each in scripts],
        HARNESS,
        template=template(opener=opener),
    )
    assert [(e["reward"], e["turns"]) for e in played] == [(0, 1), (0, 1), (1, 1), (0, 1), (1, 2)]


def xml(*parts, end="</function>\n</tool_call>"):
    return "<tool_call>\n<function=find>\n" + "".join(parts) + end


TEXT, COUNT = "<parameter=text>\n{}\n</parameter>\n", "<parameter=count>\n2\n</parameter>\n"
UNREAD = "Error: the call cannot be read"
CALLS = {
    "json": [
        (call("find", text="a", count="2"), "FOUND 'a' 2"),
        (call("find", text="a", count="many"), "cannot take that count"),
        (call("find", txt="a"), "takes these arguments: text, count (optional)"),
        (cut(call("find", text="a").removesuffix("}\n</tool_call>")), UNREAD),
        (call("place", size="big", spot={"x": "1"}, order={"inner": {"n": 2}}), "PLACED BIG 3"),
        (call("place", size="big", spot={"x": 1}, order={}), "cannot take that order"),
    ],
    "bare": [
        ('{"type": "function", "name": "find", "parameters": {"text": "a"}}', "FOUND 'a' 1"),
        ('{"type": "function", "function": {"name": "find", "arguments": {"text": "a"}}}', "FOUND"),
        ('{"parameters": {"text": "a"}, "name": "find"}', "FOUND 'a' 1"),
    ],
    "xml": [
        (xml(TEXT.format(" a\n"), COUNT), r"FOUND ' a\n' 2"),
        (xml(TEXT.format("a </parameter> b"), COUNT), "FOUND 'a </parameter> b' 2"),
        (xml("<parameter=text>\na\n", COUNT), UNREAD),
        (cut(xml(TEXT.format("a"), end="")), UNREAD),
        (cut(xml(TEXT.format("a"), end="<parameter=cou")), UNREAD),
        (xml(TEXT.format("a")).removeprefix("<tool_call>\n"), "FOUND 'a' 1"),
    ],
    "typed": [
        (
            '<use>\n<tool name="find">\n<value key="text" text="true">7</value>\n'
            '<value key="count" text="false">2</value>\n</tool>\n</use>',
            "FOUND '7' 2",
        )
    ],
}


@pytest.mark.parametrize("form", CALLS)
def test_a_call_runs_with_its_arguments_in_their_types_or_the_model_is_told(check, form):
    scripts = [(0, [reply, "12"]) for reply, _ in CALLS[form]]
    played = check([{"prompt": "?", "answer": 12}], scripts, HARNESS, template=template(form))
    for (reply, result), each in zip(CALLS[form], played, strict=True):
        assert result in each["messages"][2]["content"] and each["reward"] == 1, reply
    assert '"big"' in played[0]["context"] and "$ref" not in played[0]["context"]


def test_calls_are_numbered_through_the_episode(check):
    turns = [f'<call>functions.find:{n}<with>{{"text": "w{n}"}}</call>' for n in range(3)]
    rows = [{"prompt": "?", "answer": 12}]
    [played] = check(rows, [(0, [*turns, "12"])], HARNESS, template=template("numbered"))
    assert "functions.find:2FOUND 'w2'" in played["context"]


@pytest.mark.parametrize(
    ("more", "key"),
    [
        ({"images": [{"bytes": "..."}]}, "images"),
        ({"reward_model": {"style": "model", "ground_truth": "1"}}, "reward_model.style"),
        ({"extra_info": {"tools_kwargs": {"t": {"create_kwargs": {"a": 1}}}}}, "tools_kwargs"),
        ({"options": ["one", "two"]}, "options"),
        ({"input_output": {"inputs": [[1]], "outputs": [1], "fn_name": "f"}}, "fn_name"),
    ],
)
def test_a_part_of_a_row_that_would_go_unused_is_refused_by_name(check, more, key):
    refusal = check([{"problem": "?", "answer": "1"} | more], [])
    assert "tasks.jsonl" in refusal and key in refusal


def test_a_body_is_read_before_its_question(check):
    rows = [{"Body": "Ann has 5 figs.", "Question": "How many?", "Answer": 5.0, "images": []}]
    [played] = check(rows, [(0, ["#### 5"])])
    assert played["reward"] == 1 and "Ann has 5 figs. How many?<|im_end|>" in played["context"]


@pytest.mark.slow
def test_a_program_is_run_on_its_inputs(check):
    cases = json.dumps({"inputs": ["2\n", ["5"]], "outputs": ["4\n", "10"]})
    double = "```python\nprint(2 * int(input()))\n"
    replies = [f"{double}```", "print(4)", f"\\boxed{{{cases}}}", cut(double)]
    rows = [{"prompt": "Double it.", "reward_model": {"ground_truth": cases}}]
    assert [each["reward"] for each in check(rows, [(0, [e]) for e in replies])] == [1, 0, 0, 0]


def test_an_evaluation_may_not_repeat_what_the_model_reads_in_training(check, tmp_path):
    (tmp_path / "test.jsonl").write_text('{"question": "Two  and two?", "answer": 4, "n": 9}')
    sources = "tasks=[{file='tasks.jsonl'}, {file='test.jsonl', eval=true}]"
    rows = [{"prompt": [{"role": "user", "content": "Two and two?"}], "label": "4"}]
    assert "test.jsonl:1 is also in" in check(rows, [], sources)


ENV = """
class Env:
    def __init__(self, task): self.task, self.turn = task, 0
    def reset(self, seed=None): return "Go.", {}
    def step(self, action):
        self.turn += 1
        return "word " * self.task["words"], 1.0, self.turn == 60, False, {}
"""


def test_by_default_only_the_context_bounds_an_episode(check, tmp_path, monkeypatch):
    (tmp_path / "env.py").write_text(ENV)
    sizes, encode = [], ChatFormat._encode
    monkeypatch.setattr(
        ChatFormat,
        "_encode",
        lambda e, text, *a, **k: sizes.append(len(text)) or encode(e, text, *a, **k),
    )
    scripts = [(0, ["a" * 90] * 60), (1, ["a"] * 2), (0, ["a"])]
    rows, settings = [{"words": 1}, {"words": 6_000_000}], ["tasks.0.env=env.py:Env"]
    long, huge, short = check(rows, scripts, *settings, "sampling.max_context=100000")
    assert (long["turns"], long["stop_reason"], long["reward"]) == (60, "terminated", 60)
    assert (huge["turns"], huge["stop_reason"]) == (1, "max_context") and sum(sizes) < 200_000
    assert short["reward"] is None and "no reply left" in short["stop_reason"]


def test_a_bad_line_of_replies_is_named(check):
    rows = [{"prompt": "?", "answer": 1}]
    assert "line 2: tasks[0] has no row 1" in check(rows, [(0, ["1"]), (1, ["1"])])
    assert "line 1: Expected" in check(rows, [(0, "1")])


def test_a_base_model_gets_its_bos_and_ends_where_its_config_says(tmp_path):
    tokenizer = tiny.tokenizer(None)
    tokenizer.add_bos_token = True
    (tmp_path / "config.json").write_text('{"eos_token_id": [1, 77]}')
    chat = ChatFormat(tokenizer, end_token_ids(tmp_path))
    assert chat.prompt(tiny.user("a"))[:2] == [0, *tokenizer.encode("U", add_special_tokens=False)]
    assert chat.stop_ids == {1, 77}


def test_json_is_valid_under_an_ascii_locale(tmp_path):
    (tmp_path / "run.toml").write_text('[[tasks]]\nfile = "tasks.jsonl"')
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"prompt": "é 🙂", "answer": "é"}))
    command = [sys.executable, ROOT / "launch.py", "check", tmp_path / "run.toml", "--json"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert json.loads(printed)["sample"][0]["messages"][0]["content"] == "é 🙂"
