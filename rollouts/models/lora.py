"""LoRA adapters: PEFT trains and stores them, and an engine adds them to its base weights."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rollouts.base.durable import replacing
from rollouts.base.errors import InputError
from rollouts.models.files import ADAPTER_CONFIG, ADAPTER_FILE
from rollouts.models.fusion import decoder_layers
from rollouts.models.loading import HOST, load_model, load_tokenizer
from rollouts.models.untrained import read_untrained

_PREFIX = "base_model.model."
_ROUTERS = {"gate", "router", "shared_expert_gate"}


def add_adapter(model: PreTrainedModel, rank: int, alpha: int, folder: Path) -> None:
    """Freezes the model, and adapts its layers' projections, from `folder` if that has an adapter.

    A new adapter is always the same, so updates can be made again from version 0.
    """
    from peft import LoraConfig, inject_adapter_in_model
    from peft.tuners.lora import LoraLayer

    layers = {
        name.rpartition(".")[2]: each
        for layer in decoder_layers(model)
        for name, each in layer.named_modules()
        if isinstance(each, nn.Linear | Conv1D)
    }
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,
        target_modules=sorted(layers.keys() - _ROUTERS),
        fan_in_fan_out=any(isinstance(each, Conv1D) for each in layers.values()),
    )
    with torch.random.fork_rng([]), HOST:
        torch.default_generator.manual_seed(0)
        inject_adapter_in_model(config, model)
    for layer in model.eval().modules():
        if isinstance(layer, LoraLayer):
            layer.cast_input_dtype_enabled = False  # autocast does that
    stored = load_file(folder / ADAPTER_FILE) if (folder / ADAPTER_FILE).exists() else None
    for name, weight in adapter_weights(model).items():
        weight.data = (stored[name] if stored else weight.data).to(weight.device, torch.float32)


@contextmanager
def adapter_disabled(model: nn.Module) -> Iterator[None]:
    """By scaling it to nothing. PEFT's own switch would change which weights are trained."""
    scalings = [each.scaling for each in model.modules() if hasattr(each, "lora_A")]
    tables = cast("list[dict[str, float]]", scalings)
    assert tables, "the model has an adapter"
    scale = tables[0]["default"]
    try:
        for each in tables:
            each["default"] = 0.0
        yield
    finally:
        for each in tables:
            each["default"] = scale


def adapter_weights(model: nn.Module) -> dict[str, Tensor]:
    """By the names that PEFT stores them under. Empty for a model with no adapter."""
    weights = (each for each in model.named_parameters() if ".lora_" in each[0])
    return {_PREFIX + name.replace(".default.", "."): each for name, each in weights}


def adapter_config(model: Any, base: str) -> str:
    """The text of `ADAPTER_CONFIG`. `base` is the folder of the model that was adapted."""
    table = model.peft_config["default"].to_dict() | {"base_model_name_or_path": base}
    return json.dumps(table | {"inference_mode": True}, indent=2, default=sorted)


class MergedWeights(Mapping[str, Tensor]):
    """A base model's weights plus an adapter's. Each sum is made on `device` when it is read."""

    def __init__(self, base: Mapping[str, Tensor], folder: Path, device: torch.device) -> None:
        self._base, self._adapter, self._device = base, load_file(folder / ADAPTER_FILE), device
        config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        self._scale, self._is_transposed = (
            config["lora_alpha"] / config["r"],
            config["fan_in_fan_out"],
        )

    def __getitem__(self, name: str) -> Tensor:
        stem, base = _PREFIX + name.removesuffix("weight"), self._base[name].detach()
        if f"{stem}lora_A.weight" not in self._adapter:
            return base
        down, up = (self._adapter[f"{stem}lora_{each}.weight"].to(self._device) for each in "AB")
        left, right = (down.T, up.T) if self._is_transposed else (up, down)
        return base.to(self._device).float().addmm(left, right, alpha=self._scale).to(base.dtype)

    def __iter__(self) -> Iterator[str]:
        return iter(self._base)

    def __len__(self) -> int:
        return len(self._base)


def merge_adapter(folder: Path, out: Path) -> None:
    """Saves a checkpoint's adapter and the run's version 0 as one model, in float32."""
    if not (folder / ADAPTER_FILE).is_file():
        raise InputError(f"{folder}: has no adapter. Name a LoRA run's checkpoints/vN, after v0.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"--out {out}: is not empty. Name a new folder.")
    named = json.loads((folder / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
    found = (each for each in (folder.resolve().with_name("v0"), Path(named)) if each.is_dir())
    if not (base := next(found, None)):
        raise InputError(f"{folder}: its base model is neither beside it, as v0, nor in {named}.")
    model = load_model(base, HOST)
    weights = MergedWeights(dict(model.named_parameters()), folder, HOST)
    for name, each in model.named_parameters():
        each.data = weights[name]
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as partial:
        model.save_pretrained(partial)
        load_tokenizer(base).save_pretrained(partial)
        read_untrained(model, base).add_to(partial)
