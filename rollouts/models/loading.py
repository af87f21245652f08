"""Loads models and tokenizers."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedModel
from transformers.utils import logging

from rollouts.errors import InputError


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def load_tokenizer(folder: Path) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder)
    except (OSError, ValueError) as error:
        raise InputError(f"model.name: {folder} has no usable tokenizer: {error}") from error
    if not tokenizer.encode("a", add_special_tokens=False):
        raise InputError(f"model.name: {folder} has no tokenizer. Save one beside the model.")
    return tokenizer


def end_token_ids(folder: Path) -> list[int]:
    """The tokens that the model's generation config ends a reply with."""
    if not (folder / "generation_config.json").is_file():
        return []
    ids: Any = GenerationConfig.from_pretrained(folder).eos_token_id
    return [ids] if isinstance(ids, int) else list(ids or ())


def load_model(
    folder: Path, device: torch.device, dtype: torch.dtype = torch.float32
) -> PreTrainedModel:
    """Dropout is off, so a token's probability is one number."""
    logging.disable_progress_bar()
    try:
        model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"model.name: {folder} is no causal language model: {cause}") from error
    loaded: PreTrainedModel = model.to(device).eval()
    return loaded
