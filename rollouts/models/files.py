"""Finds a model's files, downloading them once if they are on the hub. Imports no torch."""

import shutil
from contextlib import suppress
from pathlib import Path

from rollouts.base.errors import InputError, first_line
from rollouts.config.schema import Config

PUBLISHED_FILE = "published.safetensors"
"""The embedded engine's weights file, whose tensors have their in-memory parameter names."""
ADAPTER_FILE, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
_NEEDED = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"]


def model_folder(name: str, key: str = "model.name", weights: bool = True) -> Path:
    """The model's local folder, downloaded if needed. Without `weights`, a tokenizer is enough."""
    folder = Path(name) if Path(name).is_absolute() else _download(name, key, weights)
    if weights and not (folder / "config.json").is_file():
        raise InputError(
            f"{key}: {folder} has no config.json. Name a folder that save_pretrained wrote."
        )
    return folder


def _download(name: str, key: str, weights: bool) -> Path:
    # The hub's client is slow to import, and `rollover check` has no use for it.
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars():  # they would fight the run's own display
            left_out = ["*/*", *["*.safetensors"] * (not weights)]
            return Path(snapshot_download(name, allow_patterns=_NEEDED, ignore_patterns=left_out))
    except (HfHubHTTPError, OSError, ValueError) as error:
        raise InputError(
            f"{key}: {name} is not a folder beside the config, and the Hugging Face hub "
            f"did not supply it ({first_line(error)}). Check the name and the connection."
        ) from error


def check_local_models(config: Config, weights: bool = True) -> None:
    """Check the student and teachers that are given as local folders, without using the hub."""
    if Path(config.model.name).is_absolute():
        model_folder(config.model.name, weights=weights)
    teacher_folders(config, from_hub=False)


def teacher_folders(config: Config, from_hub: bool = True) -> dict[int, Path]:
    """The folders of the teachers that have no server, by index. No weights are read yet."""
    folders = {}
    for number, teacher in enumerate(config.teachers):
        if teacher.model and not teacher.url and (from_hub or Path(teacher.model).is_absolute()):
            key = f"teachers[{number}].model"
            folders[number] = model_folder(teacher.model, key)
            require_weights(folders[number], key)
    return folders


def require_weights(folder: Path, key: str) -> None:
    if not any(folder.glob("*.safetensors")):
        raise InputError(f"{key}: {folder} has no safetensors. Save it with save_pretrained.")


def copy_model(source: Path, target: Path, weights: bool = True) -> None:
    """Copy the model files that `target` lacks. Immutable hub cache files are hard-linked."""
    target.mkdir(exist_ok=True)
    for file in (each for pattern in _NEEDED for each in source.glob(pattern)):
        copy = target / file.name
        if weights or "safetensors" not in file.name:
            with suppress(OSError):
                if file.resolve().parent.name == "blobs":
                    copy.hardlink_to(file.resolve())
            if not copy.exists():
                shutil.copyfile(file, copy)


def shard_file(stem: str, rank: int, ranks: int) -> str:
    """The name of one rank's file in a checkpoint."""
    number = f"-{rank + 1:05d}-of-{ranks:05d}" if ranks > 1 else ""
    return f"{stem}{number}.safetensors"
