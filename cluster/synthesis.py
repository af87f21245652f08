"""The synthesis workers, as a driver sees them. They run on its node, where the graphs are."""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import cycle
from pathlib import Path
from typing import Any

from ray.exceptions import RayError

from cluster.actors.synthesis import SynthesisActor
from cluster.connection import connect
from cluster.nodes import Actor, Seat, this_node
from cluster.supervisor import Desk, Supervisor
from rollouts.analysis.progress import Progress
from rollouts.base.errors import RunError
from rollouts.config.schema import Config
from synth.graph.store import GraphStore, write_graph
from synth.graph_job import Plan, Report, Survey
from synth.web.scope import Scope, scope_of


class Synthesizers:
    def __init__(self, count: int, config: Config | None = None) -> None:
        self._config = config
        self._desks = [Desk() for _ in range(count)]
        self._turns = cycle(self._desks)

    def staff(self, supervisor: Supervisor) -> None:
        for desk in self._desks:
            seat, name = Seat(this_node()), "synthesis worker"
            supervisor.start(supervisor.hold(name, SynthesisActor, seat, desk.staff, self._config))

    async def do(self, job: Callable[[Actor], Awaitable[Any]]) -> Any:
        return await next(self._turns).do(lambda actor, _: job(actor))

    async def survey(
        self, store: GraphStore, plan: Plan, scope: Scope, progress: Progress
    ) -> Report:
        def show(activity: str) -> None:
            progress.activity = activity

        return await Survey(
            store,
            plan,
            scope,
            lambda request: self.do(lambda actor: actor.fetch.remote(scope, request)),
            lambda pages, known: self.do(lambda actor: actor.explore.remote(pages, known)),
            show,
        ).run()


def crawl(plan: Plan, folder: Path, workers: int, address: str | None) -> Report:
    async def drive() -> Report:
        supervisor, synthesizers = Supervisor(progress, {}), Synthesizers(workers)
        synthesizers.staff(supervisor)
        try:
            return await supervisor.watch(synthesizers.survey(store, plan, scope, progress))
        except RayError as error:
            raise RunError(str(error)) from None
        finally:
            await supervisor.close()

    scope = scope_of(plan.urls)
    with write_graph(folder) as store, Progress() as progress:
        progress.activity = "starting Ray"
        with connect(address):
            return asyncio.run(drive())
