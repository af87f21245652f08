"""What the memory plan needs to know of a model and a device. It reads no weights."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rollouts.base.errors import InputError, first_line
from rollouts.config.schema import Config
from rollouts.models.fusion import decoder_layers
from rollouts.models.loading import chosen_dtype
from rollouts.models.memory_plan import (
    DeviceUsers,
    Hardware,
    ModelSizes,
    host_memory_bytes,
    plan_memory,
)
from rollouts.models.support import recurrent_layers
from rollouts.types.memory_plan import MemoryPlan


def plan_for(folder: Path, config: Config, device: torch.device, users: DeviceUsers) -> MemoryPlan:
    is_gpu = device.type == "cuda"
    hardware = Hardware(
        device.type,
        torch.cuda.get_device_properties(device).total_memory if is_gpu else host_memory_bytes(),
        *(chosen_dtype(each.dtype, device).itemsize for each in (config.engine, config.train)),
    )
    return plan_memory(config, model_sizes(folder), hardware, users)


def model_sizes(folder: Path) -> ModelSizes:
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    except (OSError, ValueError) as error:
        problem = f"{folder} is no causal language model: {first_line(error)}"
        raise InputError(f"model.name: {problem}") from error
    config: Any = model.config.get_text_config()
    chosen = getattr(config, "num_experts_per_tok", None) or 1
    layers = decoder_layers(model) or [model]
    # A matrix product keeps its input, and what follows keeps its output.
    activations = sum(
        sum(each.shape[-2:]) * (chosen if each.ndim == 3 else 1)
        for layer in layers
        for each in layer.parameters()
        if each.ndim > 1
    )
    return ModelSizes(
        parameters=model.num_parameters(),
        layers=len(layers),
        hidden=config.hidden_size,
        vocabulary=config.vocab_size,
        token_kv=2 * _kv_width(config) * max(1, len(layers) - len(recurrent_layers(model))),
        layer_activations=activations // len(layers),
        context=getattr(config, "max_position_embeddings", None),
    )


def _kv_width(config: Any) -> int:
    if rank := getattr(config, "kv_lora_rank", None):
        return int(rank + config.qk_rope_head_dim)
    heads = getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return int(width * (getattr(config, "num_key_value_heads", None) or heads))
