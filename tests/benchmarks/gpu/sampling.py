"""The engine on default settings, with the GPU to itself."""

import time
from itertools import pairwise
from statistics import median

import torch
from transformers import GenerationConfig

from cluster.connection import private_ray
from rollouts.base.durable import remove
from rollouts.base.errors import InputError
from rollouts.config.schema import Config, KvConfig
from rollouts.inference.embedded.engine import EmbeddedEngine
from rollouts.inference.protocol import Forget
from rollouts.models.loading import empty_caches
from rollouts.models.memory_plan import DeviceUsers
from rollouts.models.sizes import model_sizes, plan_for
from tests.benchmarks.engine import STEPS, Transformers, contexts, request
from tests.benchmarks.gpu.rig import forward_flops
from tests.benchmarks.retention import next_token_s, ray_pool

BATCHES = [(64, 2048), (16, 16_384), (1, 1024)]


def new_engine(rig, folder):
    _ = rig.limits  # before the pool takes the memory
    engine = EmbeddedEngine(folder, Config(), rig.device)
    print(engine.facts.where, *engine.measure(0).warnings, sep="\n", flush=True)
    return engine


def engine(rig):
    ours = new_engine(rig, rig.model("1.7B"))
    steps_s = decode(rig, ours)
    prefill(rig, ours)
    restore(rig, ours)
    ours._pool.free()  # the baselines need the memory
    empty_caches()
    baselines(rig, steps_s[:2])


def decode_s(rig, engine, count, length):
    """A whole step, from its plan to its tokens on the host, as the median of five rounds."""
    prompts = contexts(count, length)
    for stream, prompt in enumerate(prompts):  # first, so that all begin to decode together
        next_token_s(engine, prompt, str(stream))
    for stream, prompt in enumerate(prompts):
        engine.accept(request(str(stream), prompt, 20 + 5 * STEPS, seed=stream))
    for _ in range(4):
        engine.step()
    rounds = [rig.seconds(lambda: [engine.step() for _ in range(STEPS)]) for _ in range(5)]
    rig.profile(lambda: [engine.step() for _ in range(10)])
    assert len(engine._batcher.turns) == count and not engine._batcher.queued
    for stream in range(count):
        engine.accept(Forget(str(stream)))
    return median(rounds) / STEPS


def decode(rig, engine, name="1.7B", batches=BATCHES):
    folder, steps_s = rig.model(name), []
    for count, length in batches:
        seconds = decode_s(rig, engine, count, length := rig.scaled(length))
        kv_bytes = count * (length + 4 + 5 * STEPS // 2) * engine.facts.token_bytes
        limit_s = (rig.itemsize * model_sizes(folder).parameters + kv_bytes) / rig.limits[0]
        print(
            f"{name}, decode {count} x {length:,}: {seconds * 1e3:.2f} ms a step, "
            f"{limit_s / seconds:.0%} of the limit of {limit_s * 1e3:.2f}",
            flush=True,
        )
        steps_s.append(seconds)
    return steps_s


def baselines(rig, ours):
    folder, batches = rig.model("1.7B"), [(n, rig.scaled(length)) for n, length in BATCHES[:2]]
    theirs = Transformers(folder)
    for name, measure in {"generate": generate_s, "generate_batch": generate_batch_s}.items():
        for own_s, (count, length) in zip(ours, batches, strict=True):
            seconds = measure(theirs, contexts(count, length))
            empty_caches()
            print(
                f"{name}, {count} x {length:,}: {seconds * 1e3:.2f} ms a step against our "
                f"{own_s * 1e3:.2f}; we are {seconds / own_s:.2f}x",
                flush=True,
            )


def generate_s(theirs, prompts):
    times = theirs.generate(prompts, 4 + STEPS)
    return (times[-1] - times[-1 - STEPS]) / STEPS


@torch.no_grad()
def generate_batch_s(theirs, prompts):
    """The median time between a sequence's tokens, once the last of them has begun to decode."""
    tokens = 4 * STEPS + len(prompts)
    settings = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=tokens, eos_token_id=-1)
    outputs = theirs.model.generate_batch(
        prompts, settings, progress_bar=False, record_timestamps=True
    )
    times = [each.timestamps for each in outputs.values()]
    begun, ended = max(each[0] for each in times), min(each[-1] for each in times)
    together = [at for at in times[0] if begun <= at <= ended]
    assert len(times) == len(prompts) and len(together) > 4, "they never decoded as one batch"
    return median(b - a for a, b in pairwise(together))


def prefill(rig, engine):
    folder, length = rig.model("1.7B"), rig.scaled(4096)

    def work(prompts):
        for stream, prompt in enumerate(prompts):
            engine.accept(request(str(stream), prompt, 1))
        while engine.busy:
            engine.step()
        for stream in range(len(prompts)):
            engine.accept(Forget(str(stream)))

    batches = [contexts(16, length) for _ in range(7)]
    seconds = median([rig.seconds(lambda: work(batches.pop())) for _ in range(6)][1:])
    rig.profile(lambda: work(batches.pop()))
    flops = 16 * forward_flops(folder, length, length * (length + 1) / 2, 1)
    print(
        f"prefill 16 x {length:,}: {16 * length / seconds:,.0f} tokens/s, "
        f"{flops / seconds / rig.limits[1]:.0%} of the peak"
    )


def restore(rig, engine):
    """The time to a resumed trajectory's next token, with the pool in a Ray actor."""
    length, times = rig.scaled(16_384), []
    engine.prefetch = lambda: None  # or part of the work would be done before the clock starts
    with private_ray():
        began = time.perf_counter()
        engine.use_pool(ray_pool(KvConfig(), rig.options.folder / "kv"))
        print(f"the pool is ready in {time.perf_counter() - began:.1f} s")
        for tokens in contexts(6, length + 1):
            prefill_s = next_token_s(engine, tokens[:-1])
            table = engine._cache._table
            for block in table.allocate(table.available):  # which evicts it, as other work would
                table.release(block)
            engine._cache._transfers.settle(wait=True)
            before = engine.counters.restored_bytes
            times.append((prefill_s, next_token_s(engine, tokens)))
            moved = engine.counters.restored_bytes - before
            engine.accept(Forget("a"))
    prefill_s, resume_s = map(median, zip(*times[1:], strict=True))
    print(
        f"a prefix of {length:,}: {moved / 1e9:.3g} GB and the next token in "
        f"{resume_s * 1e3:.0f} ms, {moved / resume_s / 1e9:.1f} GB/s; its prefill takes "
        f"{prefill_s * 1e3:.0f} ms, {prefill_s / resume_s:.1f}x"
    )


def large(rig):
    try:
        print(plan_for(rig.model("8B"), Config(), rig.device, DeviceUsers(engines=1, ranks=1)))
    except InputError as error:
        print(f"training it is refused: {error}")
    decode(rig, new_engine(rig, rig.model("8B")), "8B", [(64, 2048), (16, 16_384), (4, 1024)])
    remove(rig.model("8B"))  # for the room that the runs' checkpoints need
