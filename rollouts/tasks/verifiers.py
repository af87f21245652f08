"""Lists the tasks of a verifiers environment, in the Python that has it."""

import os
import subprocess
from pathlib import Path

from rollouts.base.errors import InputError
from rollouts.base.tether import search_path
from rollouts.config.sources.files import VerifiersSource
from rollouts.types.tasks import Task

LIST_TIMEOUT_S = 3600.0
"""A data set may have to be downloaded."""
_INSTALL = (
    ". It cannot share Rollover's environment. Make one for it, with `python -m venv vf && "
    'vf/bin/pip install verifiers`, and set python = "vf/bin/python"'
)


def read_verifiers(source: VerifiersSource) -> list[Task]:
    name, variables = Path(source.verifiers).stem, os.environ | {"PATH": search_path()}
    try:
        listed = subprocess.run(
            [*source.command, "list"], capture_output=True, env=variables, timeout=LIST_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        problem = getattr(error, "strerror", "it gave no tasks in an hour")
        raise InputError(f"{source.python}: {problem}. Check the source's python.") from error
    if listed.returncode:
        said = listed.stderr.decode(errors="replace").strip().rpartition("\n    ")[2]
        said = " ".join(said.split("\n", 1)[-1].split())[:1000].removesuffix(".")
        hint = _INSTALL * ("No module named 'verifiers" in said)
        raise InputError(f"{source.verifiers}: verifiers could not load it: {said}{hint}.")
    rows = [each for each in listed.stdout.decode().split("\n") if each.startswith('{"data": ')]
    if not rows:
        raise InputError(f"{source.verifiers}: holds no tasks.")
    return [Task(f"{name}:{number}", row) for number, row in enumerate(rows)]
