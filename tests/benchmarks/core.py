"""The core's events a second, with 10,000 and 100,000 live trajectories, side by side.

    python -m tests.benchmarks.core

Only `handle` is timed. Each event is about a running trajectory chosen at random. Three mixes run:
one report of tokens for each finish, which is the least there can be, and 8, which is an agent
episode's turns; and 8 again with batches that grow with the live work.
"""

import random
import time
from collections import deque

from rollouts.scheduler import commands as do
from rollouts.scheduler import events as saw
from rollouts.scheduler.admission import Admission
from rollouts.scheduler.config import ScheduleConfig, SchedulerSpec
from rollouts.scheduler.core import Scheduler
from rollouts.scheduler.policies import Rollover

ENGINES, GROUP_SIZE, FINISHES, ROUNDS = 100, 4, 50_000, 3


class Load:
    def __init__(self, live, groups_per_update):
        schedule = ScheduleConfig(groups_per_update=groups_per_update, group_size=GROUP_SIZE)
        policy = Rollover(schedule, Admission(live, fixed=True))
        self.core = Scheduler(SchedulerSpec(schedule=schedule, updates=10**9), policy=policy)
        self.rng, self.running, self.events, self.seconds = random.Random(0), [], 0, 0.0
        for event in [*map(saw.EngineJoined, range(ENGINES)), saw.RunStarted()]:
            self.tell(event)

    def tell(self, event):
        queue = deque([event])
        while queue:
            event, began = queue.popleft(), time.perf_counter()
            decided = self.core.handle(event)
            self.seconds += time.perf_counter() - began
            self.events += 1
            for command in decided:
                match command:
                    case do.StartTrajectory():
                        self.running.append(command.trajectory)
                    case do.DrawTask():
                        queue.append(saw.TaskDrawn(command.group, command.index, "task"))
                    case do.StartUpdate():
                        queue.append(saw.UpdateFinished(command.version + 1))
                    case do.LoadWeights():
                        queue.append(saw.WeightsLoaded(command.engine, command.version))

    def rate(self, reports):
        self.events, self.seconds, running = 0, 0.0, self.running
        for _ in range(FINISHES):
            for _ in range(reports):
                place = self.rng.randrange(len(running))
                total = time.monotonic_ns()  # so that each report has new tokens
                self.tell(saw.TokensSampled(running[place], 1, self.core.version, total, 1))
            running[place], running[-1] = running[-1], running[place]
            self.tell(saw.TrajectoryFinished(running.pop(), 1, self.rng.random(), "ended"))
        return self.events / self.seconds


def main():
    print("| reports for each finish | batch | 10,000 live | 100,000 live | cost per event |")
    for reports, grows in ((1, False), (8, False), (8, True)):
        loads = [Load(live, live // 10 if grows else 32) for live in (10_000, 100_000)]
        rounds = [[load.rate(reports) for load in loads] for _ in range(1 + ROUNDS)][1:]
        few, many = (sorted(rates)[ROUNDS // 2] for rates in zip(*rounds, strict=True))
        batch = "40% of live" if grows else 32 * GROUP_SIZE
        print(f"| {reports} | {batch} | {few:,.0f}/s | {many:,.0f}/s | {few / many:.2f}x |")


if __name__ == "__main__":
    main()
