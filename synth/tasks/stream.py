"""Draws tasks from a site in a stated mix. The same seed gives the same tasks.

A cell of the mix is chosen first, and retries stay within it, so rejections do not skew the mix.
"""

from collections import Counter, defaultdict, deque
from collections.abc import AsyncGenerator, Callable
from functools import cache
from random import Random
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from rollouts.base.errors import InputError
from rollouts.base.seeds import derive_seed
from rollouts.config.sources.synthesized import MixConfig
from rollouts.envs.synthesized.factory import SynthesizedEnvs
from rollouts.sandbox.bubblewrap import sandbox_problem
from rollouts.tasks.bundles import bundle_name
from rollouts.types.synthesized import SynthesizedRow, TaskType
from rollouts.types.tasks import Exchange, Task
from synth.endpoint import BudgetSpentError, Endpoint
from synth.site import Site, Split
from synth.tasks.browse import BrowseWriter
from synth.tasks.compare import AggregateWriter, CompareWriter
from synth.tasks.gates import Gate, Novelty, RejectedError, require
from synth.tasks.mix import DEFAULT_HOPS, DEFAULT_TYPES, Cell, cells_of
from synth.tasks.navigate import NavigateWriter
from synth.tasks.repair import RepairWriter
from synth.tasks.search import SearchWriter
from synth.tasks.solver import solve
from synth.tasks.writer import TaskOrder, Writer
from synth.tasks.written import ModelWriter

MAX_TRIES = 200
"""The most attempts that one draw makes within one cell."""
TRIES_PER_SUBJECT = 12
"""The attempts that each subject gets when writing a file, after which its cell is exhausted."""
TURNS_OVER_SOLVER = 4

_ONE_TRY: tuple[TaskType, ...] = ("search", "written")
_WRITERS: dict[TaskType, Callable[[Site], Writer]] = {
    "search": SearchWriter,
    "browse": BrowseWriter,
    "compare": CompareWriter,
    "aggregate": AggregateWriter,
    "repair": RepairWriter,
    "navigate": NavigateWriter,
}


class WrittenTask(NamedTuple):
    row: SynthesizedRow
    bundle: bytes
    solution: list[Exchange]


class WriterContext:
    """What all the streams of one site share."""

    def __init__(self, site: Site, endpoint: Endpoint | None = None) -> None:
        self.site, self.endpoint, self.built_in = site, endpoint, SynthesizedEnvs()
        self.writer = cache(self._writer)

    def _writer(self, kind: TaskType) -> Writer:
        if kind == "repair" and (problem := sandbox_problem()):
            raise InputError(f"repair tasks need a sandbox, but {problem}")
        if kind != "written":
            return _WRITERS[kind](self.site)
        if self.endpoint:
            return ModelWriter(self.site, self.endpoint)
        raise InputError("written tasks come from `rollover synth`, with --model-url and --model.")


