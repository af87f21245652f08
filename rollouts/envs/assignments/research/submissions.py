"""Submissions of black-box and modelling tasks. The last submission is the one that is graded.

A solution runs in a new sandbox each time, on inputs alone. Its results are compared outside.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from rollouts.envs.assignments.programs import run_program
from rollouts.envs.assignments.protocol import AssignmentResources, ToolError
from rollouts.sandbox.protocol import PathError, Sandbox

CPU_SECONDS = 20
MAX_SOURCE_BYTES = 100_000

_CALLER = Path(__file__).with_name("caller.py")
_LIMITS = f"ulimit -t {CPU_SECONDS} -d 2000000"


class SubmissionState(Struct):
    submissions_left: int
    queries_left: int = 0
    submitted: str | None = None


class SolutionOutput(Struct):
    results: list[Any] = []
    fault: str = ""


class Submissions:
    def __init__(
        self, resources: AssignmentResources, function: str, progress: SubmissionState
    ) -> None:
        self.progress = progress
        (self._workspace, self._grading), self._function = resources, function

    def snapshot(self) -> bytes:
        return msgspec.msgpack.encode(self.progress)

    def restore(self, snapshot: bytes) -> None:
        self.progress = msgspec.msgpack.decode(snapshot, type=SubmissionState)

    async def submit(self) -> None:
        if not self.progress.submissions_left:
            raise ToolError("no submission is left, and the last one stands")
        self.progress.submitted = await self._workspace.text("solution.py", MAX_SOURCE_BYTES)
        self.progress.submissions_left -= 1

    def with_budget(self, feedback: str) -> str:
        return f"{feedback}\nSubmissions left: {self.progress.submissions_left}."

    async def run(self, calls: Sequence[Sequence[Any]]) -> SolutionOutput:
        """Run the last submission. The output has either a result for each call, or a fault."""
        if self.progress.submitted is None:
            return SolutionOutput(fault="nothing is submitted")
        answer = await self._grading.use(partial(self._run, self.progress.submitted, calls))
        is_whole = answer.fault or len(answer.results) == len(calls)
        return answer if is_whole else SolutionOutput(fault="it gave no results")

    async def _run(
        self, source: str, calls: Sequence[Sequence[Any]], sandbox: Sandbox
    ) -> SolutionOutput:
        await sandbox.write({"solution.py": source.encode()})
        await run_program(sandbox, _CALLER, [self._function, calls], _LIMITS)
        try:
            return msgspec.json.decode(await sandbox.read("answer.json"), type=SolutionOutput)
        except PathError:
            return SolutionOutput(fault="it exited early, or passed a limit on time or memory")
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return SolutionOutput(fault="its results are not plain, finite numbers")
