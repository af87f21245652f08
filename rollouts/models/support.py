"""Rejects, with the reason, a model whose logits would change once its attention is replaced."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollouts.base.errors import InputError

_LAYER_KINDS = {"full_attention", "sliding_attention", "linear_attention"}


def recurrent_layers(model: PreTrainedModel) -> list[int]:
    kinds = getattr(model.config, "layer_types", None) or ()
    return [layer for layer, kind in enumerate(kinds) if kind == "linear_attention"]


@contextmanager
def probing(model: PreTrainedModel) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield two test sequences and their reference logits. An error within rejects the model."""
    try:
        _check_config(model)
        # From the middle of the vocabulary: untrained special tokens can amplify rounding 1,000x.
        first = int(model.config.get_text_config().vocab_size) // 2
        tokens = torch.arange(first, first + 18, device=model.device).view(2, -1) % (2 * first)
        with torch.no_grad():
            yield tokens, model(input_ids=tokens, use_cache=False).logits.float()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, AttributeError, ValueError, LookupError) as error:
        raise InputError(
            f"model.name: {type(model).__name__} is not supported: {error}. Use a decoder with "
            "full, sliding-window or latent attention, alone or beside recurrent layers."
        ) from error


def require_same(logits: Tensor, plain: Tensor, dtype: torch.dtype) -> None:
    """Raise unless the logits match. bfloat16 uses the median: rounding can reroute MoE tokens."""
    gaps = (logits - plain).norm(dim=-1) / plain.norm(dim=-1)
    if not (gaps.max() < 1e-2 if dtype == torch.float32 else gaps.median() < 0.1):
        raise NotImplementedError("its logits change when sequences are run together")


def require_close(found: Tensor, exact: Tensor, tolerance: float) -> None:
    """Raise unless every row's error, relative to the mean row norm, is below `tolerance`."""
    gap = (found.float() - exact.float()).norm(dim=-1).max() / exact.float().norm(dim=-1).mean()
    if not gap < tolerance:
        raise NotImplementedError(f"it differs from the plain path by {gap:.2g}")


def _check_config(model: PreTrainedModel) -> None:
    """Reject features whose effect shows only in contexts longer than the probe's."""
    if kinds := set(getattr(model.config, "layer_types", None) or ()) - _LAYER_KINDS:
        raise NotImplementedError(f"it has {', '.join(sorted(kinds))} layers")
    rope = (getattr(model.config, "rope_parameters", None) or {}).get("rope_type")
    if rope == "longrope":
        raise NotImplementedError("its rotary embedding depends on the length of the sequence")
