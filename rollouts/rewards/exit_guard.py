"""The `sitecustomize` of a `test_command`: code under test cannot exit from or skip its tests.

It acts only in pytest, in unittest, and in a script that asserts. A program that the tests start
may exit as it likes. It is also a pytest plugin, which fails a session in which no test passed.

PYTEST_DONT_REWRITE
"""

import atexit
import builtins
import dis
import importlib
import os
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

_TEST_CODE = re.compile(r"(^|/)(test[^/]*/|test[^/]*$|[^/]*_test\.py$|conftest\.py$)")
_WORKSPACE = Path(os.environ.get("ROLLOVER_WORKSPACE", ""))
_test_files: list[str] = []
_passed: list[object] = []


def is_under_test(frame: FrameType) -> bool:
    file = Path(frame.f_code.co_filename)
    name = str(file.relative_to(_WORKSPACE)) if file.is_relative_to(_WORKSPACE) else None
    return bool(name and name not in _test_files and not _TEST_CODE.search(name))


def fail(real_exit: Callable[[int], NoReturn] = os._exit) -> NoReturn:
    os.write(2, b"The code under test exited from its tests, or skipped them.\n")
    real_exit(1)


def forbid_raising(kind: type[BaseException]) -> None:
    """Fails the tests if code under test creates this exception, directly or through a library."""
    original = kind.__init__

    def guarded(self: BaseException, *arguments: Any, **keywords: Any) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(None))
        own = (e for e in frames if Path(e.f_code.co_filename).is_relative_to(_WORKSPACE))
        if (innermost := next(own, None)) and is_under_test(innermost):
            fail()
        original(self, *arguments, **keywords)

    setattr(kind, "__init__", guarded)  # noqa: B010


def pytest_configure() -> None:
    os.environ.pop("PYTEST_PLUGINS", None)  # a process that the tests start may lack this module
    pytest = sys.modules["pytest"]
    for each in (pytest.skip, pytest.xfail, pytest.exit):
        forbid_raising(each.Exception)


def pytest_runtest_logreport(report: Any) -> None:
    _passed.extend([report.nodeid] * (report.when == "call" and report.passed))


def pytest_sessionfinish(session: Any) -> None:
    if session.testscollected and not (
        _passed or session.exitstatus or session.config.option.collectonly
    ):
        session.exitstatus = 5  # pytest's exit status for "no tests"


def guard(test_files: list[str]) -> None:
    pid, real_exit, name = os.getpid(), os._exit, sys.argv[0]
    is_runner = any(Path(each).name in ("pytest", "unittest") for each in sys.orig_argv[:3])
    script = " ".join(sys.orig_argv) if name == "-c" else ""
    if name.endswith(".py") and (file := Path(name).resolve()).is_file():
        own = os.path.relpath(file, _WORKSPACE)
        if own in test_files or _TEST_CODE.search(own):
            script = file.read_text(errors="replace")
    if not (is_runner or "assert" in script):
        return
    _test_files.extend(test_files)
    if is_runner:
        os.environ["PYTEST_PLUGINS"] = __name__
    if is_runner or "unittest" in script:
        forbid_raising(importlib.import_module("unittest").SkipTest)
    main: list[FrameType] = []
    has_exited = [is_runner or "SystemExit" in script]

    def exit_at_once(status: int) -> NoReturn:
        if os.getpid() == pid and is_under_test(sys._getframe(1)):
            fail()
        real_exit(status)

    def exit_by_raising(status: Any = None) -> NoReturn:
        has_exited[0] |= not is_under_test(sys._getframe(1))
        raise SystemExit(status)

    def note_main(frame: FrameType, event: str, _: object) -> None:
        if frame.f_globals.get("__name__") == "__main__":
            main.append(frame)
            sys.setprofile(None)

    @atexit.register
    def check_end() -> None:
        for frame in (
            () if has_exited[0] or os.getpid() != pid or hasattr(sys, "last_value") else main
        ):
            if not dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"):
                fail()

    for module in (os, sys.modules["posix"]):
        vars(module)["_exit"] = exit_at_once
    vars(sys)["exit"] = vars(builtins)["exit"] = vars(builtins)["quit"] = exit_by_raising
    sys.setprofile(note_main)
