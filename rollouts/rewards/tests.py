"""Runs hidden tests. They enter only a sandbox that is made for grading, which no agent sees."""

import json
import re
import secrets
import shlex
import textwrap
from pathlib import Path
from typing import NamedTuple

from rollouts.config.schema import SandboxConfig
from rollouts.rewards.command_tests import prepare
from rollouts.rewards.output_filter import NOT_PRINTED
from rollouts.sandbox.protocol import CommandResult, PathError, Sandbox
from rollouts.types.problems import CommandTests, Problem, ProgramTests

_RUNNER = Path(__file__).with_name("runner.py").read_text()
_FILTER = Path(__file__).with_name("output_filter.py").read_text()
_KEPT_BYTES = 50_000
"""How much is kept of the start of the tests' output, and again of its end."""
REPORTED_CHARACTERS = 4000


class HiddenTestResult(NamedTuple):
    has_passed: bool
    ending: str
    output: str = ""
    has_timed_out: bool = False

    def report(self) -> str:
        """Returns the tests' output, shortened, and how they ended."""
        text, half = self.output.rstrip(), REPORTED_CHARACTERS // 2
        if len(text) > REPORTED_CHARACTERS:
            text = f"{text[:half]}\n(Some output is left out.)\n{text[-half:]}"
        return f"{text}\n(The tests {self.ending}.)".lstrip()


async def run_tests(
    problem: Problem, reply: str, sandbox: Sandbox, config: SandboxConfig
) -> HiddenTestResult:
    tests, guard = problem.tests, ""
    assert tests, "its file was checked"
    try:
        if isinstance(tests, ProgramTests):
            return await _run_cases(tests, code_in(reply, ""), sandbox, config)
        if isinstance(tests, CommandTests):
            command, guard = await prepare(tests, problem, sandbox)
        else:
            await sandbox.write(tests.files)
    except PathError as error:  # the agent left a link in the way, or filled the disk
        return HiddenTestResult(False, f"could not be written: {error}")
    if isinstance(tests, CommandTests):
        given, wanted, lack = "", tests.output, "did not print test_output"
    else:
        wanted = secrets.token_hex(16)
        code = "" if tests.is_on_workspace else code_in(reply, tests.source)
        job = json.dumps([tests.stub, code, tests.source, wanted])
        command, given = "python3 -Iu -", f"{_RUNNER}\nmain({job!r})\n"
        lack = "ended early, or checked nothing"
    order = json.dumps([command, given, wanted, min(_KEPT_BYTES, config.output_bytes // 2), guard])
    outcome = await sandbox.run(f"python3 -IS -c {shlex.quote(_FILTER)}", order.encode())
    output = outcome.output.replace(wanted, "") if given else outcome.output
    if not outcome.has_failed:
        return HiddenTestResult(True, "passed", output)
    ending = lack if outcome.exit_code == NOT_PRINTED else _ending(outcome, config)
    return HiddenTestResult(False, ending, output, outcome.limit == "time")


async def _run_cases(
    tests: ProgramTests, code: str, sandbox: Sandbox, config: SandboxConfig
) -> HiddenTestResult:
    """Runs the program on each input and compares outputs, ignoring spacing and blank lines."""

    def words(text: str) -> list[list[str]]:
        return [line.split() for line in text.splitlines() if line.strip()]

    await sandbox.write({"solution.py": textwrap.dedent(code).encode()})
    # The shell starts tail itself, since it can wait only for its own child.
    command = (
        f"exec 3> >(tail -c {min(_KEPT_BYTES, config.output_bytes // 2)} >/tmp/errors); "
        "python3 -I solution.py 2>&3 3>&- "
        "|| { s=$?; exec 3>&-; wait $!; cat /tmp/errors; exit $s; }"
    )
    for number, (given, wanted) in enumerate(tests.cases, 1):
        outcome = await sandbox.run(command, given.encode())
        if outcome.has_failed or words(outcome.output) != words(wanted):
            ending = _ending(outcome, config) if outcome.has_failed else "got other output"
            return HiddenTestResult(
                False, f"{ending}, on input {number}", outcome.output, outcome.limit == "time"
            )
    return HiddenTestResult(True, "passed")


def _ending(outcome: CommandResult, config: SandboxConfig) -> str:
    if outcome.limit == "time":
        return f"timed out after {config.timeout_s:g} s (sandbox.timeout_s)"
    if outcome.limit:
        return f"were ended at their limit (sandbox.{outcome.limit}_bytes)"
    return f"failed with exit status {outcome.exit_code}"


def has_closed_code(reply: str) -> bool:
    return "</answer>" in reply or (reply.count("```") or 1) % 2 == 0


def code_in(reply: str, tests: str) -> str:
    """Extracts the last code block that defines a tested name, else the last, else the reply."""
    reply = reply.replace("\r\n", "\n")
    reply = reply.rpartition("<answer>")[2].partition("</answer>")[0]
    parts = reply.split("```")
    if not parts[1:] or re.match(r"\n*(    |\t)(?![-*] )", reply):  # the reply continues a stub
        return parts[0]
    blocks = [re.sub(r"\A[ \t]*[\w+-]*[ \t]*\n", "", each) for each in parts[1::2]]
    used = set(re.findall(r"\w+", tests)) - {"check"}

    def worth(block: str) -> tuple[bool, bool]:
        defined = re.findall(r"(?m)^[ \t]*(?:async def|def|class) (\w+)", block)
        return bool(used.intersection(defined)), bool(block.strip())

    return max(reversed(blocks), key=worth)
