"""A version's weights for the engines: one safetensors file, in their dtype, in shared memory.

Every version has the same layout, so a file is overwritten in place and stays mapped and pinned.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollouts.models.devices import MappedFile, synchronize
from rollouts.models.loading import HOST

_DTYPES = {
    **{"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16},
    **{"I64": torch.int64, "I32": torch.int32, "BOOL": torch.bool},
    **{"F64": torch.float64, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def named_weights(model: PreTrainedModel) -> dict[str, Tensor]:
    """The model's parameters and persistent buffers, by name. Tied weights appear once."""
    weights = model.state_dict(keep_vars=True)
    return {name: each for name, each in weights.items() if name not in model.all_tied_weights_keys}


def published_dtype(model: Any, name: str, tensor: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Vectors and the model's keep-in-fp32 modules keep their dtype, as an engine may need it."""
    exact = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    is_rounded = tensor.ndim > 1 and tensor.is_floating_point()
    return dtype if is_rounded and not any(each in name for each in exact) else tensor.dtype


class WeightFiles:
    """Reads and writes published weight files in one process, for tensors on `device`."""

    def __init__(self, device: torch.device, stays_mapped: bool = False) -> None:
        """With a GPU, or `stays_mapped`, a file's pages are faulted in only once."""
        self._device, self._stays_mapped = device, stays_mapped or device.type == "cuda"
        self._mapped: dict[Path, MappedFile] = {}

    def write(self, path: Path, layout: Mapping[str, Tensor], values: Iterable[Tensor]) -> None:
        """`layout` gives each name's shape and dtype, and `values` follow its order."""
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        end = 0
        for name in sorted(layout, key=lambda name: -layout[name].itemsize):  # which aligns all
            like, start, end = layout[name], end, end + layout[name].nbytes
            kind = _NAMES[like.dtype]
            header[name] = {"dtype": kind, "shape": like.shape, "data_offsets": (start, end)}
        text = json.dumps(header).encode()
        text += b" " * (-(8 + len(text)) % 256)
        path.touch()
        with path.open("r+b") as file:  # not emptied, or its pinned pages would be lost
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + end)
        targets = self.read(path)
        _copy_out(zip((targets[name] for name in layout), values, strict=True), self._device)

    def read(self, path: Path) -> dict[str, Tensor]:
        """The file's tensors, as views. A file fetched from another node is not kept mapped."""
        if self._stays_mapped and path.is_symlink() and path not in self._mapped:
            self._mapped = {old: each for old, each in self._mapped.items() if old.exists()}
            self._mapped[path] = MappedFile(path, self._device)
        memory = (self._mapped.get(path) or MappedFile(path, HOST)).bytes
        start = 8 + int(memory[:8].view(torch.int64))
        header = json.loads(memory[8:start].numpy().tobytes())
        del header["__metadata__"]
        return {
            name: memory[start:][slice(*each["data_offsets"])]
            .view(_DTYPES[each["dtype"]])
            .view(each["shape"])
            for name, each in header.items()
        }


def _copy_out(pairs: Iterable[tuple[Tensor, Tensor]], device: torch.device) -> None:
    """Copies each value to its target on a stream of its own, while the next is being gathered."""
    module, held = torch.get_device_module(device), list[Tensor]()
    own, copying = module.current_stream(), module.Stream()
    for target, value in pairs:
        own.wait_stream(copying)  # after which the last value's memory may be used again
        held[:] = [value]
        copying.wait_stream(own)
        with module.stream(copying):
            target.copy_(value, non_blocking=True)
    own.wait_stream(copying)
    synchronize(device)
