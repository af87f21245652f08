import csv
import datetime
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollouts.base import row_limits as limits
from rollouts.base.errors import InputError
from rollouts.config.file import config_of
from rollouts.config.schema import Config
from rollouts.tasks.files import reader
from rollouts.tasks.loading import read_task_files
from rollouts.tasks.rows import problem_in
from rollouts.tasks.task_file import TaskFile, read_tasks

ROWS = [{"id": "a", "q": "é\u2028"}, {"id": 7, "big": 10**30}, {"nested": {"x": None}}]
TEXT = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
PAIRS = [('Say "é", twice;\nplease', "1,234"), ("Two?", "007")]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tasks.jsonl"


def table(rows=PAIRS, header=("question", "answer"), delimiter=","):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([header, *rows])
    return text.getvalue()


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), data := io.BytesIO())
    return data.getvalue()


def problems(folder, name, data, **settings):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    source = config_of({"tasks": [{"file": str(folder / name), **settings}]}).tasks[0]
    return [problem_in(source, each) for each in read_task_files(Config(tasks=(source,)))[0]]


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.rstrip().encode(),
        (TEXT + " \n\n").encode(),
        gzip.compress(TEXT.encode("utf-16")),
    ],
    ids=range(8),
)
def test_rows_come_back_as_they_went_in_however_the_file_was_saved(path, data):
    path.write_bytes(data)
    tasks = read_tasks(path)
    assert [json.loads(task.row) for task in tasks] == ROWS
    assert [task.id for task in tasks] == ["a", "7", "tasks.jsonl:3"]


RECORDS = [{"question": question, "answer": answer} for question, answer in PAIRS]
SAVED = {
    "array.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": [1], "data": RECORDS, "n": 2}),
    "pretty.jsonl": "\n".join(json.dumps(each, indent=1) for each in RECORDS),
    "plain.parquet": parquet(RECORDS),
    "plain.csv": table(),
    "packed.CSV.gz": gzip.compress(table().encode("utf-8-sig")),
    "semicolons.csv": table(delimiter=";"),
    "spaced.csv": 'question, answer\n"Say ""é"", twice;\nplease", "1,234"\nTwo?, 007',
    "declared.csv": "sep=;\r\n" + table(delimiter=";"),
    "unicode.txt": table(delimiter="\t").encode("utf-16"),
    "plain.tsv": table(delimiter="\t"),
    "titled.csv": "My questions, week 3\n\n" + table(),
    "padded.csv": "Questions;;\n;;\n"
    + table([(*e, "") for e in PAIRS], ("Question ", "ANSWER", ""), ";"),
    "blanks.csv": table([(), PAIRS[0], ("", " "), PAIRS[1], ()]),
    "indexed.csv": table([(n, *e) for n, e in enumerate(PAIRS)], ("", "question", "answer")),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_tasks(tmp_path, name):
    read = problems(tmp_path, name, SAVED[name], reward="exact")
    assert [(each.messages[0].content, each.answer) for each in read] == PAIRS


CELLS = st.text(st.sampled_from('ab ,;\t|"\n'), min_size=1).filter(str.strip)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1), st.sampled_from(",;\t"), st.booleans())
def test_any_cells_come_back_whatever_the_header_is_called(tmp_path_factory, rows, mark, titled):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text("Title\n" * titled + table(rows, ("x", "y"), mark))
    assert [tuple(json.loads(each.row).values()) for each in read_tasks(path)] == rows


CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Q"}]


