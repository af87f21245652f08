"""Draws tasks from a site in a stated mix. The same seed gives the same tasks.

A cell of the mix is chosen first, and retries stay within it, so rejections do not skew the mix.
"""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import AsyncExitStack, aclosing
from functools import cache, partial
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
from synth.endpoint import CONNECTIONS, BudgetSpentError, Endpoint
from synth.graph.growth import reached_from
from synth.site import Site, Split
from synth.tasks.bridge import BridgeWriter
from synth.tasks.browse import BrowseWriter
from synth.tasks.compare import AggregateWriter, CompareWriter
from synth.tasks.difficulty import Policy
from synth.tasks.gates import Gate, Novelty, RejectedError, require
from synth.tasks.mix import Cell, by_supply, cells_of, default_types, filled_by_search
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
MAX_OUT_OF_BAND = 100
"""A cell ends once a policy has found this many drafts in a row too easy or too hard."""
BUDGET_SPENT = "The model's budget is spent."

_FEWER_TRIES: dict[TaskType, int] = {"search": 1, "written": 1, "bridge": 4, "mention": 4}
_WRITERS: dict[TaskType, Callable[[Site], Writer]] = {
    "search": SearchWriter,
    "bridge": BridgeWriter,
    "mention": partial(BridgeWriter, by_mention=True),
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

    def for_run(self) -> tuple[Task, bytes]:
        row = self.row
        task = Task(row.id, msgspec.json.encode(row).decode(), f"{row.type} in {row.topic}")
        return task, self.bundle


class WriterContext:
    """What all the streams of one site share."""

    def __init__(
        self, site: Site, endpoint: Endpoint | None = None, policy: Policy | None = None
    ) -> None:
        self.policy = policy
        self._explored: set[int] | None = None
        self.site, self.endpoint, self.built_in = site, endpoint, SynthesizedEnvs()
        self.writer = cache(self._writer)

    async def explore(self, concepts: Sequence[str]) -> None:
        """Keeps the model's tasks to the entries that its explorers reach from these seeds."""
        assert self.endpoint
        self._explored = await reached_from(concepts, self.site, self.endpoint)

    def _writer(self, kind: TaskType) -> Writer:
        if kind == "repair" and (problem := sandbox_problem()):
            raise InputError(f"repair tasks need a sandbox, but {problem}")
        if kind != "written":
            return _WRITERS[kind](self.site)
        if self.endpoint:
            return ModelWriter(self.site, self.endpoint, self._explored)
        raise InputError("written tasks need a model. Name one with --model-url and --model.")


class Stream:
    def __init__(
        self, context: WriterContext, mix: MixConfig, part: Split, max_turns: int | None = None
    ) -> None:
        self.rejections: dict[TaskType, Counter[Gate]] = defaultdict(Counter)
        self.notices: list[str] = []
        self.ran_out: dict[str, None] = {}
        self._context, self._part, self._max_turns = context, part, max_turns
        stated = mix.types
        types = stated or default_types(mix, bool(context.endpoint), self.notices)
        cells = cells_of(
            context.site, replace(mix, types=types), lambda e: context.writer(e).subjects(), part
        )
        self._is_stated, self._cells = bool(stated), [*cells] if stated else by_supply([*cells])
        for kind in sorted(stated.keys() - {cell.type for cell in self._cells}):
            self.notices.append(f"The graph has nothing for {kind} tasks.")

    async def draw(self, seed: int) -> WrittenTask:
        """Draw one task, independently of earlier draws, so the same task may come up again."""
        rng, cells = Random(seed), list(self._cells)
        while cells:
            [place] = rng.choices(range(len(cells)), [cell.weight for cell in cells])
            cell = cells.pop(place)
            for _ in range(min(MAX_TRIES, TRIES_PER_SUBJECT * len(cell.subjects))):
                try:
                    return await self._draft(cell, rng.choice(cell.subjects), rng)
                except RejectedError as rejected:
                    self.rejections[cell.type][rejected.gate] += 1
        raise self.no_task_error()

    async def task(self, seed: int) -> tuple[Task, bytes]:
        """Draw one task, and return it as a run's `Task` with its bundle."""
        return (await self.draw(seed)).for_run()

    def no_task_error(self) -> InputError:
        """The error that explains why the stream has produced no task."""
        refused = sum(self.rejections.values(), Counter[Gate]())
        reasons = ", ".join(f"{gate} ({count})" for gate, count in refused.most_common())
        problem = f"the graph gives no task of that mix: {reasons or 'no concept fits'}."
        return InputError(" ".join([problem, *self.notices]))

    async def distinct(self, seed: int) -> AsyncGenerator[WrittenTask]:
        """Yield distinct tasks until none is left. A cell tries all subjects before repeating."""
        rng, novelty = Random(seed), defaultdict[TaskType, Novelty](Novelty)
        async with AsyncExitStack() as stack:
            cells, total = [*self._cells], sum(cell.weight for cell in self._cells)
            streams = [
                await stack.enter_async_context(aclosing(tasks))
                for cell in cells
                for tasks in [self._tasks_of(cell, Random(rng.random()), novelty[cell.type])]
            ]
            while cells:
                [place] = rng.choices(range(len(cells)), [cell.weight for cell in cells])
                if made := await anext(streams[place], None):
                    yield made
                else:
                    del streams[place]
                    self.ran_out[cells.pop(place).name] = None
                    cells = cells if self._is_stated else filled_by_search(cells, total)

    async def _tasks_of(
        self, cell: Cell, rng: Random, novelty: Novelty
    ) -> AsyncGenerator[WrittenTask]:
        """Drafts that wait for a model are made several at once, and judged in their order."""
        waiting, drafts = _turns(cell, rng), deque[asyncio.Future[WrittenTask]]()
        ahead = CONNECTIONS if cell.type == "written" or self._context.policy else 1
        out_of_band = 0
        try:
            while (waiting or drafts) and out_of_band < MAX_OUT_OF_BAND:
                while waiting and len(drafts) < ahead:
                    drafts.append(
                        asyncio.ensure_future(
                            self._draft(cell, waiting.popleft(), Random(rng.random()))
                        )
                    )
                    await asyncio.sleep(0)
                    # Most subjects have no material for two pages. They must not fill the window.
                    if drafts[-1].done() and _has_no_material(drafts[-1]):
                        self.rejections[cell.type][Gate.NO_MATERIAL] += 1
                        drafts.pop()
                if not drafts:
                    return
                try:
                    made = await drafts.popleft()
                    novelty.admit(made.row)
                except RejectedError as rejected:
                    self.rejections[cell.type][rejected.gate] += 1
                    out_of_band += rejected.gate in (Gate.TOO_EASY, Gate.TOO_HARD)
                except BudgetSpentError:
                    self.notices += [BUDGET_SPENT] * (BUDGET_SPENT not in self.notices)
                    waiting.clear()
                else:
                    out_of_band = 0
                    yield made
        finally:
            for each in drafts:
                each.cancel()
            await asyncio.gather(*drafts, return_exceptions=True)

    async def _draft(self, cell: Cell, subject: int, rng: Random) -> WrittenTask:
        """Writes a task, and solves it. Raises `RejectedError` if it fails a gate."""
        context, site = self._context, self._context.site
        order = TaskOrder(subject, rng.choice(cell.hops), Random(rng.random()), self._part)
        row, bundle = await context.writer(cell.type).write(order)
        row = replace(row, bundle=bundle_name(bundle), max_turns=10**6)
        solution = await solve(row, context.built_in.environment(row, bundle)) or []
        require(solution, Gate.SOLVER)
        require(len(solution) <= (self._max_turns or len(solution)), Gate.TOO_LONG)
        row = replace(
            row,
            id=f"{row.type}-{derive_seed(row.prompt, row.bundle, bits=48):012x}",
            concept=site.titles[subject],
            topic=site.topic(subject),
            max_turns=_turn_limit(row, len(solution)),
        )
        if context.policy:
            environment = partial(context.built_in.environment, row, bundle)
            row = replace(row, pass_rate=await context.policy.pass_rate(environment))
        return WrittenTask(row, bundle, solution)


def _has_no_material(draft: asyncio.Future[WrittenTask]) -> bool:
    error = draft.exception()
    return isinstance(error, RejectedError) and error.gate is Gate.NO_MATERIAL


def _turns(cell: Cell, rng: Random) -> deque[int]:
    rounds = _FEWER_TRIES.get(cell.type, TRIES_PER_SUBJECT)
    return deque(rng.sample(cell.subjects, len(cell.subjects)) * rounds)


def _turn_limit(row: SynthesizedRow, solver_turns: int) -> int:
    """A task's turn limit. Navigation has no way back, so spare turns only cover format errors."""
    return solver_turns + 2 if row.type == "navigate" else max(24, TURNS_OVER_SOLVER * solver_turns)
