import json

import pytest

from rollouts.envs.task_file import TaskFile, read_tasks
from rollouts.errors import InputError

ROWS = [{"id": "a", "q": "é\u2028"}, {"id": 7, "big": 10**30}, {"nested": {"x": None}}]
TEXT = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tasks.jsonl"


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
    ],
)
def test_rows_come_back_as_they_went_in_however_the_file_was_saved(path, data):
    path.write_bytes(data)
    tasks = read_tasks(path)
    assert [json.loads(task.row) for task in tasks] == ROWS
    assert [task.id for task in tasks] == ["a", "7", "tasks.jsonl:3"]


def test_an_id_that_two_rows_share_names_neither(path):
    path.write_text('{"id": 1}\n\n{"id": 1}\n')
    assert [task.id for task in read_tasks(path)] == ["tasks.jsonl:1", "tasks.jsonl:3"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{}\n{"a": }\n', "tasks.jsonl, line 2, column 7"),
        (b"{}\n[1]\n", "line 2: is a JSON list"),
        (b'{}\n{"a": "\xe9"}\n', "line 2: is not UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
        (b"\n", "holds no tasks"),
    ],
    ids=range(5),
)
def test_a_bad_row_is_named(path, data, message):
    path.write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_tasks(path)


def test_each_pass_has_every_task_in_a_new_order_that_the_seed_decides(path):
    path.write_text("{}\n" * 20)
    drawn = [TaskFile(read_tasks(path), seed=0).task(index).id for index in range(40)]
    assert len(set(drawn[:20])) == len(set(drawn[20:])) == 20
    assert drawn[:20] != drawn[20:]
    assert drawn != [TaskFile(read_tasks(path), seed=1).task(index).id for index in range(40)]
