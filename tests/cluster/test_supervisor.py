"""Real actors that die."""

import asyncio
import os

import pytest

from cluster import supervisor
from cluster.nodes import ActorSlot, this_node
from rollouts.analysis.progress import Progress
from rollouts.base.errors import RunError


def outcome(job, replaced):
    class Mortal:  # local, so that Ray sends the class itself
        def run(self, dies):
            return os._exit(1) if dies else 1 / 0

    async def main():
        boss, caller = supervisor.Supervisor(Progress(), replaced), supervisor.RetryingActor()
        boss.start(boss.hold("mortal", Mortal, ActorSlot(this_node()), caller.attach))
        try:
            return await boss.watch(caller.do(job))
        finally:
            await boss.close()

    return asyncio.run(main())


def test_a_job_is_done_again_after_a_death_but_not_after_an_exception(address):
    deaths, replaced = iter([True, False]), {}
    with pytest.raises(ZeroDivisionError):
        outcome(lambda actor, _: actor.run.remote(next(deaths)), replaced)
    assert replaced == {"mortal": 1}


def test_a_job_that_kills_every_actor_ends_the_run_with_the_reason(address, monkeypatch):
    monkeypatch.setattr(supervisor, "MAX_DEATHS", 2)
    with pytest.raises(RunError, match=r"the mortal .* died 2 times"):
        outcome(lambda actor, _: actor.run.remote(True), {})
