"""Which version of a user's code gives a source's rewards.

A run reads that code once, as it starts or resumes, and every process runs the text that was read.
An edit therefore takes effect at the next resume, which knows of it.
"""

import ast
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from hashlib import sha256
from pathlib import Path

from msgspec import Struct

from rollouts.base.user_code import import_root
from rollouts.config.schema import Config
from rollouts.config.sources.common import SourceConfig
from rollouts.config.sources.files import AgentSource, EnvSource, PromptSource
from rollouts.config.values import is_code

_GLOBAL_STATE = re.compile(
    rb"(?m)^[^#\n]*(?<![\w.])((np\.|numpy\.)?random\.seed|torch\.manual_seed|set_seed|os\.chdir"
    rb"|signal\.(alarm|signal|setitimer))\(|^\s*from (numpy\.)?random import .*\bseed\b"
)


class RewardCode(Struct, frozen=True, dict=True):
    """A checksum for each file, by its name, and for the source's list of rewards."""

    functions: dict[str, str] = {}
    """The checksums of the reward functions, which can grade a finished trajectory again."""
    others: dict[str, str] = {}

    @cached_property
    def id(self) -> str:
        return _checksum(
            repr([sorted(each.items()) for each in (self.functions, self.others)]).encode()
        )

    def changes_since(self, old: "RewardCode") -> list[str]:
        pairs = ((self.functions, old.functions), (self.others, old.others))
        return sorted({e for now, then in pairs for e in now | then if now.get(e) != then.get(e)})


def read_code(config: Config) -> dict[str, bytes]:
    """Reads the files that give rewards, and the local files that they import, by path."""
    files = (
        e for source in config.tasks for e in (*_function_files(source), *_other_files(source))
    )
    return {path: text for file in files for path, text in read_with_imports(file).items()}


def reward_code(source: SourceConfig, texts: Mapping[str, bytes]) -> RewardCode:
    """Returns the checksums of a source's reward code. Moving the project changes none."""
    weighted = source.weighted_rewards if isinstance(source, PromptSource) else []
    env = Path(source.env).name if isinstance(source, EnvSource) else None

    def checksums(files: list[Path], names: list[object]) -> dict[str, str]:
        found = {"its list of rewards": _checksum(repr(names).encode())}
        for file in files:
            for path, text in read_with_imports(file, texts).items():
                name = str(Path(path).relative_to(import_root(file)))
                found[name] = _checksum(found.get(name, "").encode() + text)
        return found

    functions: list[object] = [(Path(e).name, weight) for e, weight in weighted if is_code(e)]
    others: list[object] = [each for each in weighted if not is_code(each[0])]
    return RewardCode(
        checksums(_function_files(source), functions),
        checksums(_other_files(source), [*others, env]),
    )


def uses_global_state(env: str, texts: Mapping[str, bytes]) -> bool:
    """Whether the class's code seeds a global generator, changes folder or handles signals."""
    own = read_with_imports(Path(env.rpartition(":")[0]), texts or None)
    return any(map(_GLOBAL_STATE.search, own.values()))


def _function_files(source: SourceConfig) -> list[Path]:
    functions = source.functions if isinstance(source, PromptSource) else []
    return [Path(each.rpartition(":")[0]) for each in functions]


def _other_files(source: SourceConfig) -> list[Path]:
    if isinstance(source, AgentSource) and source.grades_itself:
        return list(map(Path, source.scripts))
    return [Path(source.env.rpartition(":")[0])] if isinstance(source, EnvSource) else []


def read_with_imports(file: Path, known: Mapping[str, bytes] | None = None) -> dict[str, bytes]:
    """The texts of `file` and its local imports, by path: from `known` if given, else from disk."""
    texts: dict[str, bytes] = {}
    waiting, roots = [file], (import_root(file), file.parent)
    while waiting:
        path = waiting.pop()
        if str(path) not in texts:
            with suppress(OSError, KeyError, SyntaxError, ValueError):  # importing it will say why
                text = texts[str(path)] = path.read_bytes() if known is None else known[str(path)]
                waiting += _imported(path, ast.parse(text), roots)
    return texts


def _imported(file: Path, tree: ast.AST, roots: tuple[Path, ...]) -> Iterator[Path]:
    """Yields every path at which a module that `file` imports might be."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for root in file.parents[level - 1 : level] if level else roots:
                for alias in node.names:
                    folder = root
                    for part in filter(None, f"{module}.{alias.name}".split(".")):
                        yield from (folder / f"{part}.py", folder / part / "__init__.py")
                        folder /= part


def _checksum(data: bytes) -> str:
    return sha256(data).hexdigest()[:12]
