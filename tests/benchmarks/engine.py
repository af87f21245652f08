"""Decoding and prefill: the embedded engine, transformers' `generate` and vLLM, in turns.

    python -m tests.benchmarks.engine [--vllm PYTHON [--options="--enforce-eager"]] [--rounds 5]

All sample at temperature 1 from random contexts. vLLM is spared log-probabilities, seeds and
streaming, and its processes are stopped while the others run.
"""

import argparse
import asyncio
import os
import random
import signal
import time
from contextlib import ExitStack, aclosing
from copy import deepcopy
from itertools import count
from statistics import median

import torch
from transformers import StoppingCriteria

from rollouts.config.schema import Config, KvConfig
from rollouts.inference.embedded.engine import EmbeddedEngine
from rollouts.inference.protocol import Forget, Request
from rollouts.inference.servers.http import Http
from rollouts.inference.servers.process import free_port, server_process
from rollouts.inference.servers.vllm import Vllm
from rollouts.models.files import model_folder
from rollouts.models.loading import best_device, load_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQUENCES, STEPS = 32, 48
DTYPE = "bfloat16" if torch.cuda.is_available() else "float32"
CHANCE = random.Random(0)


def contexts(number, length):
    return [CHANCE.choices(range(10, 40_000), k=length) for _ in range(number)]


def request(stream, tokens, max_tokens, **more):
    fixed = {"trajectory": 0, "temperature": 1.0, "stop_ids": frozenset(), "seed": 0}
    return Request(stream=stream, token_ids=tuple(tokens), max_tokens=max_tokens, **fixed | more)


class Cached:
    """Decoding takes the difference of two calls, whose contexts are both in the prefix cache."""

    def decode(self, prompts):
        self.seconds(prompts, 1)
        return -self.seconds(prompts, 4) + self.seconds(prompts, 4 + STEPS)

    def prefill(self, prompts):
        return self.seconds(prompts, 1)


class Embedded(Cached):
    def __init__(self, folder):
        config = Config(kv=KvConfig(device_bytes=3 * 2**30))
        self.engine = EmbeddedEngine(folder, config, best_device())
        self.engine._pool.kv.zero_()  # as vLLM does at its start, so that no page is new
        self.numbers = count()

    def seconds(self, prompts, max_tokens):
        began, streams = time.perf_counter(), [str(next(self.numbers)) for _ in prompts]
        for stream, prompt in zip(streams, prompts, strict=True):
            self.engine.accept(request(stream, prompt, max_tokens, seed=int(stream)))
        while self.engine.busy:
            self.engine.step()
        for stream in streams:
            self.engine.accept(Forget(stream))
        return time.perf_counter() - began


class Server(Cached):
    def __init__(self, folder, python, options, stack):
        port = free_port()
        arguments, variables = Vllm.command(folder, port, Config())
        arguments += ["--dtype", DTYPE, "--max-model-len", "2048", *options.split()]
        if torch.cuda.is_available():
            arguments += ["--gpu-memory-utilization", "0.3"]
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
        variables |= {"VLLM_CPU_KVCACHE_SPACE": "3", "VLLM_CPU_OMP_THREADS_BIND": cores}
        self.server = stack.enter_context(server_process(python, arguments, variables))
        self.url = f"http://127.0.0.1:{port}"
        stack.callback(os.killpg, self.server.process.pid, signal.SIGCONT)
        self.timed(self.server.wait_until_up)

    def seconds(self, prompts, max_tokens):
        settings = {"max_tokens": max_tokens, "ignore_eos": True, "detokenize": False}
        bodies = [{"token_ids": each, "sampling_params": settings} for each in prompts]
        route = "/inference/v1/generate"
        return self.timed(lambda http: asyncio.gather(*(http.post(route, e) for e in bodies)))

    def timed(self, work):
        async def run():
            async with aclosing(Http(self.url)) as http:
                began = time.perf_counter()
                await work(http)
                return time.perf_counter() - began

        os.killpg(self.server.process.pid, signal.SIGCONT)
        seconds = asyncio.run(run())
        os.killpg(self.server.process.pid, signal.SIGSTOP)
        return seconds


class Transformers(StoppingCriteria):
    def __init__(self, folder):
        self.model = load_model(folder, best_device(), getattr(torch, DTYPE))
        self.read = self.cache = None

    def __call__(self, ids, scores, **_):
        ids[0, -1].item()  # waits for a GPU
        self.times.append(time.perf_counter())
        return torch.zeros(len(ids), dtype=torch.bool, device=ids.device)

    @torch.inference_mode()
    def generate(self, prompts, tokens, cache=None):
        ids, self.times = torch.tensor(prompts, device=self.model.device), [time.perf_counter()]
        self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            cache=cache,
            do_sample=True,
            top_k=0,
            max_new_tokens=tokens,
            eos_token_id=None,
            stopping_criteria=[self],
        )
        return self.times

    @torch.inference_mode()
    def decode(self, prompts):
        if prompts is not self.read:
            ids = torch.tensor(prompts, device=self.model.device)[:, :-1]
            self.read, self.cache = prompts, self.model(ids, logits_to_keep=1).cache
        times = self.generate(prompts, 4 + STEPS, deepcopy(self.cache))
        return times[-1] - times[-1 - STEPS]

    def prefill(self, prompts):
        began, ended = self.generate(prompts, 1)
        return ended - began


def compare(engines, rounds):
    # One more token, so that the context before it fills whole blocks of every size.
    measures = {
        "decode at 128": ("decode", SEQUENCES, 129, SEQUENCES * STEPS),
        "decode at 512": ("decode", SEQUENCES, 513, SEQUENCES * STEPS),
        "prefill": ("prefill", 8, 1024, 8 * 1024),
    }
    for engine in engines.values():
        engine.decode(contexts(4, 33))
    for name, (method, number, length, tokens) in measures.items():
        rates = {each: [] for each in engines}
        known = contexts(number, length)
        for _ in range(rounds):
            prompts = known if method == "decode" else contexts(number, length)
            for each, engine in engines.items():
                rates[each].append(tokens / getattr(engine, method)(prompts))
        for each, own in rates.items():
            ratios = [ours / theirs for ours, theirs in zip(rates["embedded"], own, strict=True)]
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            against = f"; embedded is {median(ratios):.2f}x ({spread})" * (each != "embedded")
            print(f"{name}, {each}: {median(own):,.0f} tokens/s{against}", flush=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--vllm", metavar="PYTHON")
    parser.add_argument("--options", default="")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model", default=MODEL)
    arguments = parser.parse_args()
    folder = model_folder(arguments.model)
    with ExitStack() as stack:
        engines = {"embedded": Embedded(folder), "transformers": Transformers(folder)}
        if arguments.vllm:
            engines["vLLM"] = Server(folder, arguments.vllm, arguments.options, stack)
        print(engines["embedded"].engine.facts.where, flush=True)
        compare(engines, arguments.rounds)


if __name__ == "__main__":
    main()
