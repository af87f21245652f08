"""The embedded sandbox's commands, snapshots and pauses, and the harness's cost by turn.

python -m tests.benchmarks.sandbox
"""

import asyncio
import os
import pickle
import subprocess
import tempfile
import time
from itertools import pairwise, repeat
from pathlib import Path
from statistics import median

import psutil

from rollouts.config.schema import ModelConfig, SandboxConfig
from rollouts.models.chat import ChatFormat
from rollouts.models.files import model_folder
from rollouts.models.loading import load_tokenizer
from rollouts.sandbox.embedded import EmbeddedSandboxes
from tests import playing

TOOL = 'def look(at: int):\n    """Looks."""\n    return "A line of what it found. " * 8'


async def timed(work):
    began = time.perf_counter()
    result = await work
    return 1000 * (time.perf_counter() - began), result


async def commands(boxes):
    box, ours, bare = await boxes.create(""), [], []
    for _ in range(200):
        ours.append((await timed(box.run("echo hello")))[0])
        plain = asyncio.to_thread(subprocess.check_output, ["bash", "-c", "echo hello"])
        bare.append((await timed(plain))[0])
    print(f"a command: {median(ours):.1f} ms, and {median(bare):.1f} ms with no sandbox")


async def snapshots(boxes):
    box, times = await boxes.create(""), []
    await box.write({f"d{n % 30}/f{n}": os.urandom(2000) for n in range(1000)})
    chain = [(await box.snapshot()).data]
    for _ in range(30):
        command_ms, _ = await timed(box.run("echo more >> d0/f0"))
        snapshot_ms, snapshot = await timed(box.snapshot())
        chain.append(snapshot.data)
        resume_ms, elsewhere = await timed(boxes.create("", chain))
        assert await elsewhere.read("d0/f0") == await box.read("d0/f0")
        await elsewhere.destroy()
        times.append((command_ms, snapshot_ms, resume_ms, snapshot_ms + resume_ms))
    medians = [median(each) for each in zip(*times, strict=True)]
    print(
        "1,000 files: a command {:.1f} ms, a snapshot {:.1f} ms, rebuilding from snapshots "
        "{:.1f} ms, those two {:.1f} ms;".format(*medians),
        f"{len(chain[-1]):,} bytes against {len(chain[0]):,}",
    )


async def pauses(boxes):
    me, paused = psutil.Process(), []
    before = me.memory_info().rss
    for number in range(5000):
        paused.append(box := await boxes.create(""))
        await box.run(f"echo {number} > mine")
        await box.snapshot()
        await box.pause()
    processes, grown = len(me.children(recursive=True)), me.memory_info().rss - before
    assert [int(await each.read("mine")) for each in paused] == list(range(5000))
    print(f"5,000 paused: {processes} processes, {grown / 5000:,.0f} bytes of the worker's each")


async def turns(context):
    """From one request to the next, with each pickled as for Ray. The engine costs nothing."""
    times, generate = [], playing.Script.generate

    def noting(self, request):
        pickle.dumps(request, 5)
        times.append(time.perf_counter())
        self.requests.clear()
        return generate(self, request)

    harness = f"harnesses=[{{tools=['t.py:look'], context='{context}'}}]"
    limits = "sampling={max_turns=1001, max_tokens=1000000}"
    playing.Script.generate = noting
    with tempfile.TemporaryDirectory() as folder:
        async with playing.player(Path(folder), harness, limits, t=TOOL) as p:
            p.chat = ChatFormat(load_tokenizer(model_folder(ModelConfig().name)))
            limit, row = 10**6 if context == "keep" else 8192, {"prompt": "Look.", "answer": "A"}
            runs = []
            for _ in range(6):
                times.clear()
                played = await p.play(row, repeat(playing.call("look", at=1)), max_context=limit)
                runs.append([1000 * (b - a) for a, b in pairwise(times)])
    playing.Script.generate = generate
    first, last = (median(run[at] for run in runs[1:]) for at in (0, -1))
    early, late = (
        median(e for run in runs[1:] for e in run[at]) for at in (slice(20), slice(-20, None))
    )
    print(
        f"1,000 turns under {context}, to {len(played.requests[-1].token_ids):,} tokens: the first "
        f"{first:.2f} ms, the last {last:.2f} ms ({last / first:.2f}x); the first 20 {early:.2f} "
        f"ms, the last 20 {late:.2f} ms ({late / early:.2f}x)"
    )


async def main():
    boxes = EmbeddedSandboxes(SandboxConfig())
    for measure in (commands, snapshots, pauses):
        await measure(boxes)
    await boxes.close()
    for context in ("keep", "truncate"):
        await turns(context)


if __name__ == "__main__":
    asyncio.run(main())
