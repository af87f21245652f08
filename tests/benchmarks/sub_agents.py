"""The time of an outside agent's eight sub-agents at once, over that of one, on a real engine.

    python -m tests.benchmarks.sub_agents FOLDER

Each has the same system prompt and a task of its own, and takes three turns of 48 tokens.
"""

import json
import sys
from pathlib import Path
from statistics import median

from rollouts.runs import read_trajectories
from tests.benchmarks.running import rollover

AGENT = """
import asyncio, os, time
from openai import AsyncOpenAI

client, rounds = AsyncOpenAI(), []

async def work(name):
    messages = [{"role": "system", "content": "You are a careful writer of long stories. " * 40}]
    for turn in range(3):
        messages.append({"role": "user", "content": f"Write part {turn} of story {name}."})
        reply = await client.chat.completions.create(model="m", messages=messages)
        messages.append(reply.choices[0].message)

async def main():
    await work("to warm up")
    for round in range(3):
        seconds = []
        for count in (1, 8):
            began = time.monotonic()
            await asyncio.gather(*(work(f"{round}{count}{n}") for n in range(count)))
            seconds.append(time.monotonic() - began)
        rounds.append(seconds)
    report = [{"role": "user", "content": str(rounds)}]
    await client.chat.completions.create(model="m", messages=report)
    open(os.environ["ROLLOVER_REWARD"], "w").write("0")

asyncio.run(main())
"""
CONFIG = """
sampling.max_turn_tokens = 48
tasks = [{ file = "tasks.jsonl", agent = ["python", "agent.py"], reward = "agent" }]
"""

if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True)
    for name, text in {"agent.py": AGENT, "run.toml": CONFIG, "tasks.jsonl": '{"id": 1}'}.items():
        (folder / name).write_text(text)
    rollover("collect", folder / "run.toml", folder / "run")
    [row] = read_trajectories(folder / "run")
    rounds = json.loads(row.messages[-3]["content"])
    print(f"{len(row.segment_starts)} segments; seconds for 1 and 8: {rounds}")
    print(f"ratio {median(eight / one for one, eight in rounds):.2f}")
