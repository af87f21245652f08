"""Runs one of our Python files in a grading sandbox."""

import json
from functools import cache
from pathlib import Path

from rollouts.sandbox.protocol import CommandResult, Sandbox, SandboxError

source_of = cache(Path.read_text)


async def run_program(sandbox: Sandbox, path: Path, job: object, setup: str = ":") -> CommandResult:
    """Call a file's `main` with `job` as JSON. Both go by stdin, so other code cannot read them."""
    script = f"{source_of(path)}\nmain({json.dumps(job)!r})\n"
    return await sandbox.run(f"{setup}; exec python3 -I -", script.encode())


def failure_of(outcome: CommandResult) -> SandboxError:
    last = outcome.output.rstrip().rpartition("\n")[2]
    reason = f"it reached its limit on {outcome.limit}" if outcome.limit else last
    return SandboxError(f"the grader failed: {reason:.300}")
