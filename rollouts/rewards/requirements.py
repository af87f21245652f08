"""Finds the packages and commands that hidden tests need and the sandbox lacks.

Only the task is consulted, and its tests on the untouched workspace. So a policy that breaks the
tests, or prints such an error itself, cannot turn its reward of 0 into a failed trajectory.
"""

import ast
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from rollouts.config.schema import SandboxConfig
from rollouts.rewards.tests import HiddenTestResult, run_tests
from rollouts.sandbox.protocol import Sandbox
from rollouts.types.problems import CommandTests, Problem, ProgramTests, PythonTests, Tests
from rollouts.types.tasks import FinalError

_PACKAGE = re.compile(
    r"(?m)^(?:(?:E +)?ModuleNotFoundError|\S*python[\d.]*): No module named '?(\w+)"
)
_COMMAND = re.compile(
    r"(?m)(?:^|: )'?([\w.+-]+)'?: (?:(?:command )?not found|No such file or directory)$"
)
_CHILD = re.compile(r"_execute_child\n.*\n(?:E +)?FileNotFoundError: .*: '([\w.+-]+)'")
_ONLY_BY_RUNNING = {
    "pytest plugin for": re.compile(r"(?m)^.*: error: unrecognized arguments: (--[\w-]+)"),
    "Node package": re.compile(r"Cannot find (?:module|package) '([^./'][^']*)'"),
}
_SKIPPED = re.compile(r"""importorskip\(\s*["'](\w+)""")
_STARTED = re.compile(r"""subprocess\.\w+\(\s*\[?["']([\w.+-]+)[\s"']""")
_WITHOUT = r"\b(remove|replace|drop|without|(not|no longer) (depend|use|import|need))\w*( \w+){0,3}"
_USUAL_FOR_SOLUTIONS = {"solution", "solutions", "submission", "answer", "main"}
_WELL_KNOWN = re.compile(
    "aiohttp|astropy|attrs?|boto3|bs4|celery|click|cryptography|cv2|dateutil|django|fastapi|flask"
    "|freezegun|grpc|httpx|hypothesis|jax|jinja2|jsonschema|lxml|matplotlib|mock|mypy|networkx|nltk"
    "|nose|numpy|openpyxl|pandas|parameterized|PIL|plotly|polars|psycopg2|pydantic|pygame|pylint"
    "|pymongo|pytest|pytz|redis|requests|responses|scipy|seaborn|selenium|setuptools|skimage"
    "|sklearn|sphinx|sqlalchemy|statsmodels|sympy|tensorflow|toml|torch|tornado|tox|xarray|yaml"
)
"""A prompt that names one of these means the existing package, not one for the policy to write."""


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


def may_lack_dependency(result: HiddenTestResult) -> bool:
    """Whether the tests failed in a way that a missing dependency could cause."""
    return not result.has_passed and bool(_named_in(result) or " skipped" in result.output)


def explains(dependency: MissingDependency, result: HiddenTestResult) -> bool:
    is_all_skipped = " skipped" in result.output and not re.search(
        r"\d (passed|failed)", result.output
    )
    return dependency in _named_in(result) or (dependency.kind == "package" and is_all_skipped)


async def missing_dependencies(
    problem: Problem, system_prompts: str, untouched: Sandbox, config: SandboxConfig
) -> tuple[list[MissingDependency], HiddenTestResult]:
    """Returns the tests' missing dependencies, and their result on the untouched workspace."""
    assert problem.tests
    result, missing = await run_tests(problem, "", untouched, config), []
    is_not_found = result.ending.endswith(" 127") or re.search(
        "Error 127|_execute_child", result.output
    )
    named = {each for each in _named_in(result) if is_not_found or each.kind != "command"}
    for each in sorted(named | dependencies_of(problem.tests)):
        if not _is_to_be_written(each, problem, system_prompts) and await _is_absent(
            each, untouched
        ):
            missing.append(each)
    return missing, result


