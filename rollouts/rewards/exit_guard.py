"""The `sitecustomize` of a `test_command`: code under test cannot end its tests with status 0.

It acts only in pytest, in unittest, and in a script that asserts. A program that the tests start
may exit as it likes.
"""

import atexit
import builtins
import dis
import os
import sys
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn


def guard(test_files: list[str]) -> None:
    workspace, pid, real_exit = Path.cwd(), os.getpid(), os._exit
    is_runner = any(Path(each).name in ("pytest", "unittest") for each in sys.orig_argv[:3])
    name = sys.argv[0]
    script = Path(name).read_text(errors="replace") if os.path.normpath(name) in test_files else ""
    script = " ".join(sys.orig_argv) if name == "-c" else script
    if not (is_runner or "assert" in script):
        return
    main: list[FrameType] = []
    has_exited = [is_runner or "SystemExit" in script]

    def is_under_test(frame: FrameType) -> bool:
        file = Path(frame.f_code.co_filename)
        return file.is_relative_to(workspace) and str(file.relative_to(workspace)) not in test_files

    def fail() -> NoReturn:
        os.write(2, b"The code under test exited before the tests had ended.\n")
        real_exit(1)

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
