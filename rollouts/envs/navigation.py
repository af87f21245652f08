"""The built-in browsing environment: follow links to the page that a clue describes.

The one tool is `open <link>`. Each link on the right route earns an equal share of a reward of 1.
There is no way back: the episode ends on a page without links, or when its turns run out.
"""

import re

from msgspec import Struct

from rollouts.envs.bundles import Bundle
from rollouts.envs.protocol import Exchange, Past, Step

SPARE_TURNS = 2
"""Turns beyond the route's length, so that a slip in the tool format is not the end."""

_OPEN = re.compile(r"open\s+(.+)", re.IGNORECASE)


class NavigationRow(Struct, frozen=True, kw_only=True):
    id: str
    type: str = "navigate"
    prompt: str
    answer: str
    """The title of the page to reach."""
    sources: tuple[str, ...]
    route: tuple[str, ...]
    """The labels of the links that lead there."""
    bundle: str


class NavigationEnv:
    def __init__(self, row: NavigationRow, bundle: Bundle) -> None:
        self._row = row
        self._pages = bundle.pages
        self._page = bundle.pages[0]
        self._followed: tuple[str, ...] = ()
        self._turns = 0

    async def reset(self, seed: int) -> Step:
        self._page, self._followed, self._turns = self._pages[0], (), 0
        return Step(f"{self._row.prompt}\n{self._view()}", 0.0)

    async def resume(self, past: Past) -> None:
        await self.reset(past.seed)
        for action in past.actions:
            await self.step(action)

    async def step(self, action: str) -> Step:
        route = self._row.route
        self._turns += 1
        out_of_turns = self._turns >= len(route) + SPARE_TURNS
        call = _OPEN.fullmatch(action.strip())
        if not call or call[1] not in self._page.links:
            return Step(f"No such link. {self._view()}", 0.0, truncated=out_of_turns)
        self._followed += (call[1],)
        self._page = self._pages[self._page.links[call[1]]]
        on_route = self._followed == route[: len(self._followed)]
        ended = not self._page.links
        return Step(self._view(), on_route / len(route), ended, out_of_turns and not ended)

    async def close(self) -> None:
        """There is nothing to let go of."""

    def _view(self) -> str:
        if self._page.links:
            return f"Links: {', '.join(self._page.links)}"
        return f"{self._page.title}: {self._page.text}"


async def solve(row: NavigationRow, bundle: Bundle) -> list[Exchange] | None:
    """Follow the route with the agent's own tool. None unless that ends on the answer's page."""
    env = NavigationEnv(row, bundle)
    step = await env.reset(seed=0)
    exchanges = []
    for label in row.route:
        exchanges.append(Exchange(step.observation, f"open {label}"))
        step = await env.step(exchanges[-1].action)
        if not step.reward:
            return None
    arrived = step.terminated and step.observation.startswith(f"{row.answer}:")
    return exchanges if arrived else None
