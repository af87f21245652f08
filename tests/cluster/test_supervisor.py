"""Real actors that die."""

import asyncio
import os
import signal
import threading
import time

import pytest

from cluster import supervisor
from cluster.nodes import ActorSlot, this_node
from rollouts.analysis.progress import Progress
from rollouts.base.errors import RunError


def outcome(job, replaced, silence_s=300):
    class Mortal:  # local, so that Ray sends the class itself
        def run(self, dies):
            return os._exit(1) if dies else 1 / 0

        def spend(self, way):
            if way == "stopped":
                os.kill(os.getpid(), signal.SIGSTOP)
            elif way == "deadlocked":
                threading.Event().wait()
            end = time.monotonic() + 6
            while way == "computing" and time.monotonic() < end:
                pass
            return way, os.environ.get("CUDA_VISIBLE_DEVICES")

    async def main():
        boss, caller = (
            supervisor.Supervisor(Progress(), replaced, silence_s),
            supervisor.RetryingActor(),
        )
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


@pytest.mark.slow
def test_a_frozen_actor_is_replaced_and_a_busy_one_is_not_and_neither_sees_a_gpu(address):
    ways, replaced = iter(["stopped", "deadlocked", "computing"]), {}

    async def job(actor, _):
        await actor.__ray_ready__.remote()  # until its first answer, it has minutes to start in
        return await actor.spend.remote(next(ways))

    result = outcome(job, replaced, silence_s=2)
    assert (result, replaced) == (("computing", ""), {"mortal": 2})
