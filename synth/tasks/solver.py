"""Scripted solvers. They use the agent's own tools, and see nothing but the replies.

Those of `search`, `browse`, `compare` and `aggregate` work the answer out from the clues. Those of
`repair`, `written` and `navigate` are told it, and show that the tools reach it and the grader
takes it.
"""

from contextlib import suppress
from typing import TypeVar

from rollouts.envs.synthesized.browsing import MORE
from rollouts.envs.synthesized.library import own_text, passages_with, plain, targets
from rollouts.types.synthesized import SynthesizedRow
from rollouts.types.tasks import Environment, Exchange, Step
from synth.graph.quantities import quantities
from synth.tasks.clues import links_by, phrase_of
from synth.tasks.compare import answer_of

T = TypeVar("T")


class _StuckError(Exception):
    pass


async def solve(row: SynthesizedRow, env: Environment) -> list[Exchange] | None:
    """The scripted solver's exchanges, or None if it does not earn the full reward."""
    solver = _Solver(row, env, await env.reset(0))
    form = row.form.partition(" ")[0]
    ways = {
        "described": solver.described,
        "trail": solver.trail,
        "shared": solver.shared,
        "quoted": solver.quoted,
        "route": solver.route,
        "line": solver.line,
    }
    with suppress(_StuckError):
        await ways.get(form, solver.compared)()
    return solver.exchanges if solver.step.terminated and solver.reward > 0.999 else None


class _Solver:
    def __init__(self, row: SynthesizedRow, env: Environment, first: Step) -> None:
        self.step, self.reward = first, 0.0
        self.exchanges: list[Exchange] = []
        self._row, self._env = row, env

    async def described(self) -> None:
        title, _ = await self._where(self._row.clues[0], self._row.clues[0])
        await self._do(f"answer {title}")

    async def quoted(self) -> None:
        _, sentence = await self._where(self._row.prompt, self._row.clues[0])
        if self._row.answer.lower() in sentence.lower():
            await self._do(f"answer {self._row.answer}")

    async def trail(self) -> None:
        start, *clues = self._row.clues
        title, screen = await self._look_up(start)
        for clue in clues:
            linked = links_by(clue, screen) or links_by(clue, await self._find(phrase_of(clue)))
            title, screen = await self._open(_only(linked))
        await self._do(f"answer {title}")

    async def shared(self) -> None:
        one, other = [targets(await self._read(title)) for title in self._row.clues]
        title, _ = await self._open(_only([each for each in one if each in other]))
        await self._do(f"answer {title}")

    async def compared(self) -> None:
        form, _, attribute = self._row.form.partition(" ")
        values = {}
        for title in self._row.clues:
            stated = quantities(plain(await self._read(title)))
            values[title] = _only([each.value for each in stated if each.attribute == attribute])
        await self._do(f"answer {answer_of(form, values)}")

    async def route(self) -> None:
        for label in self._row.clues:
            await self._do(f"open {label}")
        if not self.step.observation.startswith(f"{self._row.answer}:"):
            self.reward = 0.0

    async def line(self) -> None:
        number = int(self._row.clues[0].rpartition(":")[2])
        await self._do(f"show {max(1, number - 10)} {number + 10}")
        await self._do(f"replace {number} {self._row.answer}")
        await self._do("submit")

    async def _do(self, action: str) -> str:
        if self.step.terminated or self.step.truncated:
            raise _StuckError
        self.exchanges.append(Exchange(self.step.observation, action))
        self.step = await self._env.step(action)
        self.reward += self.step.reward
        return self.step.observation

    async def _open(self, number: int) -> tuple[str, str]:
        heading, _, screen = (await self._do(f"open {number}")).partition("\n")
        return plain(heading), screen

    async def _find(self, phrase: str) -> str:
        return "\n".join(passages_with(phrase, await self._do(f"find {phrase}")))

    async def _look_up(self, title: str) -> tuple[str, str]:
        return await self._open(_only(targets(await self._do(f"search {title}"))[:1]))

    async def _read(self, title: str) -> str:
        _, text = await self._look_up(title)
        while text.endswith(MORE):
            text = text.removesuffix(MORE) + await self._do("more")
        return own_text(text)

    async def _where(self, query: str, phrase: str) -> tuple[str, str]:
        """The title of the first search result that contains the phrase, and the passage."""
        for number in targets(await self._do(f"search {query}")):
            title, screen = await self._open(number)
            if sentence := " ".join(passages_with(phrase, screen)) or await self._find(phrase):
                return title, plain(sentence)
        raise _StuckError


def _only(found: list[T]) -> T:
    if len(found) != 1:
        raise _StuckError
    return found[0]
