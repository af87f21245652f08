"""SGLang's routes and flags, as of version 1.0."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
from msgspec import Struct

from rollouts.base.errors import InputError
from rollouts.config.schema import Config
from rollouts.inference.servers.api import (
    ADAPTER_NAME,
    USABLE_MEMORY,
    Description,
    Load,
    ServerCall,
    StreamChunk,
)
from rollouts.inference.servers.http import LOAD_TIMEOUT_S, Http, ServerError
from rollouts.inference.servers.process import free_gpu_fraction
from rollouts.models.routing import RoutingShape

_RELEASE_TRIES = 60
_FLAT = 1e4
"""At this temperature, every token has the same log-probability."""


class _Span(Struct):
    version: str


class _Meta(Struct):
    finish_reason: dict[str, Any] | None = None
    output_token_logprobs: list[tuple[float, int, str | None]] = []
    output_token_logprobs_length: int = 0
    """The count for the whole call. By a server flag, the list has all or only the newest."""
    weight_versions: list[_Span] = []
    routed_experts: bytes | None = None


class _Chunk(Struct):
    meta_info: _Meta


class _Rank(Struct):
    effective_max_running_requests_per_dp: int


class _Info(Struct):
    model_path: str
    max_req_input_len: int
    max_total_num_tokens: int
    internal_states: list[_Rank]
    enable_metrics: bool
    enable_memory_saver: bool = False
    enable_return_routed_experts: bool = False
    enable_lora: bool | None = None
    max_lora_rank: int | None = None
    speculative_draft_model_path: str | None = None


class _Weights(Struct):
    weight_version: str


class Sglang:
    name = "SGLang"
    context_flag = "--context-length"
    sleep_flag = "--enable-memory-saver"
    lora_flags = "--enable-lora, --lora-target-modules all and --max-lora-rank"

    def __init__(self, http: Http) -> None:
        self._http = http
        self._can_sleep = self._has_adapter = False

    @staticmethod
    def command(model: Path, port: int, config: Config) -> tuple[list[str], dict[str, str]]:
        lora = ["--enable-lora", "--lora-target-modules", "all", "--enable-weights-cpu-backup"]
        lora += ["--max-lora-rank", str(config.train.lora_rank)]
        return [
            *("-m", "sglang.launch_server", "--model-path", str(model)),
            *("--host", "127.0.0.1", "--port", str(port), "--tp-size", str(config.engine.gpus)),
            *("--enable-metrics", "--incremental-streaming-output"),
            *(lora if config.train.lora_rank else ()),
        ], {}

    @staticmethod
    async def memory_arguments(gpus: float, python: str | None) -> list[str]:
        """SGLang's fraction is of the memory that is free as it starts, and not of the whole."""
        if not 0 < gpus < 1:
            return []
        fraction = USABLE_MEMORY * min(1, gpus / await free_gpu_fraction(python))
        return ["--mem-fraction-static", f"{fraction:.2f}"]

    async def describe(self, temperature: float) -> Description:
        if not await self._http.has_route("/update_weights_from_disk"):
            raise InputError("does not look like SGLang. Check the address, and engine.kind")
        for path in ("/model_info", "/pause_generation", "/continue_generation"):
            if not await self._http.has_route(path):
                raise InputError(f"has no {path}. Use version 1.0 or later, and not its router")
        info = await self._http.get("/server_info", _Info)
        if not info.enable_metrics:
            raise InputError("reports no load. Start it with --enable-metrics")
        if info.speculative_draft_model_path not in (None, info.model_path):
            raise InputError(
                "would load each version into its draft model too. "
                "Start it without --speculative-draft-model-path"
            )
        self._can_sleep = info.enable_memory_saver
        max_batch = sum(each.effective_max_running_requests_per_dp for each in info.internal_states)
        return Description(
            info.model_path,
            info.max_req_input_len,
            info.max_total_num_tokens,
            max_batch,
            max_lora_rank=(info.enable_lora and info.max_lora_rank) or 0,
            gives_routing=info.enable_return_routed_experts,
        )

    async def generate(self, call: ServerCall) -> AsyncGenerator[StreamChunk]:
        body = {
            "rid": call.id,
            "input_ids": call.token_ids,
            "cache_salt": call.salt,
            "stream": True,
            **({"lora_path": ADAPTER_NAME} if self._has_adapter else {}),
            "return_logprob": True,
            "sampling_params": {
                **call.distribution,
                "temperature": call.temperature,
                "sampling_seed": call.seed,
                "max_new_tokens": call.max_tokens,
                "stop_token_ids": call.stop_ids,
            },
        }
        if call.routing:
            body["return_routed_experts"] = True
            body["routed_experts_start_len"] = len(call.token_ids) - 1
        seen = 0
        async with aclosing(self._http.events("/generate", body, _Chunk)) as chunks:
            async for chunk in chunks:
                parsed = _stream_chunk(chunk.meta_info, seen, call.routing)
                seen += len(parsed.tokens)
                yield parsed

    async def abort(self, call_ids: Sequence[str]) -> None:
        for each in call_ids:
            await self._http.post("/abort_request", {"rid": each})

    async def pause(self) -> None:
        await self._http.post("/pause_generation", {"mode": "abort"})

    async def free_memory(self, keeps_weights: bool) -> None:
        """Retries, because SGLang refuses while its hierarchical cache is still writing.

        Whether it keeps its weights in host memory is up to a flag, which `command` gives.
        """
        for left in reversed(range(_RELEASE_TRIES)):
            try:
                await self._http.post("/release_memory_occupation", timeout_s=LOAD_TIMEOUT_S)
                return
            except ServerError as error:
                if not (left and error.status):
                    raise
            await asyncio.sleep(0.5)

    async def load(self, folder: Path, label: str) -> None:
        await self._wake()
        order = {"model_path": str(folder), "weight_version": label, "flush_cache": False}
        await self._http.post("/update_weights_from_disk", order, LOAD_TIMEOUT_S)
        self._has_adapter = False

    async def load_adapter(self, folder: Path, label: str) -> None:
        await self._wake()
        with suppress(ServerError):  # it may have none
            await self._http.post("/unload_lora_adapter", {"lora_name": ADAPTER_NAME})
        order = {"lora_name": ADAPTER_NAME, "lora_path": str(folder)}
        await self._http.post("/load_lora_adapter", order, LOAD_TIMEOUT_S)
        await self._http.post("/update_weight_version", {"new_version": label})
        self._has_adapter = True

    async def _wake(self) -> None:
        if self._can_sleep:  # it does nothing to memory that was not released
            await self._http.post("/resume_memory_occupation", timeout_s=LOAD_TIMEOUT_S)

    async def resume(self) -> None:
        await self._http.post("/continue_generation")

    async def check_logprobs(self) -> None:
        call = ServerCall(uuid4().hex, [0], 8, _FLAT, [], seed=0, salt=uuid4().hex)
        values = [value async for parsed in self.generate(call) for _, value in parsed.tokens]
        if values and max(values) - min(values) > 0.1:
            raise InputError(
                "does not give log-probabilities with the temperature applied. "
                "Start it without SGLANG_RETURN_ORIGINAL_LOGPROB in its environment"
            )

    async def read_load(self) -> Load:
        metrics = await self._http.metrics()

        def total(name: str) -> float:
            return sum(metrics[f"sglang:{name}"])

        return Load(
            label=(await self._http.get("/model_info", _Weights)).weight_version,
            waiting=int(total("num_queue_reqs")),
            kv_used=max(metrics["sglang:token_usage"], default=0.0),
            preemptions=int(total("num_retracted_requests_total")),
            hit_tokens=int(total("cached_tokens_total")),
            token_gaps=total("inter_token_latency_seconds_count"),
            token_gaps_s=total("inter_token_latency_seconds_sum"),
        )


def _stream_chunk(meta: _Meta, seen: int, shape: RoutingShape | None) -> StreamChunk:
    if isinstance(status := (meta.finish_reason or {}).get("status_code"), int):
        raise ServerError(f"/generate failed: {(meta.finish_reason or {}).get('message')}", status)
    listed, length = meta.output_token_logprobs, meta.output_token_logprobs_length
    if len(listed) >= length:  # the whole list, which may have grown since it was counted
        listed = listed[seen:length]
    elif seen + len(listed) != length:
        raise ServerError("/generate left out some tokens", 200)
    return StreamChunk(
        [(token, logprob) for logprob, token, _ in listed],
        {each.version for each in meta.weight_versions if seen or listed},
        is_last=meta.finish_reason is not None,
        routing=shape.encode(np.frombuffer(meta.routed_experts or b"", np.int32)) if shape else (),
    )
