"""Environments that crash, ignore their seed or print without end."""

import asyncio
import random

import pytest

from rollouts.analysis.check.samples import check
from rollouts.base import child_output
from rollouts.config.file import load_config
from tests.playing import player

ENV = """
import os, pathlib, random, tempfile, time

class Env:
    def __init__(self, task):
        self.began, self.folder = time.time(), tempfile.gettempdir() + f"/{{random.random()}}"
    def reset(self, seed=None):
        self.secret = {draw}
        return "Go", {{}}
    def step(self, action):
        mark = pathlib.Path(__file__).with_name("crashed")
        if action == "once" and not mark.exists():
            mark.touch()
            raise OSError("gone")
        print("x" * 5000 * (action == "print"))
        shown = str(self.secret) * (action == "show") + "x" * 5_000_000 * (action == "long")
        return shown, 1.0, action == "end", False, {{}}
"""
SEEDED, UNSEEDED = "random.Random(seed).random()", "random.random()"


@pytest.mark.parametrize(("draw", "is_rebuilt"), [(SEEDED, True), (UNSEEDED, False)])
async def test_a_retry_repeats_the_failed_call_unless_its_state_is_lost(tmp_path, draw, is_rebuilt):
    async with player(tmp_path, "tasks.0.env=e.py:Env", e=ENV.format(draw=draw)) as p:
        first = await p.play({}, ["show", "once"])
        second = await p.play({}, ["end"], stored=first.added)
    assert (first.result.retryable, first.result.keeps_turns) == (True, True)
    if is_rebuilt:
        assert (second.result.reward, len(second.requests)) == (3, 1)
    else:
        assert (second.result.retryable, second.result.keeps_turns) == (True, False)


@pytest.mark.parametrize(
    ("draw", "is_found"),
    [
        (SEEDED, False),
        (UNSEEDED, True),
        ("random.randrange(20)", True),
        ("list(set(map(str, range(999))))[0]", True),
        ("time.time_ns()", False),
        ("os.urandom(16).hex()", False),
    ],
)
def test_check_finds_a_hidden_state_that_ignores_the_seed(tmp_path, draw, is_found):
    (tmp_path / "e.py").write_text(ENV.format(draw=draw))
    (tmp_path / "t.jsonl").write_text("{}")
    (tmp_path / "r.toml").write_text("tasks=[{file='t.jsonl', env='e.py:Env'}]")
    [source] = check(load_config(tmp_path / "r.toml")).sources
    assert ["self.secret" in e and "random.Random(seed)" in e for e in source.notices] == [
        True
    ] * is_found


async def test_what_environments_print_is_logged_up_to_a_bound(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(child_output.LOG, "_bytes_left", 20_000)
    async with player(tmp_path, "tasks.0.env=e.py:Env", e=ENV.format(draw=0)) as p:
        assert (await p.play({}, ["print"] * 30 + ["end"])).result.reward == 31
    logged = capfd.readouterr().err
    assert 19_000 < logged.count("x") < 30_000
    assert logged.endswith("no more is shown.\n")


async def test_episodes_that_seed_a_global_generator_do_not_disturb_each_other(tmp_path):
    draw = "(random.seed(seed), time.sleep(0.3), random.random())[2]"
    async with player(tmp_path, "tasks.0.env=e.py:Env", e=ENV.format(draw=draw)) as p:
        played = await asyncio.gather(*(p.play({}, ["show", "end"]) for _ in range(3)))
    assert {each.observations[0] for each in played} == {str(random.Random(5).random())}


async def test_of_an_observation_that_no_context_holds_only_the_start_is_kept(tmp_path):
    async with player(tmp_path, "tasks.0.env=e.py:Env", e=ENV.format(draw=0)) as p:
        played = await p.play({}, ["long"])
    assert (played.result.stop_reason, played.result.reward) == ("max_context", 1)
    assert played.observations == ["x" * 2000 + "\n(5,000,000 characters in all.)"]
