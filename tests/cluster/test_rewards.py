"""Rewards in whole runs: by group, after an edit, and after a crash."""

import json
import shutil
from collections import defaultdict
from statistics import fmean

import pytest

from tests.project import Project

pytestmark = pytest.mark.slow

REWARDS = """
import os, time, zlib
OFFSET = 0
def shortest(completions, **_):
    sums = [zlib.crc32(each.encode()) for each in completions]
    return [float(each == min(sums)) for each in sums]
async def scored(solution_str, **_):
    import asyncio
    while not OFFSET and zlib.crc32(solution_str.encode()) % 5 == 0:
        await asyncio.sleep(1)
    return {"score": OFFSET + zlib.crc32(solution_str.encode()) % 3, "length": len(solution_str)}
"""
ENV = """
import zlib
class Fragile:
    def __init__(self, task): pass
    def reset(self, seed=None): return "Go", {}
    def step(self, action):
        assert zlib.crc32(action.encode()) % 2
        return "", 1.0, True, False, {}
"""


def test_a_group_is_graded_whole_and_no_baseline_mixes_an_edited_reward_with_the_old(
    tmp_path, model, address
):
    (tmp_path / "old").mkdir()
    old = Project(tmp_path / "old", model)
    (old.folder / "r.py").write_text(REWARDS)
    old.write_tasks([{"prompt": each} for each in "abcde"])
    sources = [
        f"{{file='tasks.jsonl', name='{e}', reward='r.py:{e}'}}" for e in ("shortest", "scored")
    ]
    began = old.run(
        f"tasks=[{', '.join(sources)}]", "updates=3", "schedule.release_age=9", address=address
    )
    assert "shortest: its reward compares siblings" in began.stdout + began.stderr
    held = {
        e["trajectory_id"]
        for e in old.rows()
        if e["outcome"] == "pending" and e["reward"] is not None and e["advantage"] is None
    }
    shutil.copytree(old.folder, tmp_path / "new")
    new = Project(tmp_path / "new", model)
    (new.folder / "r.py").write_text(REWARDS.replace("OFFSET = 0", "OFFSET = 100"))
    resumed = new.resume("updates=8", address=address)
    assert f"scored has changed (r.py): {len(held)} finished" in resumed.stdout + resumed.stderr
    rows, groups = [each for each in new.rows() if each["advantage"] is not None], defaultdict(list)
    for each in rows:
        groups[each["group_id"]] += [each["reward"]] * (each["source"] == "shortest")
    assert {tuple(sorted(each)) for each in groups.values()} == {(), (0, 0, 1)}
    scored = [each for each in rows if each["source"] == "scored"]
    assert max(abs(each["advantage"]) for each in scored) <= 2
    assert held and all(each["reward"] >= 100 for each in scored if each["trajectory_id"] in held)
    assert len({(e["reward_code"], e["reward"] >= 100) for e in scored}) == len(
        {e["reward_code"] for e in scored}
    )
    assert all(json.loads(each["reward_parts"])["score"] == each["reward"] for each in scored)
    assert "length" in new.output("status", new.run_dir)
    again = new.output("replay", new.run_dir, "--rescore", new.folder / "r.py:shortest")
    assert " 0 changed" in next(each for each in again.splitlines() if each.startswith("shortest"))


def test_an_action_that_crashes_is_not_drawn_again_and_counts_in_an_evaluation(project, address):
    (project.folder / "e.py").write_text(ENV)
    source = "tasks=[{file='tasks.jsonl', env='e.py:Fragile'}]"
    project.run(source, "train.kind=none", "eval.samples=8", address=address)
    rows, status = project.rows(), project.status()
    assert {(e["outcome"], e["attempts"]) for e in rows} == {("collected", 1), ("failed", 3)}
    assert status["sampled_tokens"] == sum(e is not None for row in rows for e in row["versions"])
    [evaluation] = status["evaluations"]
    assert evaluation["mean_reward"] == pytest.approx(fmean(each["reward"] or 0 for each in rows))