@pytest.mark.parametrize(
    ("row", "settings", "roles", "answer"),
    [
        ({"prompt": CHAT, "reward_model": {"ground_truth": "1,000"}}, {}, 2, "1,000"),
        ({"input": "Q", "label": 4}, {}, 1, 4),
        ({"Prompt": CHAT, "Ground Truth": "x"}, {}, 2, "x"),
        ({"question": "Q", "answer": "So 3.\n#### -1,234"}, {}, 1, "-1234"),
        (
            {"problem": "Q", "solution": r"$\boxed{1}$, or $\boxed{\frac{a}{\}}}$."},
            {},
            1,
            r"\frac{a}{\}}",
        ),
        ({"problem": "Q", "solution": r"\boxed{1}", "answer": "2"}, {}, 1, "2"),
        ({"q": "Q", "m": {"a": 0}}, {"prompt_key": "q", "answer_key": "m.a"}, 1, 0),
        ({"prompt": "Q", "system": "S"}, {"reward": "r.py:f"}, 2, None),
        ({"prompt": json.dumps(CHAT), "reward_model": '{"ground_truth": 1}'}, {}, 2, 1),
        ({"prompt": "Q", "test": "assert 1", "label": "#### 1"}, {"reward": "r.py:f"}, 1, "#### 1"),
    ],
    ids=[
        "verl",
        "slime",
        "TRL",
        "GSM8K",
        "MATH",
        "both",
        "own keys",
        "no answer",
        "packed",
        "as it is",
    ],
)
@pytest.mark.parametrize("name", ["t.jsonl", "t.parquet"])
def test_the_shapes_that_users_have_load_as_they_are(tmp_path, name, row, settings, roles, answer):
    data = parquet([row]) if name == "t.parquet" else json.dumps(row)
    [problem] = problems(tmp_path, name, data, **settings)
    assert (problem.messages[-1].content, len(problem.messages), problem.answer) == (
        "Q",
        roles,
        answer,
    )


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_messages_and_objects_in_cells_are_read_back(tmp_path, write):
    data = table([(write(CHAT), write({"ground_truth": "5"}))], ("prompt", "reward_model"))
    [problem] = problems(tmp_path, "t.csv", data)
    assert ([each.as_dict() for each in problem.messages], problem.answer) == (CHAT, "5")


def test_a_row_of_one_column_is_never_taken_for_a_header(tmp_path):
    (path := tmp_path / "t.csv").write_text("word\napple\nice cream; vanilla\nsalt; pepper")
    assert len(read_tasks(path)) == 3
    path.write_text("numbers\n1,2\n3,4")
    with pytest.raises(InputError, match="line 2: has 2 cells"):
        read_tasks(path)


def test_what_json_has_no_type_for_becomes_text(tmp_path):
    (path := tmp_path / "t.parquet").write_bytes(
        parquet([{"b": b"\xff", "d": datetime.date(2020, 1, 2)}])
    )
    assert json.loads(read_tasks(path)[0].row) == {"b": "/w==", "d": "2020-01-02"}


def test_an_id_that_two_rows_share_names_neither(path):
    path.write_text('{"id": 1, "ID": 2}\n\n{"id": 1}\n{"task_id": "x"} {} {}')
    names = ["tasks.jsonl:1", "tasks.jsonl:3", "x", "tasks.jsonl#4", "tasks.jsonl#5"]
    assert [task.id for task in read_tasks(path)] == names


