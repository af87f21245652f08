"""Reading, grading, playing and training again, on a real stored run that none of them changes."""

import asyncio
import json
import subprocess
import sys

import pytest
from msgspec.structs import replace

import launch
from rollouts.analysis.replay.graders import Rescorer
from rollouts.runs import Trajectory, read_batches, read_trajectories
from rollouts.store.reader import read_run
from rollouts.store.rows import SCHEMA
from rollouts.store.run_dir import RunDir
from tests import tiny
from tests.project import contents

GRADERS = """
import signal

def own(trajectory):
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # only a main thread may
    return trajectory.turns

async def verl(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": extra_info["turns"], "answer": solution_str}

def trl(completions, turns, **columns):
    return [count for _, count in zip(completions, turns, strict=True)]

def picky(trajectory):
    return {1: None, 2: float("nan"), 3: 1}[trajectory.turns]

def nothing():
    pass
"""


@pytest.fixture
def replay(stored, capsys, monkeypatch):
    """Returns the exit status and the output."""

    def files():
        return contents(stored.run_dir) | {stored.run_dir / "journal/lock.mdb": b""}

    def call(*words):
        status = launch.main(["replay", "run", *words])
        return status, "".join(capsys.readouterr())

    monkeypatch.setattr(launch, "_stop_on_signals", lambda: None)
    (stored.folder / "graders.py").write_text(GRADERS)
    before = files()
    yield call
    assert files() == before


def longest():
    return max(read_trajectories("run"), key=lambda each: each.turns)


def test_the_reader_gives_the_exported_rows_and_each_update_s_batch(stored):
    assert list(Trajectory.__struct_fields__) == SCHEMA.names
    rows, history = stored.rows(), stored.status()["history"]
    assert [each.token_ids for each in read_trajectories("run")] == [r["token_ids"] for r in rows]
    for batch, update in zip(read_batches("run"), history, strict=True):
        members = batch.trajectories
        assert {each.trained_at for each in members} == {batch.version} == {update["version"] - 1}
        assert sum(sum(each.loss_mask) for each in members) == update["metrics"]["loss_tokens"]
        assert batch.sampled_tokens == sum(v is not None for e in members for v in e.versions)
    code = "import sys, rollouts.runs; assert not {'torch', 'ray'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_story_has_every_turn_and_pause(replay):
    row = longest()
    _, story = replay("--show", row.trajectory_id)
    assert story.count("  turn ") == row.turns and "paused" in story
    assert f"got {row.messages[-1]['content']!r}" in story


@pytest.mark.parametrize("name", ["own", "verl", "trl"])
def test_rescoring_takes_a_function_of_any_known_shape(replay, stored, name):
    status, output = replay("--rescore", f"graders.py:{name}", "--out", "new.jsonl")
    assert status == 0 and "could not" not in output
    rows = map(json.loads, (stored.folder / "new.jsonl").read_text().splitlines())
    finished = [each for each in read_trajectories("run") if each.reward is not None]
    assert [(row["trajectory_id"], row["raw_reward"], row["new_reward"]) for row in rows] == [
        (each.trajectory_id, each.reward, each.turns) for each in finished
    ]


def test_a_single_turn_is_rescored_without_its_special_tokens(stored):
    row = next(each for each in read_trajectories("run") if each.turns == 1)
    reply = tiny.tokenizer().encode("<|im_start|>42")
    prompt = row.versions.count(None)
    row = replace(
        row,
        token_ids=[*row.token_ids[:prompt], *reply],
        versions=[None] * prompt + [0] * len(reply),
        messages=[row.messages[0], {"role": "assistant", "content": "<|im_start|>42"}],
    )

    def verl(data_source, solution_str, ground_truth, extra_info=None):
        return float(solution_str)

    run_dir = RunDir(stored.run_dir)
    with read_run(run_dir) as view, asyncio.Runner() as loop:
        assert Rescorer(verl, view.config(), run_dir.checkpoint(0), loop).grade([row]) == [42]


def test_a_grade_that_fails_is_counted_and_is_not_a_zero(replay):
    status, output = replay("--rescore", "graders.py:picky")
    assert status == 0 and "and 1 now" in output and "could not be graded" in output


def test_an_episode_is_played_again_up_to_the_first_observation_that_differs(replay, stored):
    name, file = longest().trajectory_id, stored.folder / "chain_env.py"
    assert replay("--episode", name)[0] == 0
    text = file.read_text()
    file.write_text(
        text.replace("return self.chain, int", "return self.chain[:9 - self.turn], int")
    )
    status, output = replay("--episode", name)
    assert status == 1 and "observation 2 (after turn 2) differs at character 7" in output


def test_training_again_gives_the_run_s_weights_or_follows_other_settings(replay):
    def gap(*words):
        status, output = replay("--train", *words)
        last = output.splitlines()[-2]
        assert status == 0
        return 0 if last.endswith("the same weights") else float(last.split()[-1])

    # Not 0, since this run was stored on another machine, whose CPU may round in other ways.
    assert gap("--run-dir", "same") < 1e-4
    assert gap("--run-dir", "other", "--set", "train.learning_rate=1e-3") > 1e-3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--train", "needs --run-dir"),
        ("--train --run-dir run", "holds a run"),
        ("--train --run-dir new --set sampling.temperature=2", "sampling.temperature cannot"),
        ("--set updates=3", "goes with --train or --episode"),
        ("--rescore graders.py", "a file and a function"),
        ("--rescore graders.py:absent", "no function absent"),
        ("--rescore graders.py:nothing", "must take"),
        ("--episode t9999", "no such trajectory"),
    ],
)
def test_bad_input_is_named(replay, stored, words, message):
    status, output = replay(*words.split())
    assert (status, message in output) == (2, True), output
    assert not (stored.folder / "new").exists()