class Stream:
    def __init__(
        self, context: WriterContext, mix: MixConfig, part: Split, max_turns: int | None = None
    ) -> None:
        self.rejections: dict[TaskType, Counter[Gate]] = defaultdict(Counter)
        self.notices: list[str] = []
        self.ran_out: dict[str, None] = {}
        self._context, self._part, self._max_turns = context, part, max_turns
        stated, mix = mix.types, replace(mix, types=mix.types or self._default_types())
        self._cells = list(
            cells_of(context.site, mix, lambda e: context.writer(e).subjects(), part)
        )
        for kind in sorted(stated.keys() - {cell.type for cell in self._cells}):
            self.notices.append(f"The graph has nothing for {kind} tasks.")

    async def draw(self, seed: int) -> WrittenTask:
        """Draw one task, independently of earlier draws, so the same task may come up again."""
        rng, cells = Random(seed), list(self._cells)
        while cells:
            [place] = rng.choices(range(len(cells)), [cell.weight for cell in cells])
            cell = cells.pop(place)
            for _ in range(min(MAX_TRIES, TRIES_PER_SUBJECT * len(cell.subjects))):
                if made := await self._try(cell, rng.choice(cell.subjects), rng):
                    return made
        raise self.no_task_error()

    async def task(self, seed: int) -> tuple[Task, bytes]:
        """Draw one task, and return it as a run's `Task` with its bundle."""
        row, bundle, _ = await self.draw(seed)
        return Task(row.id, msgspec.json.encode(row).decode(), f"{row.type} in {row.topic}"), bundle

    def no_task_error(self) -> InputError:
        """The error that explains why the stream has produced no task."""
        refused = sum(self.rejections.values(), Counter[Gate]())
        reasons = ", ".join(f"{gate} ({count})" for gate, count in refused.most_common())
        problem = f"the graph gives no task of that mix: {reasons or 'no concept fits'}."
        return InputError(" ".join([problem, *self.notices]))

    async def distinct(self, seed: int) -> AsyncGenerator[WrittenTask]:
        """Yield distinct tasks until none is left. A cell tries all subjects before repeating."""
        rng, novelty = Random(seed), defaultdict[TaskType, Novelty](Novelty)
        turns = [(cell, _turns(cell, rng)) for cell in self._cells]
        while turns:
            [place] = rng.choices(range(len(turns)), [cell.weight for cell, _ in turns])
            (cell, waiting), made = turns[place], None
            try:
                while waiting and not made:
                    if isinstance(writer := self._context.writer(cell.type), ModelWriter):
                        await writer.ask_ahead(waiting)
                    made = await self._try(cell, waiting.popleft(), rng, novelty[cell.type])
            except BudgetSpentError:
                self.notices.append("The model's budget is spent.")
            if made:
                yield made
            else:
                del turns[place]
                hops = f" of {cell.hops[0]} to {cell.hops[-1]} hops" * (cell.type in DEFAULT_HOPS)
                self.ran_out[f"{cell.type}{hops}"] = None

    async def _try(
        self, cell: Cell, subject: int, rng: Random, novelty: Novelty | None = None
    ) -> WrittenTask | None:
        context, site = self._context, self._context.site
        order = TaskOrder(subject, rng.choice(cell.hops), Random(rng.random()), self._part)
        try:
            row, bundle = await context.writer(cell.type).write(order)
            row = replace(row, bundle=bundle_name(bundle), max_turns=10**6)
            solution = await solve(row, context.built_in.environment(row, bundle)) or []
            require(solution, Gate.SOLVER)
            require(len(solution) <= (self._max_turns or len(solution)), Gate.TOO_LONG)
            if novelty:
                novelty.admit(row)
        except RejectedError as rejected:
            self.rejections[cell.type][rejected.gate] += 1
            return None
        row = replace(
            row,
            id=f"{row.type}-{derive_seed(row.prompt, row.bundle, bits=48):012x}",
            concept=site.titles[subject],
            topic=site.topic(subject),
            max_turns=_turn_limit(row, len(solution)),
        )
        return WrittenTask(row, bundle, solution)

    def _default_types(self) -> dict[TaskType, float]:
        types = dict(DEFAULT_TYPES)
        if self._context.endpoint:
            types["written"] = types["search"]
        if problem := sandbox_problem():
            del types["repair"]
            self.notices.append(f"There are no repair tasks, because {problem}")
        return types


def _turns(cell: Cell, rng: Random) -> deque[int]:
    rounds = 1 if cell.type in _ONE_TRY else TRIES_PER_SUBJECT
    return deque(rng.sample(cell.subjects, len(cell.subjects)) * rounds)


def _turn_limit(row: SynthesizedRow, solver_turns: int) -> int:
    """A task's turn limit. Navigation has no way back, so spare turns only cover format errors."""
    return solver_turns + 2 if row.type == "navigate" else max(24, TURNS_OVER_SOLVER * solver_turns)
