"""Writes and reads a trainer's state. Each rank writes its own files, and any number reads them.

Weights are a transformers folder, whose files hold whole layers. A rank's optimizer file holds its
own rows of each tensor, so saving that moves nothing between ranks.
"""

import json
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch.optim import Optimizer
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from rollouts.learn.ranks import Ranks, laid_out_as, own_part, whole


def save_weights(model: PreTrainedModel, tokenizer: Any, folder: Path, ranks: Ranks) -> None:
    folder.mkdir(exist_ok=True)
    if ranks.size == 1:
        model.save_pretrained(folder)
    else:
        _save_own_layers(model, folder, ranks)
    if not ranks.own:
        tokenizer.save_pretrained(folder)


def save_optimizer(
    model: PreTrainedModel, optimizer: Optimizer, folder: Path, ranks: Ranks
) -> None:
    state = {
        f"{name}/{key}": own_part(value)
        for name, parameter in model.named_parameters()
        for key, value in optimizer.state.get(parameter, {}).items()
    }
    folder.mkdir(exist_ok=True)
    save_file(state, folder / _file_name("adamw", ranks))


def load_optimizer(model: PreTrainedModel, optimizer: Optimizer, folder: Path) -> None:
    parameters = dict(model.named_parameters())
    with ExitStack() as stack:
        paths = sorted(folder.glob("adamw*.safetensors"))
        files = [stack.enter_context(safe_open(path, "pt")) for path in paths]
        for label in files[0].offset_keys():
            name, _, key = label.rpartition("/")
            parameter, parts = parameters[name], [file.get_tensor(label) for file in files]
            optimizer.state[parameter][key] = (
                laid_out_as(parameter, torch.cat(parts))
                if parts[0].ndim
                else parts[0].to(parameter.device, copy=True)
            )


def _save_own_layers(model: PreTrainedModel, folder: Path, ranks: Ranks) -> None:
    """A layer stays together, as transformers may join or split its tensors to store them."""
    layers: dict[str, int] = {}
    own = {}
    for name, tensor in model.state_dict().items():
        if name not in model.all_tied_weights_keys:
            layer = layers.setdefault(re.sub(r"(\.\d+)\..*", r"\1", name), len(layers))
            gathered = whole(tensor)
            if layer % ranks.size == ranks.own:
                own[name] = gathered.cpu()
    stored = {name: e.contiguous() for name, e in revert_weight_conversion(model, own).items()}
    file = _file_name("model", ranks)
    save_file(stored, folder / file, metadata={"format": "pt"})
    written = ranks.gather((file, {name: each.nbytes for name, each in stored.items()}))
    if not ranks.own:
        index = {
            "metadata": {"total_size": sum(sum(sizes.values()) for _, sizes in written)},
            "weight_map": {name: file for file, sizes in written for name in sizes},
        }
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        model.config.save_pretrained(folder)
        model.generation_config.save_pretrained(folder)


def _file_name(stem: str, ranks: Ranks) -> str:
    number = f"-{ranks.own + 1:05d}-of-{ranks.size:05d}" if ranks.size > 1 else ""
    return f"{stem}{number}.safetensors"
