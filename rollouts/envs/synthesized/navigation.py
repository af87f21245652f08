"""The built-in environment of navigation: follow links to the page that a clue describes.

The one tool is `open <link>`. Each link on the right route earns an equal share of a reward of 1.
There is no way back: the episode ends on a page without links, or when its turns run out.
"""

import re
from collections.abc import Sequence

from msgspec import Struct

from rollouts.types.synthesized import SynthesizedRow
from rollouts.types.tasks import EnvHistory, Step

_OPEN = re.compile(r"open\s+(.+)", re.IGNORECASE)


class Menu(Struct, frozen=True):
    title: str
    text: str
    links: dict[str, int]
    """From a link's label to the number of its page."""


class NavigationEnv:
    def __init__(self, row: SynthesizedRow, pages: Sequence[Menu]) -> None:
        """The row's clues are the labels of the route, which starts on the first page."""
        self._row = row
        self._pages = pages
        self._page = pages[0]
        self._followed: tuple[str, ...] = ()
        self._turns = 0

    async def reset(self, seed: int) -> Step:
        self._page, self._followed, self._turns = self._pages[0], (), 0
        return Step(f"{self._row.prompt}\n{self._view()}", 0.0)

    async def resume(self, past: EnvHistory) -> None:
        await self.reset(past.seed)
        for action in past.replies:
            await self.step(action)

    async def step(self, action: str) -> Step:
        route = self._row.clues
        self._turns += 1
        out_of_turns = self._turns >= self._row.max_turns
        call = _OPEN.fullmatch(action.strip())
        if not call or call[1] not in self._page.links:
            return Step(f"No such link. {self._view()}", 0.0, truncated=out_of_turns)
        self._followed += (call[1],)
        self._page = self._pages[self._page.links[call[1]]]
        on_route = self._followed == route[: len(self._followed)]
        ended = not self._page.links
        return Step(self._view(), on_route / len(route), ended, out_of_turns and not ended)

    async def close(self) -> None:
        """This environment holds no resources."""

    def _view(self) -> str:
        if self._page.links:
            return f"Links: {', '.join(self._page.links)}"
        return f"{self._page.title}: {self._page.text}"
