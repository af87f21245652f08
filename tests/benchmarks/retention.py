"""What the external KV pool saves: on one resumed trajectory, and over many turns.

    python -m tests.benchmarks.retention [resume] [turns] [--no-ray] [--rounds 5]

The pool is a Ray actor, as in a run, or with --no-ray an object in this process.
"""

import argparse
import heapq
import os
import random
import time
from contextlib import nullcontext
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil
import ray

from cluster.actors.pool import PoolActor, RemotePool
from cluster.connection import private_ray
from rollouts.analysis.wording import kv_line
from rollouts.config.schema import Config, KvConfig, TrainConfig
from rollouts.inference.embedded.engine import EmbeddedEngine
from rollouts.inference.protocol import Forget
from rollouts.models.files import model_folder
from rollouts.models.loading import best_device
from rollouts.models.memory_plan import DeviceUsers
from tests.benchmarks.engine import MODEL, contexts, request

CONTEXT = 2000
TRAJECTORIES, TURNS, SAMPLED, OBSERVED, MEAN_WAIT_S = 32, 15, 32, 96, 5.0
PROMPT = CONTEXT - TURNS * SAMPLED - (TURNS - 1) * OBSERVED


def ray_pool(kv, files):
    return RemotePool(ray.remote(PoolActor).remote(kv, files))


def new_engine(folder, kv, files):
    """It takes turns with a trainer, and so gives up its memory when it is asked to."""
    config = Config(kv=kv, train=TrainConfig(free_memory=True))
    engine = EmbeddedEngine(folder, config, best_device(), DeviceUsers(engines=1, ranks=1))
    engine.use_pool(ray_pool(kv, files) if ray.is_initialized() else PoolActor(kv, files))
    return engine


def next_token_s(engine, tokens, stream="a"):
    began = time.perf_counter()
    engine.accept(request(stream, tokens, 1))
    while engine.busy:
        engine.step()
    return time.perf_counter() - began


def drop_from_page_cache(files):
    os.sync()
    for path in files.glob("*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def resume(folder, files, rounds):
    """Between the two, the engine gives up all its device memory, as for a colocated update."""
    for tier, kv in {"host memory": KvConfig(), "disk": KvConfig(host_bytes=0)}.items():
        engine, times, read = new_engine(folder, kv, files), [], 0
        engine.prefetch = lambda: None  # or there would be nothing left to wait for
        for tokens in contexts(1 + rounds, CONTEXT + 1):
            engine._pool.clear(range(40))
            prefill_s = next_token_s(engine, tokens[:-1])
            engine.pause(free_memory=True)
            engine.load(folder, 0)
            next_token_s(engine, tokens[-1:], "b")  # the first pass of new weights is always slow
            engine.accept(Forget("b"))
            engine._pool.clear(range(40))  # neither pays for the first touch of a page
            drop_from_page_cache(files)
            read -= psutil.disk_io_counters().read_bytes
            times.append((prefill_s, next_token_s(engine, tokens)))
            read += psutil.disk_io_counters().read_bytes
            engine.accept(Forget("a"))
        assert engine.counters.hit_tokens == CONTEXT * (1 + rounds)
        ratios = [prefill_s / resume_s for prefill_s, resume_s in times[1:]]
        prefill_s, resume_s = map(median, zip(*times[1:], strict=True))
        print(
            f"from {tier}: {resume_s * 1e3:.0f} ms against {prefill_s * 1e3:,.0f} ms, "
            f"{median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f}); "
            f"{read / (1 + rounds) / 1e6:.0f} MB read from disk; {kv_line(engine.counters)}",
            flush=True,
        )


def play(engine):
    """Tokens a second. Trajectories are ranked in the order of their admission, as in a run."""
    tokens = contexts(TRAJECTORIES, PROMPT)
    chances = list(map(random.Random, range(TRAJECTORIES)))
    began = time.monotonic()
    due = [(began, number) for number in range(TRAJECTORIES)]
    while due or engine.busy:
        while due and due[0][0] <= time.monotonic():
            number = heapq.heappop(due)[1]
            engine.accept(request(str(number), tokens[number], SAMPLED, rank=(number,)))
        if not engine.busy:
            time.sleep(0.01)
        for reply in engine.step():
            own = tokens[number := int(reply.stream)]
            own += reply.token_ids
            if len(own) == CONTEXT:
                engine.accept(Forget(reply.stream))
            else:
                own += contexts(1, OBSERVED)[0]
                wait_s = chances[number].expovariate(1 / MEAN_WAIT_S)
                heapq.heappush(due, (time.monotonic() + wait_s, number))
    return TRAJECTORIES * TURNS * SAMPLED / (time.monotonic() - began)


def turns(folder, files, rounds):
    token_bytes = new_engine(folder, KvConfig(host_bytes=0, disk_bytes=0), files).facts.token_bytes
    quarter, rates = TRAJECTORIES * CONTEXT * token_bytes // 4, []
    for name, limits in {"with": {}, "without": {"host_bytes": 0, "disk_bytes": 0}}.items():
        engine = new_engine(folder, KvConfig(device_bytes=quarter, **limits), files)
        rates.append(play(engine))
        print(f"{name} a pool: {rates[-1]:.1f} tokens/s; {kv_line(engine.counters)}", flush=True)
    print(f"the pool gives {rates[0] / rates[1]:.2f}x")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("measures", nargs="*", default=["resume", "turns"])
    parser.add_argument("--no-ray", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model", default=MODEL)
    arguments = parser.parse_args()
    folder = model_folder(arguments.model)
    with nullcontext() if arguments.no_ray else private_ray():
        for name in arguments.measures:
            with TemporaryDirectory(dir=".") as files:  # /tmp is often in memory
                measure = {"resume": resume, "turns": turns}[name]
                measure(folder, Path(files, "kv").absolute(), arguments.rounds)


if __name__ == "__main__":
    main()
