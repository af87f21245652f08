"""Saves a trainer's state, one set of files for each rank, and loads it on any number of ranks.

Weights are a transformers folder, whose files hold whole layers. A rank's optimizer file holds its
own rows of each tensor, so saving it moves nothing between ranks. Rank 0 adds the parts of the
model that are not trained.

`torch.distributed.checkpoint` is not used, because its own format needs pickle and its safetensors
writer needs collective calls to give each rank its own file.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.optim import Optimizer
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from rollouts.models.devices import synchronize
from rollouts.models.loading import HOST
from rollouts.models.published import WeightFiles, named_weights, published_dtype
from rollouts.models.untrained import INDEX_FILE, UntrainedParts
from rollouts.trainer.ranks import Ranks, local_shard, shard_like, whole


class TrainerState:
    """A snapshot that is written while training goes on. All ranks must create theirs together.

    It starts as the trainer's own tensors. A GPU's are copied to the host in the background, and a
    CPU's only if the next step comes before they are written.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        untrained: UntrainedParts,
        tokenizer: Any,
        optimizer: Optimizer,
        ranks: Ranks,
    ) -> None:
        self._untrained = untrained
        self._model, self._tokenizer, self._ranks = model, tokenizer, ranks
        self._weights = {name: each.detach() for name, each in named_weights(model).items()}
        if ranks.size > 1:
            self._weights = _own_layers(model, ranks)
            sizes = {name: each.nbytes for name, each in self._weights.items()}
            self._files = ranks.gather((_file_name("model", ranks), sizes))
        self._moments = {
            f"{name}/{key}": local_shard(value)
            for name, parameter in model.named_parameters()
            for key, value in optimizer.state.get(parameter, {}).items()
        }
        synchronize(model.device)
        thread = ThreadPoolExecutor(1, "snapshot")
        self._copying = thread.submit(self._copy_to_host, model.device)
        thread.shutdown(wait=False)
        self._shares_memory = model.device == HOST

    def wait_until_on_host(self) -> None:
        self._copying.result()

    def detach_from(self, model: PreTrainedModel, optimizer: Optimizer) -> None:
        """Call this before an optimizer step, so that the step leaves the snapshot unchanged.

        It waits for the copy to the host, but never for the disk.
        """
        self.wait_until_on_host()
        for parameter in model.parameters() if self._shares_memory else ():
            if self._ranks.size == 1:
                parameter.data = parameter.data.clone()
            state = optimizer.state.get(parameter, {})
            state.update({key: value.clone() for key, value in state.items()})

    def write(self, weights: Path, optimizer: Path | None = None) -> None:
        """Writes this rank's files with no collective call, and then frees the snapshot."""
        self.wait_until_on_host()
        weights.mkdir(exist_ok=True)
        if self._ranks.size == 1:
            self._model.save_pretrained(weights, state_dict=self._weights)
        else:
            self._write_own_layers(weights)
        if not self._ranks.own:
            self._tokenizer.save_pretrained(weights)
            self._untrained.add_to(weights)
        if optimizer:
            optimizer.mkdir(exist_ok=True)
            save_file(self._moments, optimizer / _file_name("adamw", self._ranks))
        self._weights, self._moments, self._shares_memory = {}, {}, False

    def _copy_to_host(self, device: torch.device) -> None:
        is_gpu = device.type == "cuda"
        with torch.cuda.stream(torch.cuda.Stream(device)) if is_gpu else nullcontext():
            for tensors in (self._weights, self._moments):
                tensors.update({name: each.cpu() for name, each in tensors.items()})

    def _write_own_layers(self, folder: Path) -> None:
        file = _file_name("model", self._ranks)
        save_file(self._weights, folder / file, metadata={"format": "pt"})
        if not self._ranks.own:
            index = {
                "metadata": {"total_size": sum(sum(sizes.values()) for _, sizes in self._files)},
                "weight_map": {name: file for file, sizes in self._files for name in sizes},
            }
            (folder / INDEX_FILE).write_text(json.dumps(index, indent=2))
            # Servers choose their code by this name. Sharding puts "FSDP" before the class's own.
            self._model.config.architectures = [type(self._model).__name__.removeprefix("FSDP")]
            self._model.config.save_pretrained(folder)
            self._model.generation_config.save_pretrained(folder)


def publish(
    model: PreTrainedModel,
    untrained: UntrainedParts,
    ranks: Ranks,
    files: WeightFiles,
    file: Path,
    dtype: torch.dtype,
    is_for_server: bool,
) -> None:
    """Writes the weights to one file for the engines. Every rank must call it, and rank 0 writes.

    For a server, tensors are named as in the model's checkpoint on disk, and none is left out.
    """
    weights = named_weights(model)
    layout = {
        name: torch.empty(e.shape, dtype=published_dtype(model, name, e, dtype), device="meta")
        for name, e in weights.items()
    }
    values = (whole(each.detach()) for each in weights.values())
    if ranks.own:
        for _ in values:
            pass
    elif is_for_server:
        pairs = zip(layout.items(), values, strict=True)
        rounded = {name: value.to(HOST, like.dtype) for (name, like), value in pairs}
        stored = {**untrained.tensors, **revert_weight_conversion(model, rounded)}
        files.write(file, stored, stored.values())
    else:
        files.write(file, layout, values)


def load_optimizer(model: PreTrainedModel, optimizer: Optimizer, folder: Path) -> None:
    parameters = dict(model.named_parameters())
    with ExitStack() as stack:
        paths = sorted(folder.glob("adamw*.safetensors"))
        files = [stack.enter_context(safe_open(path, "pt")) for path in paths]
        for label in files[0].offset_keys():
            name, _, key = label.rpartition("/")
            parameter, parts = parameters[name], [file.get_tensor(label) for file in files]
            optimizer.state[parameter][key] = (
                shard_like(parameter, torch.cat(parts))
                if parts[0].ndim
                else parts[0].to(parameter.device, copy=True)
            )


def _own_layers(model: PreTrainedModel, ranks: Ranks) -> dict[str, Tensor]:
    """Gathers the layers that this rank writes.

    A layer stays on one rank, because transformers may join or split its tensors to store them.
    """
    layers: dict[str, int] = {}
    own = {}
    for name, tensor in named_weights(model).items():
        layer = layers.setdefault(re.sub(r"(\.\d+)\..*", r"\1", name), len(layers))
        gathered = whole(tensor.detach())
        if layer % ranks.size == ranks.own:
            own[name] = gathered.to(HOST, copy=True)
    return {name: e.contiguous() for name, e in revert_weight_conversion(model, own).items()}


def _file_name(stem: str, ranks: Ranks) -> str:
    number = f"-{ranks.own + 1:05d}-of-{ranks.size:05d}" if ranks.size > 1 else ""
    return f"{stem}{number}.safetensors"
