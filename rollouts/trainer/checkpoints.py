"""Saves a trainer's state, one set of files for each rank, and loads it on any number of ranks.

Weights are a transformers folder, whose files hold whole layers. A rank's optimizer file holds its
own rows of each tensor, so saving it moves nothing between ranks. Rank 0 adds the parts of the
model that are not trained.

`torch.distributed.checkpoint` is not used, because its own format needs pickle and its safetensors
writer needs collective calls to give each rank its own file.
"""

import json
import re
from collections.abc import Callable, Iterator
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
from rollouts.models.files import ADAPTER_CONFIG, ADAPTER_FILE, shard_file
from rollouts.models.loading import HOST
from rollouts.models.lora import adapter_weights
from rollouts.models.published import WeightFiles, named_weights, published_dtype
from rollouts.models.untrained import INDEX_FILE, UntrainedParts
from rollouts.trainer.ranks import Ranks, as_shard_of, local_shard, own_rows, whole, whole_of_own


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
        adapter_config: str | None,
    ) -> None:
        """With `adapter_config`, the adapter is saved, by rank 0, in place of its weights."""
        self._untrained, self._adapter_config = untrained, adapter_config
        self._model, self._tokenizer, self._ranks = model, tokenizer, ranks
        self._weights = {name: each.detach() for name, each in named_weights(model).items()}
        if adapter_config:
            self._weights = {n: e.detach().clone() for n, e in adapter_weights(model).items()}
        elif ranks.size > 1:
            self._weights = _own_layers(model, ranks)
            sizes = {name: each.nbytes for name, each in self._weights.items()}
            self._files = ranks.gather((shard_file("model", *ranks), sizes))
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
            if self._ranks.size == 1 and not self._adapter_config:
                parameter.data = parameter.data.clone()
            state = optimizer.state.get(parameter, {})
            state.update({key: value.clone() for key, value in state.items()})

    def write(self, weights: Path, optimizer: Path | None = None) -> None:
        """Writes this rank's files with no collective call, and then frees the snapshot."""
        self.wait_until_on_host()
        weights.mkdir(exist_ok=True)
        if self._adapter_config:
            if not self._ranks.own:
                save_file(self._weights, weights / ADAPTER_FILE, metadata={"format": "pt"})
                (weights / ADAPTER_CONFIG).write_text(self._adapter_config)
        elif self._ranks.size == 1:
            self._model.save_pretrained(weights, state_dict=self._weights)
        else:
            self._write_own_layers(weights)
        if not self._ranks.own:
            self._tokenizer.save_pretrained(weights)
            self._untrained.add_to(weights)
        if optimizer and not (self._adapter_config and self._ranks.own):
            optimizer.mkdir(exist_ok=True)
            ranks = Ranks() if self._adapter_config else self._ranks
            save_file(self._moments, optimizer / shard_file("adamw", *ranks))
        self._weights, self._moments, self._shares_memory = {}, {}, False

    def _copy_to_host(self, device: torch.device) -> None:
        is_gpu = device.type == "cuda"
        with torch.cuda.stream(torch.cuda.Stream(device)) if is_gpu else nullcontext():
            for tensors in (self._weights, self._moments):
                tensors.update({name: each.cpu() for name, each in tensors.items()})

    def _write_own_layers(self, folder: Path) -> None:
        file = shard_file("model", *self._ranks)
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
    files: WeightFiles,
    file: Path | None,
    dtype: torch.dtype,
    is_for_server: bool,
) -> None:
    """Writes the weights to one file for the engines. Every rank must call it, even with no file.

    For a server, tensors are named as in the model's checkpoint on disk, and none is left out.
    """

    def layers(read: Callable[[Tensor, torch.dtype], Tensor]) -> Iterator[tuple[str, Tensor]]:
        for layer in _by_layer(model):
            own = {
                name: read(each.detach(), published_dtype(model, name, each, dtype))
                for name, each in layer.items()
            }
            yield from (revert_weight_conversion(model, own) if is_for_server else own).items()
        yield from untrained.tensors.items() if is_for_server else ()

    values = (each for _, each in layers(lambda each, kind: whole(each.to(kind))))
    if file is None:
        for _ in values:
            pass
    else:
        layout = layers(lambda each, kind: torch.empty(each.shape, dtype=kind, device="meta"))
        files.write(file, dict(layout), values)


def publish_adapter(model: PreTrainedModel, files: WeightFiles, file: Path) -> None:
    """In float32, as it is small."""
    weights = {name: each.detach() for name, each in adapter_weights(model).items()}
    files.write(file, weights, weights.values())


def load_optimizer(
    model: PreTrainedModel, optimizer: Optimizer, ranks: Ranks, folder: Path
) -> None:
    """Reads this rank's rows alone. If as many ranks saved them, it needs only its own file."""
    parameters, own_file = dict(model.named_parameters()), folder / shard_file("adamw", *ranks)
    is_own = own_file.exists()
    with ExitStack() as stack:
        paths = [own_file] if is_own else sorted(folder.glob("adamw*.safetensors"))
        files = [stack.enter_context(safe_open(e, "pt", backend="pread")) for e in paths]
        for label in files[0].offset_keys():
            name, _, key = label.rpartition("/")
            parameter, parts = parameters[name], [file.get_slice(label) for file in files]
            if not parts[0].get_shape():
                value = files[0].get_tensor(label).to(parameter.device, copy=True)
            elif is_own:
                value = as_shard_of(parameter, files[0].get_tensor(label))
            else:
                value = as_shard_of(parameter, _rows(parts, own_rows(parameter, ranks)))
            optimizer.state[parameter][key] = value


def _rows(parts: list[Any], wanted: range) -> Tensor:
    """Reads the `wanted` rows of a tensor that is stored as consecutive parts."""
    found, first = [], 0
    for part in parts:
        count, *rest = part.get_shape()
        own = range(max(0, wanted.start - first), min(count, wanted.stop - first))
        found.append(part[own.start : own.stop] if own else torch.empty(0, *rest, device=HOST))
        first += count
    return torch.cat(found)


def _by_layer(model: PreTrainedModel) -> list[dict[str, Tensor]]:
    """A layer's tensors stay together, because transformers may join or split them to store."""
    layers: dict[str, dict[str, Tensor]] = {}
    for name, tensor in named_weights(model).items():
        layers.setdefault(re.sub(r"(\.\d+)\..*", r"\1", name), {})[name] = tensor
    return [*layers.values()]


def _own_layers(model: PreTrainedModel, ranks: Ranks) -> dict[str, Tensor]:
    """Gathers the layers that this rank writes."""
    own: dict[str, Tensor] = {}
    layers = [{n: e.detach() for n, e in each.items()} for each in _by_layer(model)]
    layers += [{}] * (-len(layers) % ranks.size)
    for start in range(0, len(layers), ranks.size):
        gathered = whole_of_own(layers[start : start + ranks.size], ranks)
        own |= {name: each.to(HOST, copy=True) for name, each in gathered.items()}
    return {name: e.contiguous() for name, e in revert_weight_conversion(model, own).items()}
