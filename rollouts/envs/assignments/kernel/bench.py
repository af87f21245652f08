"""The program in the grading sandbox that checks and times a kernel, an expert and the probes.

Each is a jailed process. It is stopped while its inputs are written and its output is read, and the
clock is the operating system's count of its CPU time, read from here. They take turns on one core,
on new inputs in every round.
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
from statistics import geometric_mean, median
from typing import IO, Any

import torch

ROUNDS = 60
PROBE_EVERY = 3
ALIGNMENT = 4096
STAGGER = 320
"""Extra bytes between arrays, so that they do not compete for the same cache sets."""


class EndedError(Exception):
    pass


class Arena:
    """Memory for the arrays. All programs share it, as page placement affects cache speed."""

    def __init__(self, file: IO[bytes], shapes: list[list[int]]) -> None:
        counts = [math.prod(each) for each in shapes]
        spans = (-(-4 * each // ALIGNMENT) * ALIGNMENT + STAGGER for each in counts)
        *offsets, size = accumulate(spans, initial=0)
        self.file, self.layout = file, [str(each) for each in (size, *offsets)]
        file.truncate(size)
        memory = mmap.mmap(file.fileno(), size)
        *self._inputs, self.output = (
            torch.frombuffer(memory, dtype=torch.float32, count=count, offset=offset).view(shape)
            for shape, count, offset in zip(shapes, counts, offsets, strict=True)
        )

    def fill(self, inputs: list[torch.Tensor]) -> None:
        self.output.fill_(math.nan)
        for array, values in zip(self._inputs, inputs, strict=True):
            array.copy_(values)


class TimedProgram:
    def __init__(self, name: str, arena: Arena) -> None:
        self.name = name
        self.seconds: dict[int, float] = {}
        """The CPU time of each call, by round number."""
        command, quiet = ["./jail", f"./{name}", *arena.layout], subprocess.DEVNULL
        self._process = subprocess.Popen(command, stdin=arena.file, stdout=quiet, stderr=quiet)
        self._until_stopped()

    def call(self, number: int) -> None:
        clock = ~self._process.pid << 3 | 2  # what clock_getcpuclockid gives
        began = time.clock_gettime_ns(clock)
        os.kill(self._process.pid, signal.SIGCONT)
        self._until_stopped()
        self.seconds[number] = max(1, time.clock_gettime_ns(clock) - began) / 1e9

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


def typical_seconds(one: TimedProgram, expert: TimedProgram) -> float:
    """A program's time, from the middle half of its ratios to the expert, to cancel drift."""
    ratios = sorted(seconds / expert.seconds[number] for number, seconds in one.seconds.items())
    quarter = len(ratios) // 4
    return median(expert.seconds.values()) * geometric_mean(ratios[quarter:-quarter])


def benchmark(job: dict[str, Any], arena: Arena) -> dict[str, Any]:
    names: dict[str, Any] = {}
    exec(job["reference"], names)
    probes = [TimedProgram(each, arena) for each in ("IDLE", "MEMORY", "ARITHMETIC")]
    rivals = [TimedProgram(each, arena) for each in ("expert", "kernel")]
    outputs, worst = {each.name: torch.empty_like(arena.output) for each in (*probes, *rivals)}, 0.0
    for number in range(ROUNDS):
        torch.manual_seed(int.from_bytes(os.urandom(7), "big"))  # so inputs cannot be predicted
        inputs = [torch.randn(shape) for shape in job["shapes"][:-1]]
        for each in (*probes * (number % PROBE_EVERY == 1), *rivals[:: 1 if number % 2 else -1]):
            arena.fill(inputs)
            each.call(number)
            outputs[each.name].copy_(arena.output)
        wanted = names["reference"](*(each.double() for each in inputs)).float()
        for name in ["expert"] * (number == 0) + ["kernel"]:
            if (error := error_of(outputs[name], wanted)) > job["tolerance"]:
                told = "is not a number" if error >= 1e9 else f"has an error of {error:.2g}"
                raise EndedError(name, f"in call {number + 1}, part of its output {told}")
        worst = max(worst, error)
    seconds = {e.name: typical_seconds(e, rivals[0]) for e in (*probes, *rivals)}
    return {"error": worst, "seconds": seconds}


def main(job: str) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were ignored, a crash would go unseen
    torch.set_num_threads(1)
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[os.urandom(1)[0] % len(cores)]])
    try:
        with tempfile.TemporaryFile() as file:
            asked = json.loads(job)
            print(json.dumps(benchmark(asked, Arena(file, asked["shapes"]))))
    except EndedError as error:
        name, reason = error.args
        if name != "kernel":
            raise SystemExit(f"the program {name} failed: {reason}") from None
        print(json.dumps({"fault": reason}))
