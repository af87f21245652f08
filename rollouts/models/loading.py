"""Loads models and tokenizers, and lets go of their memory."""

import ctypes
import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.utils import logging

from rollouts.base.errors import InputError, first_line

HOST = torch.device("cpu")
_M_MMAP_THRESHOLD, _M_MMAP_MAX = -3, -4
_LOADING = threading.Lock()
"""transformers patches its own classes while it loads, and two threads would leave them so."""


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def chosen_dtype(name: str, device: torch.device) -> torch.dtype:
    is_native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if name == "bfloat16" or (name == "auto" and is_native) else torch.float32


def empty_caches() -> None:
    """Release the memory that the CUDA and C allocators cache, so other processes can use it."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    with suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


def map_large_allocations() -> None:
    """Have the C allocator map each large block by itself, so that freeing it gives it back."""
    with suppress(AttributeError):  # only glibc has it
        for setting, value in ((_M_MMAP_THRESHOLD, 2**18), (_M_MMAP_MAX, 2**16)):
            ctypes.CDLL(None).mallopt(setting, value)


def load_tokenizer(folder: Path) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder)
    except (OSError, ValueError) as error:
        raise InputError(f"model.name: {folder} has no usable tokenizer: {error}") from error
    if not tokenizer.encode("a", add_special_tokens=False):
        raise InputError(f"model.name: {folder} has no tokenizer. Save one beside the model.")
    return tokenizer


def end_token_ids(folder: Path) -> list[int]:
    """The tokens that the model's generation config, or its own config, ends a reply with."""
    settings = (_settings(folder, each) for each in ("generation_config.json", "config.json"))
    named = (each.get("eos_token_id") for each in settings)
    return next(([ids] if isinstance(ids, int) else ids for ids in named if ids is not None), [])


def model_context(folder: Path) -> int | None:
    config = _settings(folder, "config.json")
    return config.get("max_position_embeddings") or config.get("n_positions")


def _settings(folder: Path, name: str) -> dict[str, Any]:
    """Read a JSON config, merged with its `text_config` if the model is multimodal."""
    table = json.loads((folder / name).read_bytes()) if (folder / name).is_file() else {}
    return (table.get("text_config") or {}) | {k: v for k, v in table.items() if v is not None}


def load_model(
    folder: Path,
    device: torch.device,
    dtype: torch.dtype | str = torch.float32,
    shard: Callable[[PreTrainedModel], None] | None = None,
) -> PreTrainedModel:
    """Load a model in eval mode: without dropout, a token's probability is deterministic.

    `shard` gets the model before it has weights. Of each tensor that it shards, only this rank's
    rows are read.
    """
    logging.disable_progress_bar()
    try:
        with _LOADING, _sharding_with(shard) as options:
            loading: Any = AutoModelForCausalLM.from_pretrained(
                folder, dtype=dtype, output_loading_info=True, **options
            )
        model, report = loading
        if missing := sorted(report["missing_keys"]):  # which would be given random values
            raise ValueError(f"it lacks {len(missing)} tensors, such as {missing[0]}")
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        problem = f"{folder} is no causal language model: {first_line(error)}"
        raise InputError(f"model.name: {problem}") from error
    loaded: PreTrainedModel = model.to(device).eval()
    return loaded


@contextmanager
def _sharding_with(shard: Callable[[PreTrainedModel], None] | None) -> Iterator[dict[str, Any]]:
    """Yield the options with which `from_pretrained` calls `shard`, in place of its own FSDP plan.

    That plan needs torchrun, and would hide the output layer's weights from the trainer's loss.
    """
    if shard is None:
        yield {}
        return

    def distribute(model: PreTrainedModel, *_: object) -> PreTrainedModel:
        del model.config.distributed_config  # or every checkpoint's config would have it
        shard(model)
        return model

    with patch.object(PreTrainedModel, "maybe_distribute_model", staticmethod(distribute)):
        yield {"distributed_config": {}}


def check_successor(folder: Path, before: Path) -> None:
    """Raise `InputError` unless `folder` has a full set of weights for the model in `before`."""
    try:
        new, old = (load_model(each, HOST, "auto").state_dict() for each in (folder, before))
    except InputError as error:
        problem = first_line(error.__cause__ or error)
        raise InputError(
            f"the new weights do not load: {problem}. Save the whole model, outside any wrapper "
            "or adapter."
        ) from error
    for name in new | old:
        if name not in new.keys() & old.keys() or new[name].shape != old[name].shape:
            raise InputError(f"the new weights are of another model: they differ in {name}.")
