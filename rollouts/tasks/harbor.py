"""Reads Harbor's task folders as rows, and refuses a task that a sandbox could not honour.

A row holds all that an episode needs, since other nodes do not see the folder. It has no solution.
"""

import json
import posixpath
import re
import shlex
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from rollouts.base.errors import InputError
from rollouts.base.row_keys import lookup
from rollouts.types.problems import HarborTask, Image, TaskFile
from rollouts.types.tasks import Task

MAX_BYTES = 20_000_000
_CANARY = re.compile(r"\A(\s*(<!--.*canary.*-->|#.*canary.*)\n)+\s*", re.I)
_IGNORED = ("CMD", "ENTRYPOINT", "EXPOSE", "LABEL", "MAINTAINER", "STOPSIGNAL")
_UNSUPPORTED = {
    "steps": "has several steps",
    "environment.gpus": "needs a GPU",
    "environment.tpu": "needs a TPU",
    "environment.mcp_servers": "has MCP servers in its container",
    "environment.healthcheck": "waits for a service",
    "verifier.environment": "has a separate container for its tests",
    "verifier.collect": "collects files from services",
}


def read_harbor(folder: Path, images: Mapping[str, str]) -> list[Task]:
    """One task's folder, or any above some."""
    found = {each.parent for each in folder.rglob("task.toml")}
    tasks = []
    for own in (each for each in sorted(found) if found.isdisjoint(each.parents)):
        name = own.name if own == folder else own.relative_to(folder).as_posix()
        try:
            tasks.append(Task(name, json.dumps({"id": name} | _row(own, name, images))))
        except (ValueError, OSError, TypeError, AttributeError) as error:
            raise InputError(f"{own}: {str(error).removesuffix('.')}.") from error
    if not tasks:
        raise InputError(f"{folder}: holds no Harbor task, which is a folder with a task.toml.")
    return tasks


def _row(folder: Path, name: str, images: Mapping[str, str]) -> dict[str, Any]:
    settings = tomllib.loads((folder / "task.toml").read_text("utf-8-sig"))
    environment, verifier = settings.get("environment", {}), settings.get("verifier", {})
    _refuse_unsupported(folder, settings)
    for needed in ("instruction.md", "tests/test.sh"):
        if not (folder / needed).is_file():
            raise ValueError(f"has no {needed}")
    context, files = folder / "environment", dict[str, TaskFile]()
    image = Image(name if name in images else environment.get("docker_image", ""))
    if not (context / "Dockerfile").exists():
        files = _files(context, "")
    elif not image.name:
        image, files = _without_building(context, name, environment.get("workdir", ""))
    workdir = environment.get("workdir") or image.workdir
    variables = image.variables | _literal(environment.get("env", {}))
    task = HarborTask(
        Image(image.name, workdir or ("" if image.name else "/app"), variables),
        files,
        _files(folder / "tests", ""),
        _literal(verifier.get("env", {})),
        verifier.get("timeout_sec", 600.0),
    )
    if sum(len(each.data) for each in (*task.files.values(), *task.tests.values())) > MAX_BYTES:
        raise ValueError(f"has over {MAX_BYTES:,} bytes of files. Put the large ones in its image")
    prompt = _CANARY.sub("", (folder / "instruction.md").read_text("utf-8-sig"))
    row = msgspec.to_builtins(task)
    msgspec.convert(row, HarborTask)
    return {"prompt": prompt, "harbor": row}


def _refuse_unsupported(folder: Path, settings: dict[str, Any]) -> None:
    problems = [problem for key, problem in _UNSUPPORTED.items() if lookup(settings, key)]
    problems += ["is for Windows"] * (settings.get("environment", {}).get("os") == "windows")
    if settings.get("verifier", {}).get("environment_mode") == "separate":
        problems.append(_UNSUPPORTED["verifier.environment"])
    problems += ["starts several containers" for _ in folder.glob("environment/*compose.y*ml")]
    if problems:
        raise ValueError(
            f"{problems[0]}, which a sandbox cannot honour. Leave the task out, or run Harbor's "
            "own agent on it, as an outside agent with confined = false"
        )


def _without_building(
    context: Path, name: str, own_workdir: str
) -> tuple[Image, dict[str, TaskFile]]:
    """A Dockerfile that only names an image, sets variables and copies into the task's workdir."""
    base, workdir, variables, copies = "", "", dict[str, str](), list[tuple[str, str]]()
    folders = set[str]()
    text = (context / "Dockerfile").read_text("utf-8-sig").replace("\\\n", " ")
    refusal = (
        "has a Dockerfile with `{}`, and Rollover builds no image. Build it, as with `docker build "
        f'--output type=oci,dest=image.tar`, and add {json.dumps(name)} = "image.tar" to '
        "[sandbox.images]. For E2B, name its template there"
    )
    for line in (e.strip() for e in text.splitlines() if e.strip() and e.strip()[0] != "#"):
        verb = line.split()[0].upper()
        is_simple = verb in ("FROM", "WORKDIR", "ENV", "COPY") and not re.search(
            r"[$*\[]|\s--", line
        )
        words = shlex.split(line)[1:] if is_simple else []
        if verb == "FROM" and words and not base:
            base = words[0]
        elif verb == "WORKDIR" and words:
            workdir = posixpath.normpath(posixpath.join(workdir or "/", words[0]))
            folders.add(workdir)
        elif verb == "ENV" and words:
            pairs = words if "=" in words[0] else [f"{words[0]}={' '.join(words[1:])}"]
            variables |= {each.partition("=")[0]: each.partition("=")[2] for each in pairs}
        elif verb == "COPY" and words[1:]:
            copies += [(each, posixpath.join(workdir or "/", words[-1])) for each in words[:-1]]
        elif verb not in _IGNORED:
            raise ValueError(refusal.replace("{}", line[:60]))
    if copies and any(context.glob("*.dockerignore")):
        raise ValueError(refusal.replace("`{}`", "a .dockerignore"))
    files, workdir = dict[str, TaskFile](), posixpath.normpath(own_workdir or workdir or "/")
    for source, target in copies:
        if not (path := (context / source.lstrip("/")).resolve()).is_relative_to(context.resolve()):
            raise ValueError(f"copies {source}, which is outside its environment folder")
        if path.is_file() and (target.endswith(("/", "/.")) or target in folders):
            target = posixpath.join(target, path.name)
        inside = posixpath.relpath(target, workdir)
        if workdir == "/" or inside.startswith("..") or not path.exists():
            raise ValueError(refusal.replace("{}", f"COPY {source} {target}"))
        files |= _files(path, inside)
    return Image(base, workdir if workdir != "/" else "", variables), files


def _files(path: Path, target: str) -> dict[str, TaskFile]:
    """A file, or those in a folder, by their paths under `target`. Links are left out."""
    found = [path] if path.is_file() else sorted(path.rglob("*"))
    return {
        posixpath.normpath(posixpath.join(target, each.relative_to(path))): TaskFile(
            each.read_bytes(), bool(each.stat().st_mode & 0o100)
        )
        for each in found
        if each.is_file() and not each.is_symlink()
    }


def _literal(variables: Mapping[str, str]) -> dict[str, str]:
    """`${NAME:-default}` gives its default. The host's variables never enter a sandbox."""
    values = {k: re.sub(r"^\$\{\w+:-(.*)\}$", r"\1", v) for k, v in variables.items()}
    for name in (k for k, v in values.items() if re.fullmatch(r"\$\{\w+\}", v)):
        raise ValueError(
            f"takes {name} from the host, whose variables no sandbox gets. Give it a value"
        )
    return values
