"""The parts of a model that the trainer does not load, such as a vision tower or multi-token head.

Every version gets them back unchanged, so that a server finds the whole model that the user named.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from rollouts.models.published import named_weights

INDEX_FILE = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"
_TRAINED_FILE = "model-trained.safetensors"
_UNTRAINED_FILE = "model-untrained.safetensors"
_PROCESSOR_FILES = ("*processor_config.json", "chat_template.json")


class UntrainedParts(NamedTuple):
    trained_names: frozenset[str] = frozenset()
    """The names on disk of the tensors that the trainer does load."""
    tensors: Mapping[str, Tensor] = {}
    config: Mapping[str, Any] | None = None
    """The whole model's config, if the trainer has only that of its language model."""
    processor_files: Mapping[str, bytes] = {}

    def add_to(self, folder: Path) -> None:
        """Adds whatever a saved model lacks, unless it names its tensors in another way."""
        for name, content in self.processor_files.items():
            if not (folder / name).exists():
                (folder / name).write_bytes(content)
        if not (self.tensors or self.config):
            return
        files = _files_by_tensor(folder)
        if not self.trained_names <= files.keys():
            return
        if missing := {name: each for name, each in self.tensors.items() if name not in files}:
            _add_tensors(folder, files, missing)
        if self.config:
            dtype = json.loads((folder / "config.json").read_bytes()).get("dtype")
            text = json.dumps(_with_dtype(self.config, dtype), indent=2)
            (folder / "config.json").write_text(text)


def read_untrained(model: PreTrainedModel, folder: Path) -> UntrainedParts:
    """Reads what `folder` holds beside `model`, which was loaded from it."""
    processor_files = {
        file.name: file.read_bytes() for each in _PROCESSOR_FILES for file in folder.glob(each)
    }
    files = _files_by_tensor(folder)
    trained = _names_on_disk(model, named_weights(model))
    if not trained <= files.keys():
        # Saving renames some tensors, so their old values would pass for untrained ones.
        return UntrainedParts(processor_files=processor_files)
    tensors = {}
    for name in sorted(files.keys() - _names_on_disk(model, model.state_dict())):
        with safe_open(folder / files[name], "pt") as opened:
            tensors[name] = opened.get_tensor(name).clone()  # the folder may be removed
    config = json.loads((folder / "config.json").read_bytes())
    is_part = config.get("model_type") != model.config.model_type
    return UntrainedParts(trained, tensors, config if is_part else None, processor_files)


def _names_on_disk(model: PreTrainedModel, weights: Mapping[str, Tensor]) -> frozenset[str]:
    shapes = {name: torch.empty(each.shape, device="meta") for name, each in weights.items()}
    return frozenset(revert_weight_conversion(model, shapes))


def _files_by_tensor(folder: Path) -> dict[str, str]:
    if (folder / _SINGLE_FILE).exists():  # which transformers prefers to an index
        with safe_open(folder / _SINGLE_FILE, "pt") as opened:
            return dict.fromkeys(opened.offset_keys(), _SINGLE_FILE)
    if (folder / INDEX_FILE).exists():
        return dict(json.loads((folder / INDEX_FILE).read_bytes())["weight_map"])
    return {}


def _add_tensors(folder: Path, files: dict[str, str], tensors: dict[str, Tensor]) -> None:
    if (folder / _SINGLE_FILE).exists():
        size = (folder / _SINGLE_FILE).rename(folder / _TRAINED_FILE).stat().st_size
        files = dict.fromkeys(files, _TRAINED_FILE)
    else:
        size = json.loads((folder / INDEX_FILE).read_bytes())["metadata"].get("total_size", 0)
    save_file(tensors, folder / _UNTRAINED_FILE, metadata={"format": "pt"})
    index = {
        "metadata": {"total_size": size + sum(each.nbytes for each in tensors.values())},
        "weight_map": files | dict.fromkeys(tensors, _UNTRAINED_FILE),
    }
    (folder / INDEX_FILE).write_text(json.dumps(index, indent=2))


def _with_dtype(config: Mapping[str, Any], dtype: str | None) -> dict[str, Any]:
    """The config, saying that the model and its language model are stored in `dtype`."""
    table: dict[str, Any] = {**config, "dtype": dtype}
    table.pop("torch_dtype", None)
    if text_config := config.get("text_config"):
        table |= {"text_config": _with_dtype(text_config, dtype)}
    return table
