"""A rank's peak memory as it loads, steps, publishes, saves, and loads its checkpoint again.

    python -m tests.benchmarks.data_path.ranks FOLDER

The ranks are real processes on a CPU, so their gradients are in host memory too. The constant is
the peak with a model of almost no size.
"""

import re
import socket
import subprocess
import sys
from pathlib import Path

import torch

from rollouts.config.schema import TrainConfig
from rollouts.models.files import model_folder
from rollouts.models.loading import HOST
from rollouts.models.sizes import model_sizes
from rollouts.trainer.ranks import Ranks, join, listen
from rollouts.trainer.trainer import Trainer
from rollouts.types.examples import Example
from tests import tiny
from tests.benchmarks.engine import MODEL


def work(model, folder, resumes, own, size, port, listener):
    torch.set_num_threads(1)
    if size > 1:
        meeting = None if own else socket.socket(fileno=listener)
        join(Ranks(own, size), "127.0.0.1", ("127.0.0.1", port), meeting)
    trainer = Trainer(folder if resumes else model, TrainConfig(), 1.0, HOST, Ranks(own, size))
    if resumes:
        trainer.load_optimizer(folder)
    batch = [Example(token_ids=[first] * 32, targets=range(1, 32)) for first in range(5, 9)]
    for _ in range(2):
        trainer.sft_step(batch)
        trainer.publish(folder / "published", torch.bfloat16, is_for_server=True)
    if not resumes:
        trainer.snapshot().write(folder, folder)
    print(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_bytes(model, folder, size):
    folder.mkdir(parents=True)
    peaks = []
    for resumes in (0, 1):
        with listen("127.0.0.1") as listener:
            port, descriptor = listener.getsockname()[1], listener.fileno()
            command = [sys.executable, "-m", __spec__.name, model, folder, str(resumes)]
            ranks = [
                subprocess.Popen(
                    [*command, *map(str, (own, size, port, descriptor))],
                    pass_fds=[descriptor],
                    stdout=subprocess.PIPE,
                )
                for own in range(size)
            ]
        peaks += [1024 * int(each.communicate()[0].split()[-1]) for each in ranks]
    return max(peaks)


def main(folder):
    model = model_folder(MODEL)
    constant = peak_bytes(tiny.save_model(folder / "tiny"), folder / "constant", 2)
    print(f"the constant is {constant / 1e9:.2f} GB")
    for size in (4, 2):
        share, peak = (
            12 * model_sizes(model).parameters / size,
            peak_bytes(model, folder / str(size), size),
        )
        print(
            f"{size} ranks: a share is {share / 1e9:.2f} GB, and the peak {peak / 1e9:.2f} GB: "
            f"the constant and {(peak - constant) / share:.2f} shares",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[2:]:
        work(*map(Path, sys.argv[1:3]), *map(int, sys.argv[3:]))
    else:
        main(Path(sys.argv[1]))
