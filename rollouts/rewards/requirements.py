"""Finds the packages and commands that hidden tests lack, whatever the policy does.

Only the task is consulted, and its tests on the untouched workspace. So a policy that breaks the
tests, or prints such an error itself, cannot turn its 0 into a failure.
"""

import ast
import re
import shlex
import sys
from contextlib import suppress
from typing import NamedTuple

from rollouts.config.schema import SandboxConfig
from rollouts.rewards.tests import HiddenTestResult, run_tests
from rollouts.sandbox.protocol import Sandbox
from rollouts.types.problems import CommandTests, Problem, PythonTests, Tests
from rollouts.types.tasks import FinalError

_PACKAGE = re.compile(
    r"(?m)^(?:(?:E +)?ModuleNotFoundError|\S*python[\d.]*): No module named '?(\w+)"
)
_COMMAND = re.compile(
    r"(?m)(?:^|: )'?([\w.+-]+)'?: (?:(?:command )?not found|No such file or directory)$"
)
_CHILD = re.compile(r"_execute_child\n.*\n(?:E +)?FileNotFoundError: .*: '([\w.+-]+)'")
_USUAL_FOR_SOLUTIONS = {"solution", "solutions", "submission", "answer", "main"}
_WELL_KNOWN = re.compile(
    "aiohttp|astropy|attrs?|boto3|bs4|celery|click|cryptography|cv2|dateutil|django|fastapi|flask"
    "|freezegun|grpc|httpx|hypothesis|jax|jinja2|jsonschema|lxml|matplotlib|mock|mypy|networkx|nltk"
    "|nose|numpy|openpyxl|pandas|parameterized|PIL|plotly|polars|psycopg2|pydantic|pygame|pylint"
    "|pymongo|pytest|pytz|redis|requests|responses|scipy|seaborn|selenium|setuptools|skimage"
    "|sklearn|sphinx|sqlalchemy|statsmodels|sympy|tensorflow|toml|torch|tornado|tox|xarray|yaml"
)
"""A prompt that names one of these speaks of the package, and does not ask for it to be written."""


class MissingDependencyError(FinalError):
    """The task's tests cannot run here."""


class MissingDependency(NamedTuple):
    kind: str
    name: str

    def __str__(self) -> str:
        return (
            f"the tests need the {self.kind} {self.name}, which the sandbox lacks. Install it "
            "beside Rollover, or add it with sandbox.mounts or sandbox.template"
        )


def dependencies_named_in(verdict: HiddenTestResult) -> set[MissingDependency]:
    """Those of which failed tests complain."""
    output = "" if verdict.has_passed else verdict.output
    is_not_found = verdict.ending.endswith(" 127") or "Error 127" in output
    commands = [*(_COMMAND.findall(output) if is_not_found else ()), *_CHILD.findall(output)]
    return {
        *(MissingDependency("package", each) for each in _PACKAGE.findall(output)),
        *(MissingDependency("command", each) for each in commands),
    }


async def missing_dependencies(
    problem: Problem, system_prompts: str, untouched: Sandbox, config: SandboxConfig
) -> tuple[list[MissingDependency], HiddenTestResult]:
    """And the tests' verdict where nothing has been done."""
    assert problem.tests
    verdict, lacks = await run_tests(problem.tests, "", untouched, config), []
    for each in sorted(
        {
            *dependencies_named_in(verdict),
            *(MissingDependency("package", e) for e in imports_of(problem.tests)),
        }
    ):
        finding = f"import importlib.util as u; exit(not u.find_spec({each.name!r}))"
        probe = (
            f'python3 -c "{finding}"' if each.kind == "package" else f"command -v -- {each.name}"
        )
        if (
            not _is_to_be_written(each, problem, system_prompts)
            and (await untouched.run(probe)).exit_code == 1
        ):
            lacks.append(each)
    return lacks, verdict


def imports_of(tests: Tests) -> set[str]:
    """The packages outside the standard library that they import at their top level."""
    sources: list[str | bytes] = (
        [tests.source, tests.stub] if isinstance(tests, PythonTests) else []
    )
    if isinstance(tests, CommandTests):
        with suppress(ValueError):
            sources += [tests.files[e] for e in shlex.split(tests.command) if e in tests.files]
    names = []
    for source in sources:
        with suppress(SyntaxError, ValueError, RecursionError):
            for node in ast.parse(source).body:
                if isinstance(node, ast.Import):
                    names += [each.name for each in node.names]
                elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                    names.append(node.module)
    return {each.partition(".")[0] for each in names} - sys.stdlib_module_names


def _is_to_be_written(lack: MissingDependency, problem: Problem, system_prompts: str) -> bool:
    """Whether the task has it, or tells the policy of it as something other than a dependency."""
    if not (problem.tests and problem.tests.is_on_workspace):
        return lack.name == "solution"  # the reply's code
    name, told = (
        re.escape(lack.name),
        "\n".join([system_prompts, *(e.content for e in problem.messages)]),
    )
    paths = [*problem.files, *getattr(problem.tests, "files", ())]
    as_file = rf"(?m)(?<![\w.-]){name}(\.py\b|/)" if lack.kind == "package" else rf"(?m)/{name}\b"
    if re.search(as_file, "\n".join([told, *paths])) or lack.name in _USUAL_FOR_SOLUTIONS:
        return True
    if lack.kind == "command":
        return bool(
            re.search(rf"(?i)\b(write|create|implement|build|install)\b[^.\n]*\b{name}\b", told)
        )
    texts = {path: data.decode(errors="replace") for path, data in problem.files.items()}
    declared = [
        v for k, v in texts.items() if re.search(r"requirements.*\.txt$|pyproject|setup\.", k)
    ]
    is_dependency = re.search(rf"""(?im)(^|["']){name}\s*([<>=~\[]|$)""", "\n".join(declared))
    is_named = re.search(rf"\b{name}\b", "\n".join([told, *texts.values()]))
    return bool(is_named) and not (is_dependency or _WELL_KNOWN.fullmatch(lack.name))