def dependencies_of(tests: Tests) -> set[MissingDependency]:
    """The packages and commands that the tests' own text uses without a fallback."""
    sources = [tests.source, tests.stub] if isinstance(tests, PythonTests) else []
    files = {} if isinstance(tests, ProgramTests) else tests.files
    sources += [
        data.decode(errors="replace") for path, data in files.items() if path.endswith(".py")
    ]
    packages = {each for source in sources for each in _SKIPPED.findall(source)}
    for source in sources:
        with suppress(SyntaxError, ValueError, RecursionError):
            packages |= {each.partition(".")[0] for each in _imports(ast.parse(source))}
    line = tests.command if isinstance(tests, CommandTests) else ""
    if commands := _commands(line):
        packages.update(re.findall(r"\bpython[\d.]* -m (\w+)", line))
    commands += [each for source in sources for each in _STARTED.findall(source)]
    return {
        *(MissingDependency("package", each) for each in packages - sys.stdlib_module_names),
        *(MissingDependency("command", each) for each in commands),
    }


def _named_in(result: HiddenTestResult) -> set[MissingDependency]:
    patterns = [("package", _PACKAGE), ("command", _COMMAND), ("command", _CHILD)]
    return {
        MissingDependency(kind, name)
        for kind, pattern in (*patterns, *_ONLY_BY_RUNNING.items())
        for name in pattern.findall("" if result.has_passed else result.output)
    }


def _imports(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (each.name for each in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
        yield node.module
    elif not isinstance(node, ast.Try | ast.If):
        for child in ast.iter_child_nodes(node):
            yield from _imports(child)


def _commands(line: str) -> list[str]:
    """Returns the programs that a simple shell command runs, or [] for a complex one."""
    if re.search(
        r"\|\||\bPATH=|\bactivate\b|\binstall\b|<<|\b(if|for|case|function)\b.*[;\n]", line
    ):
        return []
    with suppress(ValueError):
        words = list(shlex.shlex(line, posix=True, punctuation_chars=True))
        firsts = (now for before, now in pairwise(["&&", *words]) if before in ("&&", ";", "|"))
        return [each for each in firsts if re.fullmatch(r"\w[\w.+-]*", each)]
    return []


async def _is_absent(dependency: MissingDependency, sandbox: Sandbox) -> bool:
    kind, name = dependency
    probes = {
        "package": f'python3 -c "import importlib.util as u; exit(not u.find_spec({name!r}))"',
        "command": f"command -v -- {name}",
    }
    return kind not in probes or (await sandbox.run(probes[kind])).exit_code == 1


def _is_to_be_written(dependency: MissingDependency, problem: Problem, system_prompts: str) -> bool:
    """Whether the task supplies the dependency, or asks the policy to write it or drop it."""
    if not (problem.tests and problem.tests.is_on_workspace):
        return dependency.name == "solution"  # the module that holds the reply's code
    name = re.escape(dependency.name)
    told = "\n".join([system_prompts, *(each.content for each in problem.messages)])
    paths = "\n".join([*problem.files, *getattr(problem.tests, "files", ())])
    if dependency.kind == "command":
        verbs = "write|create|implement|build|install"
        return bool(re.search(rf"(?i)/{name}\b|\b({verbs})\b[^.\n]*\b{name}\b", f"{told}\n{paths}"))
    is_a_file = re.search(rf"(?<![\w.-]){name}(\.py\b|\.js\b|/)", f"{told}\n{paths}")
    if is_a_file or dependency.name in _USUAL_FOR_SOLUTIONS:
        return True
    texts = {path: data.decode(errors="replace") for path, data in problem.files.items()}
    notes = [text for path, text in texts.items() if re.search(r"(?i)readme|\.(md|rst)$", path)]
    if not re.search(rf"(?i)(?<!\w){name}\b", "\n".join([told, *notes])):
        return False
    if dependency not in dependencies_of(problem.tests) and re.search(
        rf"(?i){_WITHOUT} `?{name}\b", told
    ):
        return True
    lists = [v for k, v in texts.items() if re.search(r"requirements.*\.txt$|pyproject|setup\.", k)]
    is_declared = re.search(rf"""(?im)(^|["']){name}\s*([<>=~\[]|$)""", "\n".join(lists))
    return not (is_declared or _WELL_KNOWN.fullmatch(dependency.name))
