"""Imports a user's Python file, and describes what it raises."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from rollouts.base.errors import InputError

_LIBRARY_PREFIXES = (
    sys.prefix + "/lib",
    sys.base_prefix + "/lib",
    str(Path(__file__).parents[1]),
    "<",
)


_pinned: dict[str, bytes] = {}


class _PinnedLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType | None:
        if self.path not in _pinned:
            return super().get_code(fullname)
        return self.source_to_code(_pinned[self.path], self.path)


class _PinnedFinder(PathFinder):
    @classmethod
    def find_spec(
        cls, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = super().find_spec(fullname, path, target)
        if spec and spec.origin in _pinned:
            spec.loader = _PinnedLoader(fullname, spec.origin)
        return spec


def pin(texts: Mapping[str, bytes]) -> None:
    """Makes later imports of these paths run the given texts, even if the files have changed."""
    _pinned.update(texts)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _PinnedFinder)


def describe(what: str, error: BaseException) -> str:
    """Describes an exception, ending with the last file and line in the user's own code."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if not each.filename.startswith(_LIBRARY_PREFIXES)]
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{what} raised {type(error).__name__}: {error!s:.2000}{place}"


def import_root(path: Path) -> Path:
    """Returns the folder that holds the file or, if it is in one, its outermost package."""
    root = path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    return root


def load_function(name: str, key: str) -> Callable[..., Any]:
    """Imports the function "path/to/file.py:name". `key` is the config key, for errors."""
    file, _, attribute = name.rpartition(":")
    path = Path(file).resolve()
    if not (file and attribute.isidentifier()):
        raise InputError(f'{key}: name a file and a function, as in "my_file.py:my_function".')
    if not (path.is_file() and path.suffix == ".py"):
        raise InputError(f"{key}: there is no Python file {path}. Check the path.")
    try:
        function: Callable[..., Any] | None = getattr(import_file(path), attribute, None)
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: {describe(f'importing {path}', error)}.") from error
    if not callable(function):
        raise InputError(f"{key}: {path} has no function {attribute}. Check the name.")
    return function


def import_file(path: Path) -> ModuleType:
    """Imports a file under its usual module name, so that nearby modules and pickle find it."""
    root = import_root(path)
    sys.path.insert(0, str(root))
    parts = path.relative_to(root).with_suffix("").parts
    if len(parts) > 1 and parts[0] not in sys.modules:
        sys.path.append(str(path.parent))
        return importlib.import_module(".".join(parts))
    name = f"{path.stem}_of_the_user" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path, loader=_PinnedLoader(name, str(path)))
    assert spec and spec.loader, "a .py file has a loader"
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
