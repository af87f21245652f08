"""The built-in environment of code repair: one module has a fault, and hidden tests grade it.

The sandbox holds neither the module's original nor the tests' expected outputs. Those are compared
outside it, so code that exits early, or reads the tests, gains nothing.
"""

import ast
import asyncio
import re
from textwrap import dedent

from msgspec import Struct

from rollouts.sandbox import python
from rollouts.sandbox.bubblewrap import sandbox_problem
from rollouts.sandbox.python import Module, Session, run_sessions
from rollouts.types.synthesized import SynthesizedRow
from rollouts.types.tasks import EnvError, EnvHistory, Step

SHOWN_LINES = 60
FOUND_LINES = 20
MAX_OUTPUT_CHARS = 2000

TOOLS = """\
{path} has {lines} lines. Reply with one command:
show <first line> <last line>
find <text>
replace <line> <new text>, which keeps the line's indentation
run <Python code, on any number of lines>
submit, to have the file tested"""

_COMMAND = re.compile(r"^[ \t`*>]*(show|find|replace|run|submit)\b:?[ \t]*((?s:.*))", re.I | re.M)


class RepairBundle(Struct, frozen=True):
    python: str
    module: Module
    packages: tuple[str, ...]
    tests: tuple[Session, ...]
    expected: list[list[str | None]]


def repair_bundle_problem(repair_bundle: RepairBundle) -> str | None:
    """Why the repair task cannot run on this machine, or None if it can."""
    if repair_bundle.python != python.VERSION:
        return f"it was made for Python {repair_bundle.python}, and this is {python.VERSION}."
    if not python.installed(repair_bundle.module.path).is_file():
        return f"the package that has {repair_bundle.module.path} is not installed."
    return sandbox_problem()


class RepairEnv:
    def __init__(self, row: SynthesizedRow, repair_bundle: RepairBundle) -> None:
        self._row, self._repair_bundle = row, repair_bundle
        self._lines: list[str] = []
        self._turns = 0

    async def reset(self, seed: int) -> Step:
        if problem := repair_bundle_problem(self._repair_bundle):
            raise EnvError(f"a repair task cannot be played: {problem}")
        self._lines, self._turns = self._repair_bundle.module.source.split("\n"), 0
        return Step(f"{self._row.prompt}\n\n{self._tools()}", 0.0)

    async def resume(self, past: EnvHistory) -> None:
        await self.reset(past.seed)
        self._turns = len(past.replies)
        for name, argument in map(_parse, past.replies):
            if name == "replace":
                self._replace(argument.partition("\n")[0])

    async def step(self, action: str) -> Step:
        self._turns += 1
        name, argument = _parse(action)
        tools = {"show": self._show, "find": self._find, "replace": self._replace}
        if name == "submit":
            results = await self._run(*self._repair_bundle.tests)
            return Step("", float(results == self._repair_bundle.expected), terminated=True)
        if name == "run":
            code = dedent(re.sub(r"(?m)^```\w*$", "", argument)).strip()
            [outputs] = await self._run(Session((), _statements(code)))
            printed = "".join(filter(None, outputs))[:MAX_OUTPUT_CHARS]
            observation = printed + "(Python ended.)" * (None in outputs) or "(no output)"
        else:
            observation = tools[name](argument.partition("\n")[0]) if name else self._tools()
        return Step(observation, 0.0, truncated=self._turns >= self._row.max_turns)

    async def close(self) -> None:
        """There is nothing to close, as each sandbox lasts for only one command."""

    async def _run(self, *sessions: Session) -> list[list[str | None]]:
        module = Module(self._repair_bundle.module.path, "\n".join(self._lines))
        packages = self._repair_bundle.packages
        return (await asyncio.to_thread(run_sessions, sessions, packages, module)).outputs

    def _tools(self) -> str:
        return TOOLS.format(path=self._repair_bundle.module.path, lines=len(self._lines))

    def _show(self, argument: str) -> str:
        first, *others = [max(1, int(each)) for each in re.findall(r"\d{1,9}", argument)] or [1]
        last = min(*others[:1], first + SHOWN_LINES - 1, len(self._lines))
        return self._numbered(list(range(first, last + 1))) or "There are no such lines."

    def _find(self, text: str) -> str:
        found = [number for number, line in enumerate(self._lines, 1) if text.strip() in line]
        return self._numbered(found[:FOUND_LINES]) or "No line has that."

    def _replace(self, argument: str) -> str:
        given = re.match(r"(\d{1,9}):? ?(.*)", argument)
        if not (given and 0 < (number := int(given[1])) <= len(self._lines)):
            return "There is no such line."
        old = self._lines[number - 1]
        self._lines[number - 1] = old[: len(old) - len(old.lstrip())] + given[2].strip()
        return self._numbered([number])

    def _numbered(self, numbers: list[int]) -> str:
        return "\n".join(f"{number} {self._lines[number - 1]}" for number in numbers)


def _statements(code: str) -> tuple[str, ...]:
    """Split code into statements, so that each prints its value as in the Python REPL."""
    try:
        return tuple(f"{ast.unparse(each)}\n" for each in ast.parse(code).body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return (code,)


def _parse(action: str) -> tuple[str, str]:
    command = _COMMAND.search(action)
    return (command[1].lower(), command[2]) if command else ("", "")