GOOD = '{"prompt": "p", "answer": 1}\n'
REFUSED = [
    ("t.jsonl", GOOD + '{"a": }\n', "t.jsonl, line 2, column 7"),
    ("t.jsonl", GOOD + '{"a": 1\n' + GOOD, "t.jsonl, line 2, in the row that begins there"),
    ("t.jsonl", GOOD + "[1]\n", "line 2: is a JSON list"),
    ("t.json", f"[\n{GOOD}, 3]", "line 3: is a JSON int"),
    ("t.json", f"[{GOOD}", "Expecting ','"),
    ("t.json", f"[{GOOD}]{GOOD}", "more follows the array"),
    ("t.jsonl", b'{}\n{"a": "\xe9"}\n', "line 2: is not UTF-8"),
    ("t.jsonl", "[" * 100_000, "nested too deeply"),
    ("t.jsonl", '{"a":' * 101 + "1" + "}" * 101, "limit is 100 levels"),
    ("t.jsonl", "\n", "holds no tasks"),
    ("t.csv", "", "holds no tasks"),
    ("t.jsonl", GOOD + '{"q": 1}', r"line 2: has no prompt.*its keys: q\). Set prompt_key"),
    ("t.csv", "question,text,answer\n,a passage,1", "line 2: has no prompt, or an empty one"),
    ("t.jsonl", GOOD + '{"prompt": "p", "answer": ""}', "line 2: has no answer"),
    ("t.jsonl", '{"prompt": "p", "answer": NaN}', "has no answer"),
    ("t.jsonl", '{"instruction": "a", "input": "b"}', "Say which is the prompt"),
    ("t.jsonl", '{"prompt": "p", "answer": 1, "label": 2}', "Say which is the answer"),
    ("t.jsonl", '{"prompt": "p", "answer": 1, "Answer": 2}', "several keys that spell answer"),
    (
        "t.jsonl",
        '{"prompt": [{"role": "assistant", "content": "a"}]}',
        "does not end with a user's",
    ),
    ("t.jsonl", '{"prompt": [{"role": "user", "content": [{"image": 1}]}]}', "is not text"),
    ("t.jsonl", '{"text": "p", "test_list": ["assert ("]}', "not valid Python"),
    ("t.jsonl", '{"prompt": "p", "files": {"../a": ""}}', "bad path in files"),
    ("t.jsonl", '{"prompt": "p", "test_command": "true"}', 'a tool such as "bash"'),
    ("t.csv", "question,answer\na,1\nb,c,2\n", "line 3: has 3 cells"),
    ("t.csv", 'question,answer\na,1\n"b,2\nc,3\n', "line 3: cannot be read"),
    ("t.csv", "question,answer,answer\na,1,2\n", "'answer' twice"),
    ("t.csv", "say,kind,label\na,code,1\nb,text,2\nc,code,3", "line 2: has no prompt"),
    ("t.jsonl", '{"question": "q", "choices": ["a"], "answer": 0}', "has choices, which the model"),
    ("t.jsonl", '{"prompt": "p", "test": "def check(c): assert c()"}', "no entry_point"),
    ("t.csv", "question,answer\na,1\nTotal,1\n", "line 3: is a row of totals"),
    ("t.csv", table() + table(), "line 5: repeats the header"),
    ("t.csv", "question;answer\na;3,5\n", "line 2: .* may have a decimal comma"),
    ("t.parquet", parquet([{"prompt": "p", "answer": "1"}, {}]), "row 2: has no prompt"),
    ("t.parquet", parquet(RECORDS)[:-9], "cannot be read as Parquet"),
    ("t.jsonl.gz", gzip.compress(GOOD.encode())[:-9], "damaged gzip"),
    ("t.xlsx", b"PK\x03\x04", "a workbook"),
]


@pytest.mark.parametrize(("name", "data", "message"), REFUSED, ids=[each[2] for each in REFUSED])
def test_a_bad_row_is_named_with_its_cause(tmp_path, name, data, message):
    with pytest.raises(InputError, match=message):
        problems(tmp_path, name, data)


@pytest.mark.parametrize(
    "data", [GOOD.encode() * 99, gzip.compress(GOOD.encode() * 99)], ids=["plain", "packed"]
)
def test_a_file_or_a_row_past_its_limit_is_refused(tmp_path, monkeypatch, data):
    monkeypatch.setattr(limits, "MAX_ROW_CHARS", 9)
    with pytest.raises(InputError, match="line 1: is too long"):
        problems(tmp_path, "t.jsonl", data)
    monkeypatch.setattr(reader, "MAX_FILE_BYTES", 999)
    with pytest.raises(InputError, match="Split it"):
        problems(tmp_path, "t.jsonl", data)


def test_each_pass_has_every_task_in_a_new_order_that_the_seed_decides(path):
    path.write_text("{}\n" * 20)
    drawn = [TaskFile(read_tasks(path), seed=0).task(index).id for index in range(40)]
    assert len(set(drawn[:20])) == len(set(drawn[20:])) == 20
    assert drawn[:20] != drawn[20:]
    assert drawn != [TaskFile(read_tasks(path), seed=1).task(index).id for index in range(40)]


def test_a_pattern_reads_every_file_that_it_matches_and_a_real_name_is_no_pattern(tmp_path):
    folder = tmp_path / "data[1]"
    for name in ("a/part.jsonl", "b/part.jsonl", "b/other.txt", "x[0].jsonl"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text('{"id": "same"}')
    assert [e.id for e in read_tasks(folder / "**/p*.jsonl")] == [
        "a/part.jsonl:1",
        "b/part.jsonl:1",
    ]
    assert [e.id for e in read_tasks(folder / "x[0].jsonl")] == ["same"]
    with pytest.raises(InputError, match="no file matches"):
        read_tasks(folder / "*.parquet")
