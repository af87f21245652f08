"""Runs this Python in a sandbox, where no second copy of the standard library is visible."""

import marshal
import os
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from rollouts.sandbox.bubblewrap import Bounds, run
from rollouts.sandbox.mounts import Mounts

VERSION = "{}.{}".format(*sys.version_info)
TIMEOUT_S = 30.0

_PROGRAM = Path(__file__).with_name("sessions.py")
_STANDARD = Path(os.__file__).resolve().parent
_INSTALLED = Path(sysconfig.get_path("purelib"))
_PACKAGES = Path("/packages")
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "HOME": "/tmp", "OMP_NUM_THREADS": "1"}


class Session(Struct, frozen=True):
    setup: tuple[str, ...]
    """Statements whose outputs and errors are ignored."""
    statements: tuple[str, ...]


class Module(Struct, frozen=True):
    """A module's source, which replaces the installed module in the sandbox."""

    path: str
    """Relative to the standard library's root, or to site-packages."""
    source: str


class SessionOutputs(NamedTuple):
    outputs: list[list[str | None]]
    """The output of each statement of each session, or None if it was not reached."""
    lines: list[list[set[tuple[str, int]]]]
    """The (module path, line number) pairs that each statement executed, if traced."""
    packages: tuple[str, ...]
    """The installed packages that were imported."""


def run_sessions(
    sessions: Sequence[Session],
    packages: Sequence[str] | None,
    module: Module | None = None,
    is_traced: bool = False,
) -> SessionOutputs:
    """Run the sessions, blocking. If `packages` is None, every installed package is visible."""
    job = marshal.dumps(([(e.setup, e.statements) for e in sessions], is_traced, str(_PACKAGES)))
    command = [os.path.realpath(sys.executable), "-SBP", "-c", _PROGRAM.read_text()]
    printed = run(command, _mounts(packages, module), job, Bounds(TIMEOUT_S), _ENVIRONMENT).output
    texts = map(_unhexed, printed.split(b"\n")[:-1])
    transcript = SessionOutputs([], [], ())
    for session in sessions:
        count = 2 * len(session.statements)
        pairs: list[str | None] = [*islice(texts, count), *[None] * count][:count]
        transcript.outputs.append(pairs[::2])
        transcript.lines.append([_lines(each or "") for each in pairs[1::2]])
    files = (Path(each) for each in (next(texts, None) or "").split("\n"))
    used = {e.parts[2].partition(".")[0] for e in files if _PACKAGES in e.parents}
    return transcript._replace(packages=tuple(sorted(used)))


def installed(path: str) -> Path:
    return _STANDARD / path if (_STANDARD / path).is_file() else _INSTALLED / path


def _mounts(packages: Sequence[str] | None, module: Module | None) -> Mounts:
    system = _system()
    bound, files = dict(system.bound), {}
    if packages is None:
        bound[str(_PACKAGES)] = str(_INSTALLED)
    for name in filter(str.isidentifier, packages or ()):
        for each in (_INSTALLED / name, *_INSTALLED.glob(f"{name}[.-]*")):
            bound[str(_PACKAGES / each.name)] = str(each)
    if module:
        original = installed(module.path)
        inside = original if _STANDARD / module.path == original else _PACKAGES / module.path
        files[str(inside)] = module.source.encode(errors="replace")
        for compiled in original.parent.glob(f"__pycache__/{original.stem}.*"):
            if inside.parent != _PACKAGES:  # where no such folder is mounted
                files[str(inside.parent / "__pycache__" / compiled.name)] = b""
    return Mounts(bound, system.emptied, files)


@cache
def _system() -> Mounts:
    """Mounts for the interpreter and shared libraries, with any other Python among them hidden."""
    triplet = sysconfig.get_config_var("MULTIARCH") or "none"
    roots = [Path("/lib"), Path("/usr/lib")]
    libraries = [each / triplet for each in roots if (each / triplet).is_dir()] or roots
    libraries += [Path("/lib64"), Path("/usr/lib64")]
    if sys.base_prefix != "/usr":
        libraries.append(Path(sys.base_prefix).resolve() / "lib")
    single = [Path(sys.executable).resolve(), Path("/etc/ld.so.cache"), *roots[0].glob("ld-*")]
    others = [each for folder in libraries for each in folder.glob("py*[0-9]*")]
    within = [_STANDARD / name for name in ("site-packages", "test", "ensurepip")]
    return Mounts(
        {str(each): str(each) for each in (*libraries, *single, _STANDARD)},
        [
            str(e)
            for e in (*others, *within)
            if e.is_dir() and not e.is_symlink() and e != _STANDARD
        ],
    )


def _unhexed(line: bytes) -> str | None:
    with suppress(ValueError):
        return bytes.fromhex(line.decode()).decode()
    return None


def _lines(text: str) -> set[tuple[str, int]]:
    places = (line.rpartition(":") for line in text.split("\n"))
    return {
        (file[len(root) :], int(number))
        for file, _, number in places
        for root in (f"{_STANDARD}/", f"{_PACKAGES}/")
        if file.startswith(root) and ".." not in file and number.isdecimal()
    }
