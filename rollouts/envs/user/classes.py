"""Imports a user's environment class, and checks its methods."""

import inspect
from pathlib import Path

from rollouts.base.user_code import describe, import_file
from rollouts.types.tasks import EnvError


def load_class(env: str) -> type:
    """Imports the class that "path/to/file.py:Name" names. A process loads only one class."""
    file, _, name = env.rpartition(":")
    path = Path(file)
    if not (path.is_file() and path.suffix == ".py"):
        raise EnvError(f"there is no Python file {path}. Check the path")
    try:
        module = import_file(path)
    except BaseException as error:
        raise EnvError(describe(f"importing {path}", error)) from error
    found = getattr(module, name, None)
    if not isinstance(found, type):
        classes = [key for key, value in vars(module).items() if hasattr(value, "step")]
        raise EnvError(
            f"{path} has no class {name}. Its environments: {', '.join(classes) or 'none'}"
        )
    _check_methods(found)
    return found


def _check_methods(kind: type) -> None:
    for method, parameter in (("__init__", "task"), ("reset", "seed"), ("step", "action")):
        function = inspect.getattr_static(kind, method, None)
        missing = function is None or function is object.__init__
        if missing or (inspect.isfunction(function) and not _accepts(function, parameter)):
            raise EnvError(f"{kind.__name__} needs a method {method}(self, {parameter})")
    if hasattr(kind, "snapshot") != hasattr(kind, "restore"):
        raise EnvError(f"{kind.__name__} must have both snapshot and restore, or neither")


def _accepts(function: object, parameter: str) -> bool:
    """Whether the method takes its argument: `seed` by name, as in Gymnasium, others by place."""
    assert callable(function)
    signature = inspect.signature(function, follow_wrapped=False)
    try:
        signature.bind(None, seed=0) if parameter == "seed" else signature.bind(None, None)
    except TypeError:
        return False
    return True
