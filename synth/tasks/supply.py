"""A run's supply of tasks from a graph with a model. A draw never waits for the model.

The model writes ahead in the background. A draw that finds nothing ready takes a structural task of
the same source, or reports that it has none.
"""

import asyncio
from collections import Counter
from contextlib import aclosing
from pathlib import Path
from random import Random

from msgspec.structs import replace

from rollouts.base.seeds import derive_seed
from rollouts.config.sources.synthesized import GraphSource
from rollouts.store.records import WriterStatus
from synth.endpoint import LONGEST_WAIT_S, Endpoint, ModelOptions
from synth.site import Site, Split
from synth.tasks.gates import Gate
from synth.tasks.mix import default_types, short_hops
from synth.tasks.stream import BUDGET_SPENT, Stream, WriterContext, WrittenTask

AHEAD = 256
"""How many tasks are written ahead of the draws."""
REMEMBERED = 4096
"""How many draws give the same task if they are repeated, as for each of several harnesses."""
BARREN_DRAFTS = 30
"""The model is reported as a problem once this many drafts in a row have been rejected."""


class Supply:
    def __init__(
        self,
        site: Site,
        source: GraphSource,
        structural: Stream | None,
        max_turns: int | None,
        folder: Path,
    ) -> None:
        """The model's replies are cached in `folder`."""
        assert source.writer
        writer, mix = source.writer, source.mix
        options = ModelOptions(writer.url, writer.model, writer.budget_tokens)
        self._endpoint = Endpoint(options, folder, outlasts=True)
        self._context = WriterContext(site, self._endpoint)
        self._source, self._structural, self._max_turns = source, structural, max_turns
        types = mix.types or default_types(mix, True, [])
        self._share = types["written"] / sum(types.values())
        self._ready = asyncio.Queue[WrittenTask](AHEAD)
        self._given: dict[int, WrittenTask | None] = {}
        self._writing: asyncio.Future[None] | None = None
        self._stream: Stream | None = None
        self._status, self._before_last = WriterStatus(), Counter[Gate]()

    async def draw(self, seed: int) -> WrittenTask | None:
        # The first draw's seed differs after a resume, so the model does not begin the same way.
        self._writing = self._writing or asyncio.ensure_future(self._write(seed))
        if self._writing.done():
            self._writing.result()
        made = self._given.get(seed)
        if not made and Random(derive_seed(seed, "written")).random() < self._share:
            made = None if self._ready.empty() else self._ready.get_nowait()
            self._status.missed += not made and seed not in self._given
        if not made and self._structural:
            made = await self._structural.draw(seed)
        self._given[seed] = made = self._given.get(seed) or made
        if len(self._given) > REMEMBERED:
            del self._given[next(iter(self._given))]
        return made

    def status(self) -> WriterStatus:
        rejected, status = self._rejected(), self._status
        recent = rejected - self._before_last
        problem = status.problem
        if self._endpoint.problem:
            problem = f"the endpoint fails: {self._endpoint.problem}"
        elif recent.total() >= BARREN_DRAFTS or (problem and recent):
            [(gate, _)] = recent.most_common(1)
            barren = f"its last {recent.total():,} drafts were rejected, most for {gate}"
            problem = "; ".join(filter(None, (barren, problem)))
        drafts, tokens = status.kept + rejected.total(), self._endpoint.counts["tokens"]
        has_ended = bool(status.problem) and self._ready.empty()
        return replace(status, drafts=drafts, tokens=tokens, problem=problem, has_ended=has_ended)

    def _rejected(self) -> Counter[Gate]:
        gates = self._stream.rejections["written"] if self._stream else {}
        return Counter({gate: n for gate, n in gates.items() if gate is not Gate.NO_MATERIAL})

    async def _write(self, seed: int) -> None:
        """Goes over the graph again and again, as over a file, while the budget lasts."""
        source, status, rng = self._source, self._status, Random(seed)
        if source.writer and source.writer.concepts:
            await self._context.explore(source.writer.concepts)
        hops = source.mix.hops if short_hops("written", source.mix.hops) else {}
        mix = replace(source.mix, types={"written": 1}, hops=hops)
        self._stream = stream = Stream(self._context, mix, Split(source.held_out), self._max_turns)
        while not status.problem:
            kept = status.kept
            async with aclosing(stream.distinct(rng.getrandbits(63))) as tasks:
                async for made in tasks:
                    status.kept, self._before_last = status.kept + 1, self._rejected()
                    await self._ready.put(made)
            if BUDGET_SPENT in stream.notices:
                status.problem = "its budget is spent: raise writer.budget_tokens"
            elif status.kept == kept and not self._rejected()[Gate.MALFORMED]:
                status.problem = "the graph gives it no task"
            elif status.kept == kept:
                await asyncio.sleep(LONGEST_WAIT_S)
