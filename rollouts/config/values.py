"""The kinds of value that a config's keys take, and how its paths become absolute."""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from rollouts.base.errors import InputError

# The upper bound is there to refuse `inf`, which TOML can spell.
PositiveFloat = Annotated[float, Meta(gt=0, le=1e18)]
NonNegativeFloat = Annotated[float, Meta(ge=0, le=1e18)]
Share = Annotated[float, Meta(gt=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Seed = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Text = Annotated[str, Meta(min_length=1)]

Move = Callable[[str], str]
"""Maps a path to the path that replaces it."""


def is_code(name: str) -> bool:
    """Whether it has the form "file.py:name", and so is not the name of something built in."""
    return ":" in name


def is_script(word: str) -> bool:
    """Whether this word of a command names a Python file."""
    return bool(re.fullmatch(r"[^-{][^{]*\.py", word))


def is_verl_file(name: str) -> bool:
    """Whether an entry of `harnesses.tools` is verl's tool config."""
    return name.endswith((".yaml", ".yml"))


def absolute(path: str, folder: Path) -> str:
    return str((Path(path).expanduser() if path.startswith("~/") else folder / path).resolve())


def absolute_code(name: str, folder: Path, hint: str) -> str:
    """Raises `InputError` with `hint` unless `name` has the form "file.py:name"."""
    module, _, attribute = name.rpartition(":")
    if not (module and attribute.isidentifier()):
        raise InputError(hint)
    return f"{absolute(module, folder)}:{attribute}"


def built_in_or_code(name: str, built_in: Collection[str], key: str, folder: Path) -> str:
    hint = f'{key}: {name!r} is neither a function, as in "my_file.py:my_function", nor one of: '
    return (
        name if name in built_in else absolute_code(name, folder, f"{hint}{', '.join(built_in)}.")
    )


def moved_code(name: str, move: Move) -> str:
    """Applies `move` to the file of "file.py:name". A built-in's name is left unchanged."""
    if is_verl_file(name):
        return move(name)
    file, _, attribute = name.rpartition(":")
    return f"{move(file)}:{attribute}" if is_code(name) else name


def server_url(url: str, key: str) -> str:
    """Checks a server's URL, and removes the /v1 suffix that OpenAI's clients want."""
    if not re.fullmatch(r"https?://[^\s/?#@]+(/[^\s?#]*)?", url):
        raise InputError(f'{key}: write {url!r} in the form "http://127.0.0.1:8000".')
    return url.rstrip("/").removesuffix("/v1")
