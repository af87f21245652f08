"""The synthesis workers, as a driver sees them. They run on its node, where the graphs are."""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import cycle
from pathlib import Path
from typing import Any

from ray.exceptions import RayError

from cluster.actors.synthesis import SynthesisActor
from cluster.connection import connect
from cluster.nodes import Actor, ActorSlot, this_node
from cluster.supervisor import RetryingActor, Supervisor
from rollouts.analysis.progress import Progress
from rollouts.base.errors import RunError
from rollouts.config.schema import ClusterConfig, Config
from synth.graph.store import GraphStore, write_graph
from synth.graph_job import CrawlPlan, CrawlReport, GraphJob
from synth.web.scope import Scope, scope_of


class Synthesizers:
    def __init__(self, count: int, config: Config | None = None) -> None:
        self._config = config
        self._workers = [RetryingActor() for _ in range(count)]
        self._round_robin = cycle(self._workers)

    def start(self, supervisor: Supervisor) -> None:
        for worker in self._workers:
            slot, name = ActorSlot(this_node()), "synthesis worker"
            supervisor.start(
                supervisor.hold(name, SynthesisActor, slot, worker.attach, self._config)
            )

    async def do(self, job: Callable[[Actor], Awaitable[Any]]) -> Any:
        return await next(self._round_robin).do(lambda actor, _: job(actor))

    async def do_for(self, source: int, job: Callable[[Actor], Awaitable[Any]]) -> Any:
        """Runs a job on the one worker that keeps the state of a source."""
        return await self._workers[source % len(self._workers)].do(lambda actor, _: job(actor))

    async def survey(
        self, store: GraphStore, plan: CrawlPlan, scope: Scope, progress: Progress
    ) -> CrawlReport:
        def show(activity: str) -> None:
            progress.activity = activity

        return await GraphJob(
            store,
            plan,
            scope,
            lambda request: self.do(lambda actor: actor.fetch.remote(scope, request)),
            lambda pages, known: self.do(lambda actor: actor.explore.remote(pages, known)),
            show,
        ).run()


def crawl(plan: CrawlPlan, folder: Path, workers: int, address: str | None) -> CrawlReport:
    async def drive() -> CrawlReport:
        supervisor, synthesizers = (
            Supervisor(progress, {}, ClusterConfig().silence_s),
            Synthesizers(workers),
        )
        synthesizers.start(supervisor)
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
