"""Prepares a workspace and a `test_command`, so that only the policy's work decides the result."""

import re
import shlex
from os.path import normpath
from pathlib import Path, PurePosixPath

from rollouts.sandbox.protocol import Sandbox
from rollouts.types.problems import CommandTests, Problem

_EXIT_GUARD = Path(__file__).with_name("exit_guard.py").read_text()
_RUNNER_FILES = (
    *("conftest.py", "pytest.ini", ".pytest.ini", "sitecustomize.py"),
    *("pytest.py", "pytest", "_pytest", "unittest.py", "unittest"),
)
"""Files that configure a test runner, or would be imported in its place."""


async def prepare(tests: CommandTests, problem: Problem, sandbox: Sandbox) -> tuple[str, str]:
    """Writes the tests' files. Returns the command to run, and the text of its `sitecustomize`.

    The test runner's files are reset to the task's originals, unless the task is about them.
    """
    told = "\n".join(each.content for each in problem.messages)
    folders = {part for path in problem.files for part in PurePosixPath(path).parts[:-1]}
    names = [e for e in _RUNNER_FILES if e not in folders and not ("." in e and e in told)]
    if re.search(r"python|pytest", tests.command):
        paths = [*(f"./{each}" for each in names), *["*/conftest.py"] * ("conftest.py" in names)]
        found = " -o ".join(f"-path {shlex.quote(each)}" for each in paths)
        await sandbox.run(f"find . \\( {found} \\) -prune -exec rm -rf {{}} +")
        await sandbox.write({k: v for k, v in problem.files.items() if Path(k).name in names})
    await sandbox.write(tests.files)
    words = {normpath(each) for each in tests.command.split()}
    given = {normpath(path): data for path, data in (*problem.files.items(), *tests.files.items())}
    scripts = [path for path in words & given.keys() if given[path].startswith(b"#!")]
    command = re.sub(r"\bPYTHONPATH=", "PYTHONPATH=$ROLLOVER_GUARD:", tests.command)
    if re.search(r"\|\s*(tail|tee|cat)\b", command):  # such a pipe hides the tests' exit status
        command = f"set -o pipefail; {command}"
    if scripts:
        command = f"chmod +x -- {shlex.join(scripts)} 2>&-; {command}"
    checking = [e for e in words & given.keys() if re.search(rb"(?m)^assert ", given[e])]
    return command, f"{_EXIT_GUARD}\nguard({[*map(normpath, tests.files), *checking]!r})\n"
