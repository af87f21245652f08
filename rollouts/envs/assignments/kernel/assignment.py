"""The kernel assignment. Only kernel.c leaves the workspace, to be timed in another sandbox."""

import re
from collections.abc import Sequence
from functools import partial
from math import prod
from pathlib import Path

from msgspec import Struct
from msgspec.json import decode

from rollouts.envs.assignments.kernel.reward import Timings, reward_of
from rollouts.envs.assignments.programs import failure_of, run_program, source_of
from rollouts.envs.assignments.protocol import AssignmentBundle, AssignmentResources, Tool
from rollouts.sandbox.grading import GradingSandboxes
from rollouts.sandbox.protocol import PathError, Sandbox
from rollouts.sandbox.tools import for_programming

FLAGS = "-O3 -march=native -fopenmp-simd -fno-math-errno"
TOLERANCE = 1e-4
"""The error allowed. Float32 sums in any order stay well within it; float16 rounding does not."""
MAX_SOURCE_BYTES = 200_000

_HERE = Path(__file__).parent
_CLOCKS = re.compile(r"(?m) (_*(?:clock(?:_[gs]ettime)?|[gs]ettimeofday|times?|getrusage))$")
_LEAST_S = 1e-7
_KEEP_MEMORY = "export MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=1000000000"
"""Keeps freed memory mapped, or the benchmark would spend most of its time on page faults."""


class KernelBrief(AssignmentBundle, frozen=True, kw_only=True):
    shapes: list[list[int]]
    """The shapes of the inputs, followed by that of the output."""
    flops: int
    reference: str
    expert: str


class Measured(Struct, frozen=True):
    fault: str = ""
    error: float = 0.0
    seconds: dict[str, float] = {}

    @property
    def timings(self) -> Timings:
        net = {name: max(_LEAST_S, e - self.seconds["IDLE"]) for name, e in self.seconds.items()}
        return Timings(net["kernel"], net["expert"], max(net["MEMORY"], net["ARITHMETIC"]))


class Kernel:
    def __init__(self, brief: KernelBrief, resources: AssignmentResources) -> None:
        self._brief, (self._workspace, self._grading) = brief, resources

    def tools(self) -> Sequence[Tool]:
        return [*for_programming(self._workspace), self.measure]

    async def measure(self) -> str:
        """Compile kernel.c, test it and time it, in the way that it will be graded."""
        if (measured := await self.measured()).fault:
            return f"It earns 0: {measured.fault}"
        kernel_s, expert_s, roofline_s = timings = measured.timings
        return (
            f"It is correct, with an error of {measured.error:.1g}. It takes {kernel_s * 1e6:,.0f} "
            f"us, the expert {expert_s * 1e6:,.0f} us, and the roofline is {roofline_s * 1e6:,.0f} "
            f"us. That earns {reward_of(timings):.2f}."
        )

    def snapshot(self) -> None:
        """The workspace holds the whole state, so there is nothing more to save."""

    def restore(self, snapshot: bytes) -> None:
        """There is nothing to restore, as `snapshot` saves nothing."""

    async def grade(self) -> float:
        measured = await self.measured()
        return 0.0 if measured.fault else reward_of(measured.timings)

    async def measured(self) -> Measured:
        try:
            source = await self._workspace.text("kernel.c", MAX_SOURCE_BYTES)
        except PathError as error:
            return Measured(f"{error}.")
        return await self._grading.use(partial(self._build_and_time, source))

    async def _build_and_time(self, source: str, sandbox: Sandbox) -> Measured:
        brief = self._brief
        ours = {e: source_of(_HERE / e).encode() for e in ("jail.c", "caller.c", "probes.c")}
        await sandbox.write(ours | {"kernel.c": source.encode()})
        await _run_checked(sandbox, "cc -O1 -c caller.c")
        built = await sandbox.run(
            f"ulimit -t 30 -d 2000000 -f 20000; cc {FLAGS} -c kernel.c && "
            "cc -static -o kernel kernel.o caller.o -lm"
        )
        if built.has_failed:
            return Measured(f"it does not compile.\n{built.output:.2000}")
        if clock := _CLOCKS.search(await _run_checked(sandbox, "nm kernel.o")):
            return Measured(f"it uses or defines {clock[1]}, and a kernel has no need of a clock.")
        # The expert's source is written only now, or the kernel could have included it.
        await sandbox.write({"expert.c": brief.expert.encode()})
        sizes = ",".join(str(prod(each)) for each in brief.shapes)
        await _run_checked(
            sandbox,
            f"cc -o jail jail.c && cc {FLAGS} -static -o expert expert.c caller.o -lm && "
            f"for name in IDLE MEMORY ARITHMETIC; do cc {FLAGS} -static -o $name -D$name "
            f"-DSIZES={sizes} -DFLOPS={brief.flops}L probes.c caller.o || exit; done",
        )
        job = {"shapes": brief.shapes, "reference": brief.reference, "tolerance": TOLERANCE}
        outcome = await run_program(sandbox, _HERE / "bench.py", job, _KEEP_MEMORY)
        if outcome.has_failed:
            raise failure_of(outcome)
        return decode(outcome.output.splitlines()[-1], type=Measured)


async def kernel_problem(grading: GradingSandboxes) -> str | None:
    trial = (
        "echo 'int main(){}' | cc -static -xc - -lm && nm a.out >/dev/null && python3 -I -c "
        '\'import importlib.util as u; exit(None if u.find_spec("torch") else "no torch")\''
    )
    outcome = await grading.use(lambda sandbox: sandbox.run(trial))
    if outcome.has_failed:
        return (
            "kernel tasks need a C compiler, a static libc and torch in the sandbox "
            f"({outcome.output.strip():.200}). Install them, as with `apt install gcc libc6-dev`"
        )
    return None


async def _run_checked(sandbox: Sandbox, command: str) -> str:
    if (outcome := await sandbox.run(command)).has_failed:
        raise failure_of(outcome)
    return outcome.output
