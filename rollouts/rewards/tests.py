"""Hidden tests. They enter only a sandbox that is made for grading, and that no agent sees."""

import json
import re
import secrets
import textwrap
import warnings
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from rollouts.sandbox.protocol import PathError, Sandbox

_RUNNER = Path(__file__).with_name("runner.py").read_text()


class PythonTests(Struct, frozen=True):
    """They pass only by checking something and reaching their end. An exit status means nothing."""

    source: str
    files: Mapping[str, bytes] = {}
    stub: str = ""
    """The beginning of the code, which a reply may go on from."""
    is_on_workspace: bool = False
    """They import the workspace's files. Otherwise they follow the code in the reply."""

    def flaw(self) -> str | None:
        try:
            with warnings.catch_warnings(action="ignore"):
                compile(self.source, "<tests>", "exec", dont_inherit=True)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            return f"has tests that are not valid Python: {error}"
        return None


class CommandTests(Struct, frozen=True):
    command: str
    files: Mapping[str, bytes]
    output: str
    """What it must print, besides exiting with 0."""
    is_on_workspace: bool = True

    def flaw(self) -> str | None:
        return "has a NUL in its test_command" if "\0" in self.command else None


class ProgramTests(Struct, frozen=True):
    """The reply is a program, run once for each input. What it must print stays outside."""

    cases: tuple[tuple[str, str], ...]
    is_on_workspace: bool = False

    def flaw(self) -> str | None:
        return None if self.cases else "has no inputs and outputs to test a program with"


Tests = PythonTests | CommandTests | ProgramTests


async def passes(tests: Tests, reply: str, sandbox: Sandbox) -> bool:
    if isinstance(tests, ProgramTests):
        return await _prints_all(tests, code_in(reply, ""), sandbox)
    try:
        await sandbox.write(tests.files)
    except PathError:  # the agent has left a link, or a full disk, in their way
        return False
    if isinstance(tests, CommandTests):
        outcome = await sandbox.run(tests.command)
        return outcome.exit_code == 0 and tests.output in outcome.output
    proof = secrets.token_hex(16)
    code = "" if tests.is_on_workspace else code_in(reply, tests.source)
    job = json.dumps([tests.stub, code, tests.source, proof])
    script = f"{_RUNNER}\nmain({job!r})\n".encode()
    return proof in (await sandbox.run("python3 -I -", script)).output


async def _prints_all(tests: ProgramTests, code: str, sandbox: Sandbox) -> bool:
    """The spacing within a line, and blank lines, make no difference."""

    def words(text: str) -> list[list[str]]:
        return [line.split() for line in text.splitlines() if line.strip()]

    try:
        await sandbox.write({"solution.py": textwrap.dedent(code).encode()})
    except PathError:
        return False
    for given, wanted in tests.cases:
        outcome = await sandbox.run("python3 -I solution.py 2>/dev/null", given.encode())
        if outcome.has_failed or words(outcome.output) != words(wanted):
            return False
    return True


def has_closed_code(reply: str) -> bool:
    return "</answer>" in reply or (reply.count("```") or 1) % 2 == 0


def code_in(reply: str, tests: str) -> str:
    """Its last fenced block that defines what the tests use, or its last one, or all of it."""
    reply = reply.replace("\r\n", "\n")
    reply = reply.rpartition("<answer>")[2].partition("</answer>")[0]
    parts = reply.split("```")
    if not parts[1:] or re.match(r"\n*(    |\t)(?![-*] )", reply):  # it goes on from a stub
        return parts[0]
    blocks = [re.sub(r"\A[ \t]*[\w+-]*[ \t]*\n", "", each) for each in parts[1::2]]
    used = set(re.findall(r"\w+", tests)) - {"check"}

    def worth(block: str) -> tuple[bool, bool]:
        defined = re.findall(r"(?m)^[ \t]*(?:async def|def|class) (\w+)", block)
        return bool(used.intersection(defined)), bool(block.strip())

    return max(reversed(blocks), key=worth)
