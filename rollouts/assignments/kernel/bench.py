"""The program in the grading sandbox that checks and times a kernel, an expert and the probes.

Each is a jailed process with memory of its own. It is stopped while its inputs are written and its
output is read, and the clock is the operating system's count of its CPU time, read from here.
They take turns on one core, on new inputs in every round.
"""

import json
import math
import mmap
import os
import signal
import subprocess
import tempfile
import time
from itertools import accumulate
from typing import Any

import torch

ROUNDS = 25
ALIGNMENT = 4096
STAGGER = 320
"""Bytes by which the arrays are out of step, or they would fight over the same cache sets."""


class EndedError(Exception):
    pass


class Contestant:
    def __init__(self, name: str, shapes: list[list[int]]) -> None:
        self.name = name
        self.seconds: list[float] = []
        counts = [math.prod(each) for each in shapes]
        spans = (-(-4 * each // ALIGNMENT) * ALIGNMENT + STAGGER for each in counts)
        *offsets, size = accumulate(spans, initial=0)
        with tempfile.TemporaryFile() as file:
            file.truncate(size)
            memory = mmap.mmap(file.fileno(), size)
            command = ["./jail", f"./{name}", *map(str, (size, *offsets))]
            quiet = subprocess.DEVNULL
            self._process = subprocess.Popen(command, stdin=file, stdout=quiet, stderr=quiet)
        self._arrays = [
            torch.frombuffer(memory, dtype=torch.float32, count=count, offset=offset).view(shape)
            for shape, count, offset in zip(shapes, counts, offsets, strict=True)
        ]
        self._until_stopped()

    def call(self, inputs: list[torch.Tensor]) -> torch.Tensor:
        output = self._arrays[-1].fill_(math.nan)
        for array, values in zip(self._arrays, inputs, strict=False):
            array.copy_(values)
        clock = ~self._process.pid << 3 | 2  # what clock_getcpuclockid gives
        began = time.clock_gettime_ns(clock)
        os.kill(self._process.pid, signal.SIGCONT)
        self._until_stopped()
        self.seconds.append((time.clock_gettime_ns(clock) - began) / 1e9)
        return output

    def _until_stopped(self) -> None:
        _, status = os.waitpid(self._process.pid, os.WUNTRACED)
        if os.WIFSIGNALED(status):
            number = os.WTERMSIG(status)
            is_slow = number in (signal.SIGKILL, signal.SIGXCPU)
            reason = "it took too long" if is_slow else f"it crashed: {signal.strsignal(number)}"
            raise EndedError(self.name, reason)
        if not os.WIFSTOPPED(status):
            raise EndedError(self.name, "it ended the program")


def error_of(output: torch.Tensor, wanted: torch.Tensor) -> float:
    scale = wanted.abs() + wanted.square().mean().sqrt()
    return float(((output - wanted).abs() / scale).nan_to_num(1e9, 1e9).max())


def contest(job: dict[str, Any]) -> dict[str, Any]:
    names: dict[str, Any] = {}
    exec(job["reference"], names)
    probes = [Contestant(each, job["shapes"]) for each in ("IDLE", "MEMORY", "ARITHMETIC")]
    checked = [Contestant(each, job["shapes"]) for each in ("expert", "kernel")]
    worst = 0.0
    for number in range(ROUNDS):
        inputs = [torch.randn(shape) for shape in job["shapes"][:-1]]
        wanted = names["reference"](*(each.double() for each in inputs)).float()
        for each in probes:
            each.call(inputs)
        outputs = {each.name: each.call(inputs) for each in checked[:: 1 if number % 2 else -1]}
        for name in outputs if number == 0 else ["kernel"]:
            if (error := error_of(outputs[name], wanted)) > job["tolerance"]:
                told = "is not a number" if error >= 1e9 else f"has an error of {error:.2g}"
                raise EndedError(name, f"in call {number + 1}, part of its output {told}")
        worst = max(worst, error)
    seconds = {e.name: sorted(e.seconds)[ROUNDS // 4] for e in (*probes, *checked)}
    return {"error": worst, "seconds": seconds}


def main(job: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(int.from_bytes(os.urandom(7), "big"))
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[os.urandom(1)[0] % len(cores)]])
    try:
        print(json.dumps(contest(json.loads(job))))
    except EndedError as error:
        name, reason = error.args
        if name != "kernel":
            raise SystemExit(f"the program {name} failed: {reason}") from None
        print(json.dumps({"fault": reason}))
