"""What a kill in the middle of long turns costs with a real model, and how long a stop takes.

python -m tests.benchmarks.interruption FOLDER
"""

import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import psutil

from rollouts.scheduler.events import Event, TokensSampled
from rollouts.store.reader import read_run
from rollouts.store.run_dir import RunDir
from tests.benchmarks.chaos import descendants, kill
from tests.project import Project

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = ("sampling.max_turn_tokens=400", "schedule.group_size=4", "updates=100")


def last_stored_token_time(project):
    with read_run(RunDir(project.run_dir)) as view:
        entries = [entry for _, entry in view.journal()]
    decode = msgspec.msgpack.Decoder(Event).decode
    return max(each.time for each in entries if isinstance(decode(each.event), TokensSampled))


def main(folder):
    folder.mkdir(parents=True)
    project, rng, tokens = Project(folder, MODEL), random.Random(0), 0
    project.write_tasks([{"id": "as a long story", "turns": 50}])
    for number in (*[signal.SIGKILL] * 5, signal.SIGINT, signal.SIGTERM):
        began = time.time()
        command = project.resume_command() if tokens else project.run_command(*SETTINGS)
        driver = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        project.until(driver, lambda status, before=tokens: status["sampled_tokens"] > before)
        line = f"sampling after {time.time() - began:.0f} s; {number.name}: "
        time.sleep(rng.uniform(2, 5))
        victims, struck = descendants(), time.time()
        kill(victims) if number == signal.SIGKILL else driver.send_signal(number)
        driver.wait()
        if number == signal.SIGKILL:
            line += f"the last stored token is {struck - last_stored_token_time(project):.2f} s old"
        else:
            line += f"stopped in {time.time() - struck:.1f} s"
        print(line)
        tokens = project.status()["sampled_tokens"]


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
