"""The driver's longest stall as it reads, sends, commits and archives a batch of 10 million tokens.

    python -m tests.benchmarks.data_path.stall FOLDER

The store, the coordinator and Ray are real. The trajectories are random, and nothing trains them.
A teacher is a Ray task that gives back the sampler's log-probabilities.
"""

import asyncio
import random
import sys
import time
from array import array
from itertools import chain, product
from pathlib import Path

import ray
from msgspec.structs import replace

from cluster.batches import BatchReader, put_score_requests, put_shares
from cluster.connection import private_ray
from cluster.run import short_collections
from rollouts.agent.reports import PieceAdded
from rollouts.config.schema import TeacherConfig
from rollouts.driver.coordinator import Coordinator
from rollouts.scheduler import commands, events
from rollouts.scheduler.config import ScheduleConfig
from rollouts.store.batch import scores_by_trajectory
from rollouts.trainer.packing import pack
from rollouts.types.pieces import Prompted, Sampled, Stepped
from rollouts.types.tasks import Task
from tests.store.feeding import CONFIG, METRICS, new_store

TOKENS, TURN_TOKENS, GROUP_SIZE, RANKS = 10_000_000, 500, 8, 4


def fill(coordinator, trajectories):
    """Plays one batch, of which half of the tokens are sampled. Returns its `StartUpdate`."""
    rng, turns = random.Random(0), TOKENS // trajectories // (2 * TURN_TOKENS)

    def tokens():
        return tuple(rng.choices(range(150_000), k=TURN_TOKENS))

    coordinator.start([events.EngineJoined(0)])
    draws = coordinator.submit([events.WeightsLoaded(0, 0)])
    coordinator.tasks_drawn((each, Task("task", "{}")) for each in draws)
    for number in range(trajectories):
        pieces = [Prompted("hi", tokens())]
        for turn in range(1, turns + 1):
            pieces.append(Sampled(tokens(), tuple(-rng.random() for _ in range(TURN_TOKENS)), 0))
            pieces.append(Stepped("act " * 500, "see " * 500, 0.0, tokens() * (turn < turns)))
        reports = [PieceAdded(number, 1, *each) for each in enumerate(pieces)]
        reports.append(events.TokensSampled(number, 1, 0, turns * TURN_TOKENS))
        decided = coordinator.submit([*reports, events.TrajectoryFinished(number, 1, number, "")])
    return next(each for each in decided if isinstance(each, commands.StartUpdate))


async def timed(name, work):
    task, began, longest = asyncio.ensure_future(work), time.perf_counter(), 0.0
    while not task.done():
        before = time.perf_counter()
        await asyncio.sleep(0)
        longest = max(longest, time.perf_counter() - before)
        time.sleep(1e-5)  # as an idle loop lets a thread run
    print(f"  {name}: {time.perf_counter() - began:.2f} s, stalling for {longest:.3f} s at most")
    return task.result()


@ray.remote(num_cpus=0)
def teacher(parcels):
    requests = chain.from_iterable(ray.get(parcels))
    return {key: array("f", each.example.logprobs) for key, each in requests}


async def scored_by_teachers(requests):
    [parcels] = await put_score_requests(requests, 1)
    return scores_by_trajectory(await teacher.remote(parcels))


async def measure(folder, trajectories, distils):
    schedule = ScheduleConfig(groups_per_update=trajectories // GROUP_SIZE, group_size=GROUP_SIZE)
    config = replace(CONFIG, schedule=schedule)
    if distils:
        tasks = (replace(config.tasks[0], domain="all"),)
        config = replace(config, tasks=tasks, teachers=(TeacherConfig(domain="all", model="m"),))
    with new_store(folder, config) as store:
        command = fill(coordinator := Coordinator(config, store), trajectories)

        async def commit():
            coordinator.update_finished(command, METRICS, 0.0, 1, scored)

        print(f"{trajectories:,} trajectories{', distilled' * distils}")
        reader = BatchReader(coordinator, config)

        async def read_ahead():
            reading = asyncio.create_task(reader.read_ahead())
            for each in command.members:
                reader.expect(each.trajectory)
                await asyncio.sleep(0)
                await asyncio.sleep(0)
            reading.cancel()

        await timed("read, before the update", read_ahead())
        by_segment, requests = await timed("select the targets", reader.examples(command))
        examples = [*by_segment.values()]
        assert sum(len(each.token_ids) for each in examples) == TOKENS
        scored = await timed("score", scored_by_teachers(requests)) if distils else {}
        await timed("send", put_shares(examples, RANKS))
        await timed("commit", commit())
        await timed("archive", coordinator.archive())
    began = time.perf_counter()
    pack(examples, 32_768)
    print(f"  the ranks together pack it in {time.perf_counter() - began:.2f} s")


if __name__ == "__main__":
    with private_ray(), short_collections():
        for count, distils in product((80, 400, 2000), (False, True)):
            (folder := Path(sys.argv[1], f"{count}, {distils}")).mkdir(parents=True)
            asyncio.run(measure(folder, count, distils))
