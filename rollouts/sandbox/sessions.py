"""The program inside the sandbox: it runs Python sessions, and prints what each statement gave.

It imports only what is built into the interpreter, since any other module may be the one that is
being repaired. It is never told what the outputs should be.
"""

import _signal  # type: ignore[import-not-found]
import io
import marshal
import os
import resource
import sys

MEMORY_BYTES = 2**31
STATEMENT_S = 2.0
MAX_OUTPUT_CHARS = 4000


def main() -> None:
    sessions, is_traced, folder = marshal.loads(sys.stdin.buffer.read())
    sys.path.append(folder)
    for kind, limit in ((resource.RLIMIT_AS, MEMORY_BYTES), (resource.RLIMIT_CORE, 0)):
        resource.setrlimit(kind, (limit, limit))
    _signal.signal(_signal.SIGALRM, _time_is_up)
    with os.fdopen(os.dup(1), "w") as out:
        os.dup2(2, 1)
        for setup, statements in sessions:
            names: dict[str, object] = {"__name__": "__main__"}
            for source in setup:
                _run(source, names, None)
            for source in statements:
                lines: set[str] = set()
                output = _run(source, names, lines if is_traced else None)
                for text in (output[:MAX_OUTPUT_CHARS], "\n".join(sorted(lines))):
                    print(text.encode(errors="replace").hex(), file=out, flush=True)
        loaded = {getattr(each, "__file__", None) or "" for each in list(sys.modules.values())}
        print("\n".join(sorted(loaded)).encode().hex(), file=out)
    os._exit(0)  # or it would wait for any thread that a session has left


def _run(source: str, names: dict[str, object], lines: set[str] | None) -> str:
    def trace(frame: "object", event: str, _: object) -> object:
        code = frame.f_code  # type: ignore[attr-defined]
        if event == "line" and lines is not None:
            lines.add(f"{code.co_filename}:{frame.f_lineno}")  # type: ignore[attr-defined]
        return trace if code.co_filename.startswith("/") else None

    sys.stdout = printed = io.StringIO()
    try:
        code = compile(source, "<stdin>", "single")
        _signal.setitimer(_signal.ITIMER_REAL, STATEMENT_S)
        sys.settrace(None if lines is None else trace)  # type: ignore[arg-type]
        exec(code, names)
    except BaseException as error:
        return f"{printed.getvalue()}{type(error).__name__}: {error}\n"
    finally:
        sys.settrace(None)
        _signal.setitimer(_signal.ITIMER_REAL, 0)
    return printed.getvalue()


def _time_is_up(*_: object) -> None:
    raise KeyboardInterrupt("it took too long")


if __name__ == "__main__":
    main()
