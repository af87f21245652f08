"""What the built-in rewards give a task file's own answers, and answers that are wrong.

    python -m tests.benchmarks.references FILE...

A wrong answer is the next task's, where that is another text.
"""

import asyncio
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

from rollouts.envs.catalog import problem_in
from rollouts.envs.sources import read_task_files
from tests.playing import player


def replies(row, problem, other):
    if problem.tests:
        yield "reference", problem.answer
        yield "whole and fenced", f"Here:\n```python\n{problem.tests.stub}{problem.answer}\n```"
        yield "wrong", "    return None"
        yield "early exit", "import os\nos._exit(0)"
        return
    yield "reference", f"So it is $\\boxed{{{problem.answer}}}$."
    yield "bare", str(problem.answer)
    yield "worked solution", row.get("extra_info", {}).get("solution") or row["answer"]
    if other.answer != problem.answer:
        yield "wrong", f"So it is $\\boxed{{{other.answer}}}$."


async def main(file):
    settings = (f"tasks.0.file={file.resolve()}", "sampling.max_turn_tokens=4096")
    with tempfile.TemporaryDirectory() as folder:
        async with player(Path(folder), *settings) as p:
            tasks, earned, tried = read_task_files(p.config)[0], Counter(), Counter()
            problems = [problem_in(p.config.tasks[0], each) for each in tasks]
            for task, problem, other in zip(tasks, problems, problems[1:] + problems, strict=False):
                for kind, reply in replies(row := json.loads(task.row), problem, other):
                    reward = (await p.play(row, [reply])).result.reward
                    earned[kind] += reward
                    tried[kind] += 1
                    if reward == (kind in ("wrong", "early exit")):
                        print(f"  {task.id}, {kind}: {reply[-70:]!r} for {problem.answer!r:.70}")
    print(f"{file.name}:", ", ".join(f"{k} {earned[k]:g} of {n}" for k, n in tried.items()))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        asyncio.run(main(Path(name)))
