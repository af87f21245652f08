"""A task that is a prompt, with the answer or the hidden tests that grade it."""

import warnings
from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct

from rollouts.types.messages import Message


class PythonTests(Struct, frozen=True):
    """Python tests, which pass only if they check something and end. Exit status is ignored."""

    source: str
    files: Mapping[str, bytes] = {}
    stub: str = ""
    """The start of the solution's code, which a reply may continue."""
    is_on_workspace: bool = False
    """Whether the tests import the workspace's files. If not, they run after the reply's code."""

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
    """What the command must print. It must also exit with status 0."""
    is_on_workspace: bool = True

    def flaw(self) -> str | None:
        return "has a NUL in its test_command" if "\0" in self.command else None


class ProgramTests(Struct, frozen=True):
    """Runs the reply as a program on each input. Expected outputs stay outside the sandbox."""

    cases: tuple[tuple[str, str], ...]
    is_on_workspace: bool = False

    def flaw(self) -> str | None:
        return None if self.cases else "has no inputs and outputs to test a program with"


class Image(Struct, frozen=True):
    """A container image that a task's sandbox is made from."""

    name: str
    """Empty for the sandbox's usual system."""
    workdir: str = ""
    """Where the workspace is. By default, the image's own working folder."""
    variables: dict[str, str] = {}


class TaskFile(Struct, frozen=True, array_like=True):
    data: bytes
    is_executable: bool = False


class HarborTask(Struct, frozen=True):
    image: Image
    files: dict[str, TaskFile]
    tests: dict[str, TaskFile]
    test_variables: dict[str, str]
    test_timeout_s: Annotated[float, Meta(gt=0, le=1e6)]


Tests = PythonTests | CommandTests | ProgramTests


class Problem(Struct, frozen=True):
    messages: tuple[Message, ...]
    answer: Any = None
    """The final answer, without the row's worked solution. For code, the reference solution."""
    tests: Tests | None = None
    files: Mapping[str, bytes] = {}
    """The files that the workspace starts with."""
    deliverables: tuple[str, ...] = ()
    """The files that a judge reads in place of the reply."""
    image: Image | None = None
    harbor: HarborTask | None = None

    def reference_replies(self) -> list[str]:
        """Returns the answer in the usual formats, one of which should earn the full reward."""
        if self.answer is None or (self.tests and self.tests.is_on_workspace):
            return []
        answer = self.answer[0] if self.answer and isinstance(self.answer, list) else self.answer
        marked = [f"\\boxed{{{answer}}}\n#### {answer}", f"<answer>{answer}</answer>"]
        return [str(answer)] if self.tests else [*marked, str(answer)]
