"""A stand-in for SGLang's server, which needs a GPU.

Its flags and request bodies are parsed by SGLang's own package, and a field that the package does
not know is refused. Its behaviour is our reading of SGLang's source, over a transformers model.
`POST /fault` makes it misbehave, and sets its metrics.
"""

import argparse
import asyncio
import json
import sys
from base64 import b64encode
from collections import Counter
from copy import deepcopy
from importlib.machinery import ModuleSpec
from itertools import takewhile
from pathlib import Path
from typing import Annotated
from unittest.mock import MagicMock

import torch
import uvicorn
from fastapi import Body, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse, PlainTextResponse, StreamingResponse
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, DynamicCache

for part in ("", ".io", ".transforms", ".transforms.functional", ".transforms.v2"):
    name = f"torchvision{part}"  # which SGLang imports, and no CPU build of torch 2.13 has
    sys.modules[name] = MagicMock(__spec__=ModuleSpec(name, None), __path__=[])

from sglang.srt.entrypoints.api_contract import generate_contract_error  # noqa: E402
from sglang.srt.managers import io_struct  # noqa: E402
from sglang.srt.sampling.sampling_params import SamplingParams  # noqa: E402
from sglang.srt.server_args import ServerArgs  # noqa: E402
from sglang.srt.utils.weight_versions import (  # noqa: E402
    WeightVersionSpan,
    add_weight_versions_to_meta_info,
)

parser = argparse.ArgumentParser()
ServerArgs.add_cli_args(parser)
flags = parser.parse_args()
app = FastAPI()


class State:
    model = AutoModelForCausalLM.from_pretrained(flags.model_path)
    adapters: dict[str, object]
    label, fault, is_released = "default", None, False
    unpaused = asyncio.Event()
    aborted: dict[str, bool]
    caches: list[tuple[str, list[int], DynamicCache]]


state, totals = State(), Counter()
state.aborted, state.caches, state.adapters = {}, [], {}
state.unpaused.set()


@app.middleware("http")
async def check_key(request: Request, answer):
    wanted = flags.api_key and not request.url.path.startswith(("/health", "/metrics"))
    if wanted and request.headers.get("Authorization") != f"Bearer {flags.api_key}":
        return JSONResponse({"error": "Unauthorized"}, 401)
    return await answer(request)


async def refuse_unknown_fields(order, request):
    if unknown := (await request.json()).keys() - set(order.__struct_fields__):
        raise HTTPException(400, f"unknown fields: {unknown}")


def cached_start(salt, tokens):
    def shared(own):
        return sum(takewhile(bool, map(int.__eq__, own, tokens[:-1])))

    hits = [(shared(own), kv) for own_salt, own, kv in state.caches if own_salt == salt]
    length, cache = max(hits, key=lambda hit: hit[0], default=(0, None))
    totals["cached_tokens_total"] += length
    if not length:
        return DynamicCache()
    cache = deepcopy(cache)
    if extra := cache.get_seq_length() - length:
        cache.crop(-extra)
    return cache


@torch.no_grad()
def draw(tokens, cache, given, params, adapter):
    model = state.adapters[adapter] if adapter else state.model
    logits = model(torch.tensor([tokens[cache.get_seq_length() :]]), past_key_values=cache)
    logits = logits.logits[0, -1]
    scaled = logits / params.temperature
    if given.get("top_k", state.model.generation_config.top_k) > 0:
        scaled[scaled < scaled.topk(5).values[-1]] = -torch.inf
    rng = torch.Generator()
    rng.manual_seed(hash((params.sampling_seed, len(tokens))))
    token = torch.multinomial(scaled.softmax(-1), 1, generator=rng).item()
    reported = logits if state.fault == "original_logprobs" else scaled
    return [reported.log_softmax(-1)[token].item(), token, None]


@torch.no_grad()
def routing(tokens, start):
    scores = torch.stack(
        state.model(torch.tensor([tokens]), output_router_logits=True).router_logits, 1
    )
    chosen = scores[start:].topk(state.model.config.num_experts_per_tok).indices
    return b64encode(chosen.int().numpy().tobytes()).decode()


async def sample(order, params):
    await state.unpaused.wait()
    tokens, drawn, reason = list(order.input_ids), [], None
    cache = cached_start(order.cache_salt, tokens)
    state.aborted[order.rid] = False
    try:
        while not reason:
            await asyncio.sleep(0.001)
            before = len(drawn)
            if state.aborted[order.rid] or state.fault == "aborts_everything":
                if state.fault == "empty_abort":
                    return
                reason = {"type": "abort", "message": "Aborted", "status_code": None}
            else:
                drawn.append(draw(tokens, cache, order.sampling_params, params, order.lora_path))
                tokens.append(drawn[-1][1])
                if tokens[-1] in {*(params.stop_token_ids or ()), state.model.config.eos_token_id}:
                    reason = {"type": "stop", "matched": tokens[-1]}
                elif len(drawn) == params.max_new_tokens:
                    reason = {"type": "length", "length": len(drawn)}
            meta = {
                "finish_reason": reason,
                "output_token_logprobs": drawn[before * flags.incremental_streaming_output :],
                "output_token_logprobs_length": len(drawn),
            }
            if not (flags.incremental_streaming_output or reason):  # the list is sent as it grows
                meta["output_token_logprobs_length"] -= len(drawn) % 2
            if reason and order.return_routed_experts:
                meta["routed_experts"] = routing(tokens[:-1], order.routed_experts_start_len)
            span = WeightVersionSpan(version=state.label, start=0, end=len(drawn))
            add_weight_versions_to_meta_info(meta, [span], len(drawn))
            yield f"data: {json.dumps({'meta_info': meta})}\n\n"
        yield "data: [DONE]\n\n"
    finally:
        del state.aborted[order.rid]
        state.caches = [
            *state.caches[-63:],
            (order.cache_salt, tokens[: cache.get_seq_length()], cache),
        ]


