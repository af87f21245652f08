"""Hidden tests. They enter only a sandbox that is made for grading, and that no agent sees."""

import json
import re
import secrets
import warnings
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from rollouts.rewards.answers import after_reasoning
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


async def passes(tests: PythonTests | CommandTests, reply: str, sandbox: Sandbox) -> bool:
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


def code_in(reply: str, tests: str) -> str:
    """Its last fenced block that defines what the tests use, or its last one, or all of it."""
    reply = after_reasoning(reply).replace("\r\n", "\n")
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
