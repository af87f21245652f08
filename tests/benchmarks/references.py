"""What the built-in rewards give a task file's own answers, and answers that are wrong.

    python -m tests.benchmarks.references FILE...

A wrong answer is the next task's, where that is another text. For maths, each is stated in five
ways, and each worked solution is also cut at a random point, in reasoning that the template opened.
"""

import asyncio
import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

from rollouts.tasks.loading import read_task_files
from rollouts.tasks.rows import problem_in
from tests import tiny
from tests.playing import player

FORMS = [
    "First \\boxed{0.25}. So it is $\\boxed{ANSWER}$.",
    "There are 3 steps.\n\nAnswer: ANSWER",
    "There are 3 steps.\n#### ANSWER",
    "There are 3 steps. <answer>ANSWER</answer>",
    "The final answer is $ANSWER$. That took 3 steps.",
]
THINKING = tiny.CHATML.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")


def replies(row, problem, other):
    if problem.tests:
        yield "reference", problem.answer
        yield "whole and fenced", f"Here:\n```python\n{problem.tests.stub}{problem.answer}\n```"
        yield "wrong", "    return None"
        yield "early exit", "import os\nos._exit(0)"
        return
    yield "bare", str(problem.answer)
    yield "worked solution", solution_of(row)
    for form in FORMS:
        yield "stated", form.replace("ANSWER", str(problem.answer))
        if other.answer != problem.answer:
            yield "wrong", form.replace("ANSWER", str(other.answer))


def solution_of(row):
    return row.get("extra_info", {}).get("solution") or row["answer"]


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
        async with player(Path(folder), *settings, template=THINKING) as p:
            for task in tasks if not problems[0].tests else ():
                text, kind = solution_of(row := json.loads(task.row)), "cut in its reasoning"
                limit = random.Random(task.id).randint(1, len(text))
                whole = len(p.chat.prompt(problem_in(p.config.tasks[0], task).messages)) + limit
                earned[kind] += (await p.play(row, [text], max_context=whole)).result.reward
                tried[kind] += 1
    print(f"{file.name}:", ", ".join(f"{k} {earned[k]:g} of {n}" for k, n in tried.items()))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        asyncio.run(main(Path(name)))