@app.post("/generate")
async def generate(order: io_struct.GenerateReqInput, request: Request):
    if error := generate_contract_error(await request.json()):
        raise HTTPException(400, error)
    order.normalize_batch_and_arguments()
    params = SamplingParams(**order.sampling_params)
    params.verify(state.model.config.vocab_size)
    assert order.stream and order.return_logprob and not state.is_released
    return StreamingResponse(sample(order, params), media_type="text/event-stream")


def abort(order):
    for each in filter(order.matches, state.aborted):
        state.aborted[each] = state.fault != "ignores_abort"


@app.post("/abort_request")
async def abort_request(order: Annotated[io_struct.AbortReq, Body()], request: Request):
    await refuse_unknown_fields(order, request)
    abort(order)


@app.post("/pause_generation")
async def pause(order: Annotated[io_struct.PauseGenerationReqInput, Body()], request: Request):
    await refuse_unknown_fields(order, request)
    assert order.mode == "abort"
    state.unpaused.clear()
    abort(io_struct.AbortReq(abort_all=True))


@app.post("/continue_generation")
async def resume(order: Annotated[io_struct.ContinueGenerationReqInput, Body()]):
    state.unpaused.set()


@app.post("/update_weights_from_disk")
async def load(order: Annotated[io_struct.UpdateWeightFromDiskReqInput, Body()], request: Request):
    await refuse_unknown_fields(order, request)
    try:
        state.model = AutoModelForCausalLM.from_pretrained(order.model_path, local_files_only=True)
    except (OSError, ValueError) as error:
        return JSONResponse({"success": False, "message": str(error)}, 400)
    state.label = order.weight_version or state.label
    state.caches = [] if order.flush_cache else state.caches
    return {"success": True}


@app.post("/load_lora_adapter")
async def load_adapter(
    order: Annotated[io_struct.LoadLoRAAdapterReqInput, Body()], request: Request
):
    await refuse_unknown_fields(order, request)
    if not flags.enable_lora or order.lora_name in state.adapters:
        raise HTTPException(400, "LoRA is not enabled, or that name is taken")
    folder, model = Path(order.lora_path), deepcopy(state.model)
    config = json.loads((folder / "adapter_config.json").read_text())
    weights = load_file(folder / "adapter_model.safetensors")
    for name in (each for each in weights if "lora_A" in each):
        layer = model.get_submodule(name.removeprefix("base_model.model.").partition(".lora")[0])
        change = weights[name.replace("lora_A", "lora_B")] @ weights[name]
        layer.weight.data += config["lora_alpha"] / config["r"] * change
    state.adapters[order.lora_name], state.caches = model, []  # KV is keyed by each load's own id


@app.post("/unload_lora_adapter")
async def unload_adapter(order: Annotated[io_struct.UnloadLoRAAdapterReqInput, Body()]):
    if not state.adapters.pop(order.lora_name, None):
        raise HTTPException(400, "there is no such adapter")


@app.post("/update_weight_version")
async def relabel(order: Annotated[io_struct.UpdateWeightVersionReqInput, Body()]):
    state.label = order.new_version


@app.post("/release_memory_occupation")
async def release(order: Annotated[io_struct.ReleaseMemoryOccupationReqInput, Body()]):
    totals["releases"] += 1
    if totals["releases"] == 1 or not flags.enable_memory_saver:
        raise HTTPException(400, "it is not idle")
    state.is_released, state.caches = True, []


@app.post("/resume_memory_occupation")
async def occupy(order: Annotated[io_struct.ResumeMemoryOccupationReqInput, Body()]):
    state.is_released = False


@app.get("/health")
@app.get("/model_info")
async def model_info():
    return {
        "weight_version": state.label,
        "is_released": state.is_released,
        "calls": len(state.aborted),
    }


@app.get("/server_info")
async def server_info():
    return {
        "model_path": flags.model_path,
        "dtype": flags.dtype,
        "enable_lora": flags.enable_lora,
        "max_lora_rank": flags.max_lora_rank,
        "enable_return_routed_experts": flags.enable_return_routed_experts,
        "enable_metrics": flags.enable_metrics,
        "enable_memory_saver": flags.enable_memory_saver,
        "mem_fraction_static": flags.mem_fraction_static,
        "speculative_draft_model_path": flags.speculative_draft_model_path,
        "max_req_input_len": flags.context_length - 6,
        "max_total_num_tokens": flags.context_length * flags.max_running_requests,
        "internal_states": [{"effective_max_running_requests_per_dp": flags.max_running_requests}],
    }


@app.get("/metrics", response_class=PlainTextResponse)
async def metrics():
    figures = {"token_usage": len(state.aborted) / flags.max_running_requests, **totals}
    return "".join(f'sglang:{name}{{tp_rank="0"}} {each}\n' for name, each in figures.items())


@app.post("/fault")
async def set_fault(request: Request):
    order = await request.json()
    state.fault = order.pop("name", None)
    totals.clear()
    totals.update(order)


uvicorn.run(app, host=flags.host, port=flags.port, log_level="warning")
