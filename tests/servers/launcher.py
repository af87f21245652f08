"""Starts inference servers for a tiny model, on loopback."""

import asyncio
import os
import shlex
import signal
from contextlib import ExitStack, aclosing
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from transformers import GenerationConfig

from rollouts.config.schema import Config
from rollouts.inference.servers.http import Http, ServerError
from rollouts.inference.servers.process import ServerProcess, free_port, server_process
from rollouts.inference.servers.sglang import Sglang
from rollouts.inference.servers.vllm import Vllm
from tests import tiny
from tests.cluster.nodes import hiding

HERE = Path(__file__).parent
CPU_PYTHON = HERE.parents[1] / ".venv-servers/bin/python"
HAS_GPU = torch.cuda.is_available()
DTYPE = "bfloat16" if HAS_GPU else "float32"
OPTIONS = {
    "vllm": f"--dtype {DTYPE} --max-model-len 1024 --enforce-eager --max-num-seqs 16"
    + " --gpu-memory-utilization 0.2" * HAS_GPU,
    "sglang": f"--dtype {DTYPE} --context-length 1024 --max-running-requests 16"
    " --enable-deterministic-inference" + " --mem-fraction-static 0.3" * HAS_GPU,
}
VARIABLES = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
VARIABLES |= {"OMP_NUM_THREADS": "1"}


class Server(NamedTuple):
    url: str
    port: int
    process: ServerProcess

    def kill(self):
        os.killpg(self.process.process.pid, signal.SIGKILL)


class Launcher(ExitStack):
    def __init__(self, folder, vllm, sglang):
        super().__init__()
        self._folder, self._named, self._shared = folder, {"vllm": vllm, "sglang": sglang}, {}

    @cached_property
    def models(self):
        """Two sets of weights, with heads wide enough for vLLM, and defaults that distort."""
        folders = [tiny.save_model(self._folder / f"v{n}", seed=n, head_dim=64) for n in (0, 1)]
        for folder in folders:
            defaults = {"top_p": 0.5, "top_k": 5, "repetition_penalty": 1.5, "temperature": 0.3}
            GenerationConfig(do_sample=True, eos_token_id=tiny.END, **defaults).save_pretrained(
                folder
            )
        return folders

    def python(self, kind):
        if self._named[kind]:
            return self._named[kind]
        assert CPU_PYTHON.exists(), "make test-slow installs the servers"
        if kind == "vllm":
            return str(CPU_PYTHON)
        script = self._folder / "python"
        stand_in = shlex.join(map(str, (CPU_PYTHON, HERE / "sglang_stand_in.py")))
        memory = '[ "$1" = -c ] && exec echo "${FREE_GPU_PERCENT:-100}" 100'
        script.write_text(f'#!/bin/sh\n{memory}\nshift 2\nexec {stand_in} "$@"\n')
        script.chmod(0o755)
        return str(script)

    def shared(self, kind):
        """One that lasts for the session."""
        if kind not in self._shared:
            self._shared[kind] = self.start(self, kind)
        return self._shared[kind]

    def start(self, stack, kind, *options, without=(), port=None, hidden=None, model=None):
        """As Rollover would start it, but for the words and variables in `without`.

        It sees an empty folder in place of `hidden`.
        """
        port = port or free_port()
        command = {"vllm": Vllm, "sglang": Sglang}[kind].command
        arguments, variables = command(model or self.models[0], port, Config())
        arguments = [each for each in arguments if each not in without]
        variables = {name: each for name, each in variables.items() if name not in without}
        arguments += [*OPTIONS[kind].split(), *options]
        python = self.python(kind)
        if hidden:
            python, arguments = "unshare", [*hiding(hidden)[1:], python, *arguments]
        started = server_process(python, arguments, variables | VARIABLES)
        server = Server(f"http://127.0.0.1:{port}", port, stack.enter_context(started))
        asyncio.run(_wait_for(server))
        return server


async def _wait_for(server):
    async with aclosing(Http(server.url)) as http:
        try:
            await server.process.wait_until_up(http)
        except ServerError:
            pytest.fail(server.process.log_tail())
