"""Makes the environment of a synthesized task."""

from functools import lru_cache

from msgspec.json import decode

from rollouts.envs.synthesized.browsing import BrowsingEnv
from rollouts.envs.synthesized.library import Library, LibraryEntry
from rollouts.envs.synthesized.navigation import Menu, NavigationEnv
from rollouts.envs.synthesized.repair import RepairBundle, RepairEnv
from rollouts.types.synthesized import ASSIGNMENT_TYPES, SynthesizedRow
from rollouts.types.tasks import Environment


def is_on_a_library(row: SynthesizedRow) -> bool:
    """Whether the task's bundle is a library: a large one that all tasks of its site share."""
    return row.type not in ("navigate", "repair", *ASSIGNMENT_TYPES)


@lru_cache(maxsize=64)
def _menus(bundle: bytes) -> tuple[Menu, ...]:
    """Cached, so that a group's episodes, which start together, share one decoded copy."""
    return decode(bundle, type=tuple[Menu, ...])


class SynthesizedEnvs:
    def __init__(self) -> None:
        self._libraries: dict[str, Library] = {}

    def environment(self, row: SynthesizedRow, bundle: bytes) -> Environment:
        """Libraries are cached, so a library's bundle is needed only the first time."""
        if row.type == "navigate":
            return NavigationEnv(row, _menus(bundle))
        if row.type == "repair":
            return RepairEnv(row, decode(bundle, type=RepairBundle))
        if row.bundle not in self._libraries:
            self._libraries[row.bundle] = Library(decode(bundle, type=list[LibraryEntry]))
        return BrowsingEnv(row, self._libraries[row.bundle])
