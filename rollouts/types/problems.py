"""A task that is a prompt, with the answer or the hidden tests that grade it."""

import warnings
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from rollouts.types.messages import Message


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


class Problem(Struct, frozen=True):
    messages: tuple[Message, ...]
    answer: Any = None
    """Without any working that its row gives. For code, the reference solution."""
    tests: Tests | None = None
    files: Mapping[str, bytes] = {}
    """What its workspace holds at first."""
    deliverables: tuple[str, ...] = ()
    """The files that a judge reads in place of the reply."""

    def reference_replies(self) -> list[str]:
        """Its answer in the usual forms, of which one should earn the full reward."""
        if self.answer is None or (self.tests and self.tests.is_on_workspace):
            return []
        answer = self.answer[0] if self.answer and isinstance(self.answer, list) else self.answer
        marked = [f"\\boxed{{{answer}}}\n#### {answer}", f"<answer>{answer}</answer>"]
        return [str(answer)] if self.tests else [*marked, str(answer)]
