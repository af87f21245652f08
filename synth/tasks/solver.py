"""Scripted solvers. They use the agent's own tools, and see nothing but the replies.

Most work the answer out from the clues. Those of `repair`, `written` and `navigate` are told it,
and show that the tools reach it and the grader takes it.
"""

import re
from contextlib import suppress
from typing import TypeVar

from rollouts.envs.synthesized.browsing import MORE
from rollouts.envs.synthesized.library import PART_OF, own_text, passages_with, plain, targets
from rollouts.types.synthesized import SynthesizedRow
from rollouts.types.tasks import Environment, Exchange, Step
from synth.graph.quantities import quantities
from synth.tasks.clues import links_by, phrase_of
from synth.tasks.compare import answer_of
from synth.tasks.hops import INDEX, Hop
from synth.tasks.relations import RELATIONS, relations_of
from synth.tasks.traits import traits_of

T = TypeVar("T")

PASS_REWARD = 0.999


class _StuckError(Exception):
    pass


async def solve(row: SynthesizedRow, env: Environment) -> list[Exchange] | None:
    """The scripted solver's exchanges, or None if it does not earn the full reward."""
    solver = _Solver(row, env, await env.reset(0))
    form = row.form.partition(" ")[0]
    ways = {
        "described": solver.described,
        "trail": solver.trail,
        "facts": solver.facts,
        "onward": solver.onward,
        "checked": solver.checked,
        "shared": solver.shared,
        "quoted": solver.quoted,
        "route": solver.route,
        "line": solver.line,
    }
    with suppress(_StuckError):
        await ways.get(form, solver.compared)()
    return solver.exchanges if solver.step.terminated and solver.reward > PASS_REWARD else None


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

    async def facts(self) -> None:
        definition, *clues = self._row.clues
        number, title = await self._defined(definition)
        for clue in clues:
            number, title = await self._citing(number, title, Hop.of(clue))
        await self._do(f"answer {title}")

    async def onward(self) -> None:
        title, (relation, asked) = self._row.clues[0], self._row.clues[1].split("|")
        title, text = await self._object_of(title, await self._read(title), relation)
        if asked in RELATIONS:
            answer, _ = await self._object_of(title, text, asked)
        else:
            answer = _only([e.written for e in quantities(plain(text)) if e.attribute == asked])
        await self._do(f"answer {answer}")

    async def _object_of(self, title: str, text: str, relation: str) -> tuple[str, str]:
        """The title and the text of the entry to which this one states the relation."""
        linked = [each.target for each in relations_of(title, text) if each.relation == relation]
        title, screen = await self._open(_only(linked))
        return title, own_text(await self._rest(screen))

    async def _defined(self, definition: str) -> tuple[int, str]:
        """The entry whose summary, among the results of a search, has the start of a definition."""
        lines = (await self._do(f"search {definition}")).split("\n")
        start = " ".join(definition.split()[:3])
        for number in [targets(each)[0] for each in lines if start in each]:
            title, screen = await self._open(number)
            if re.search(rf"{re.escape(definition)}(?:\.|$)", plain(screen), re.MULTILINE):
                return number, title
        raise _StuckError

    async def _citing(self, cited: int, name: str, hop: Hop) -> tuple[int, str]:
        """The first entry, among the results for a name, that cites it as the hop says."""
        seen = {cited}
        for query in hop.queries(name):
            for number in [e for e in targets(await self._do(f"search {query}")) if e not in seen]:
                seen.add(number)
                title, screen = await self._open(number)
                if hop._replace(fact="").allows(traits_of(title, screen)):
                    text = await self._rest(screen)
                    if hop.fits(title, own_text(text), cited) and await self._is_under(
                        hop.chapter, text
                    ):
                        return number, title
        raise _StuckError

    async def _is_under(self, chapter: str, text: str) -> bool:
        while chapter and (last := text.rpartition("\n")[2]).startswith(PART_OF):
            if (parent := plain(last).removeprefix(PART_OF)) == chapter or INDEX.search(parent):
                return parent == chapter
            _, screen = await self._open(targets(last)[0])
            text = await self._do(f"find {PART_OF}") if screen.endswith(MORE) else screen
        return not chapter

    async def checked(self) -> None:
        title, *labels, evidence = self._row.clues
        text = await self._read(title)
        for label in labels:
            linked = re.findall(rf"{re.escape(label)} \[#(\d+)\]", text)
            _, screen = await self._open(int(_only(linked[:1])))
            text = await self._rest(screen)
        if evidence in plain(text) and self._row.answer in evidence:
            await self._do(f"answer {self._row.answer}")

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
        _, screen = await self._look_up(title)
        return own_text(await self._rest(screen))

    async def _rest(self, text: str) -> str:
        """The whole text of the open entry, from its first screen on."""
        while text.endswith(MORE):
            text = text.removesuffix(MORE) + await self._do("more")
        return text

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
