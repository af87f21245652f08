"""Checks a server's model and seeding before a run relies on it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from huggingface_hub import try_to_load_from_cache

from rollouts.base.errors import InputError
from rollouts.inference.servers.api import Api, ServerCall

_FREE_TO_DIFFER = ("_token_id", "dtype", "_version", "_name_or_path", "use_cache", "dropout")
_SEED_PROBE_TOKENS = 12


def check_model(served: str, folder: Path) -> str | None:
    """Compare the served model's config with ours (weights get replaced). Returns any warning."""
    theirs, ours = _settings(served), _settings(str(folder))
    if not theirs:
        return f"serves {served}, whose config is not on this node, so it was not checked"
    for key in sorted(theirs.keys() & ours.keys(), key=lambda key: (key != "model_type", key)):
        if theirs[key] != ours[key] and not key.endswith(_FREE_TO_DIFFER):
            raise InputError(
                f"serves {served}, whose {key} is {theirs[key]}, and that of the run's model is "
                f"{ours[key]}. Start it with the model that model.name names"
            )
    return None


async def draws_by_position(api: Api) -> bool:
    """Whether a call that is cut and sent again, with the same seed, samples the same tokens.

    Otherwise a seed starts the same random stream again, and must never be used twice.
    """

    async def sample(context: list[int], count: int) -> list[int]:
        call = ServerCall(uuid4().hex, context, count, 2.0, [], seed=1, salt=uuid4().hex)
        return [token async for chunk in api.generate(call) for token, _ in chunk.tokens]

    half = _SEED_PROBE_TOKENS // 2
    whole = await sample([0], _SEED_PROBE_TOKENS)
    rest = await sample([0, *whole[:half]], half)
    return len(set(rest)) > 1 and rest == whole[half:]


def _settings(model: str) -> dict[str, Any]:
    """The numbers and names in the config of a folder, or of a hub model that is cached.

    Those of a multimodal model's language model prevail, since it may have been saved alone.
    """
    with suppress(OSError, ValueError):
        file = Path(model, "config.json")
        if not file.is_file():
            file = Path(str(try_to_load_from_cache(model, "config.json")))
        table = json.loads(file.read_bytes())
        table |= table.get("text_config") or {}
        return {key: value for key, value in table.items() if isinstance(value, int | float | str)}
    return {}
