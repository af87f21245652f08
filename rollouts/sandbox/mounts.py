"""The files that a confined command sees: programs and libraries, and nothing beside them."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import rollouts

_INSTALLATION = ("bin", "lib", "lib64", "libexec", "pyvenv.cfg")
_SYSTEM = (*_INSTALLATION, "sbin", "include", "share")
_SETTINGS = ("alternatives", "ld.so.cache", "localtime", "services", "protocols")


class Mounts(NamedTuple):
    """A sandbox's files, read-only except the workspace. `emptied` and `files` cover `bound`."""

    bound: Mapping[str, str] = {}
    """The host path for each path in the sandbox. Missing host paths are skipped."""
    emptied: Sequence[str] = ()
    files: Mapping[str, bytes] = {}
    links: Mapping[str, str] = {}
    """Symbolic links to create, which cost far less than mounts."""
    folders: Sequence[str] = ()
    """Folders to create first, open to all users. Those that bubblewrap makes itself are not."""
    workspace: Path | None = None
    """The writable folder. Without one, the command cannot start processes or threads."""
    workdir: str = "/workspace"
    """Where the command sees it."""
    scratch: Sequence[str] = ("/tmp",)
    """Empty folders that last for one command."""


def system_mounts(extra: Iterable[str], hidden: Iterable[str], uid: int, gid: int) -> Mounts:
    """The system's programs, this Python with its packages, and the `extra` paths.

    Each `hidden` path is masked wherever a mount would expose it. So are Rollover's own packages,
    as their task generators contain the expert solutions.
    """
    present = {*_system_paths(), *(each for each in map(Path, extra) if each.exists())}
    targets = {each: each.resolve() for each in present}
    links = {e: targets[e] for e in _system_paths() if e.is_symlink() and targets[e] in present}
    bound = sorted(present - links.keys())
    ours = (Path(rollouts.__file__).parents[1] / name for name in ("rollouts", "synth"))
    shown = {
        str(path / secret.relative_to(targets[path])): secret.is_dir()
        for secret in map(Path.resolve, (*map(Path, hidden), *ours))
        for path in bound
        if secret.is_relative_to(targets[path]) and secret.exists()
    }
    return Mounts(
        bound={str(each): str(each) for each in bound},
        emptied=[path for path, is_folder in shown.items() if is_folder],
        files={
            "/etc/passwd": f"agent:x:{uid}:{gid}::/tmp:/bin/bash\n".encode(),
            "/etc/group": f"agent:x:{gid}:\n".encode(),
            "/etc/hosts": b"127.0.0.1 localhost sandbox\n",
            **{path: b"" for path, is_folder in shown.items() if not is_folder},
        },
        links={str(path): str(target) for path, target in links.items()},
        folders=sorted({str(each) for path in present for each in path.parents[:-1]}),
    )


def installation_of(program: Path) -> list[str]:
    """Paths to mount for a program: its installation, its link target's and its interpreter's."""
    with program.open("rb") as file:
        first_line = file.readline(4096)
    words = first_line[2:].split() if first_line.startswith(b"#!") else []
    programs = [program, *(Path(os.fsdecode(each)) for each in words[:1])]
    programs += [each.with_name("python") for each in programs]  # a venv links to its base
    found = [e for one in programs if one.exists() for e in (one, one.resolve())]
    roots = {each.parents[1] for each in found if each.parent.name == "bin"}
    paths = [str(root / name) for root in sorted(roots) for name in _INSTALLATION]
    return paths if program.parent.name == "bin" else [*paths, str(program)]


@cache
def _system_paths() -> frozenset[Path]:
    roots = {"/", "/usr", "/usr/local", sys.base_prefix, sys.prefix}
    roots.add(str(Path(sys.executable).resolve().parents[1]))
    paths = {Path(root, name) for root in roots for name in _SYSTEM}
    paths = (paths - {Path("/share"), Path("/include")}) | {Path("/etc", e) for e in _SETTINGS}
    return frozenset(each for each in paths if each.is_file() or any(each.glob("*")))
