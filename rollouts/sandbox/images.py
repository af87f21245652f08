"""The container images that tasks name: where each is, and its files as a sandbox's root.

An OCI archive is unpacked by umoci, once, into the user's cache. Nothing is pulled or built.
"""

import fcntl
import json
import os
import posixpath
import shutil
import subprocess
import tarfile
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from rollouts.config.schema import HOST_IMAGE, SandboxConfig
from rollouts.sandbox.bubblewrap import WORKSPACE, is_root
from rollouts.sandbox.mounts import Mounts
from rollouts.sandbox.protocol import SandboxError
from rollouts.sandbox.tree import remove_tree
from rollouts.types.problems import Image

_OWN_FOLDERS = ("dev", "proc", "sys", "tmp", "logs", "tests")
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Root(NamedTuple):
    folder: Path | None
    """None for the usual system."""
    workdir: str
    variables: dict[str, str]


def place_of(image: Image, config: SandboxConfig) -> str | None:
    """Its path or its E2B template, or `HOST_IMAGE`. None if the config does not say."""
    if not image.name or image.name in config.images:
        return config.images.get(image.name, HOST_IMAGE)
    return image.name if config.kind == "embedded" and image.name.startswith("/") else None


def image_flaw(image: Image, config: SandboxConfig) -> str | None:
    """Why a sandbox cannot be made from it, in words that follow a task's name."""
    if place_of(image, config) is None:
        found = '"its-template"' if config.kind == "e2b" else '"its OCI archive or folder"'
        return (
            f"needs the image {image.name}, and Rollover pulls none. To [sandbox.images], add "
            f'{json.dumps(image.name)} = {found}, or "{HOST_IMAGE}" to do without it'
        )
    try:
        if config.kind == "embedded":
            root_of(image, config)
    except SandboxError as error:
        return f"cannot have its image: {error}"
    return None


def root_of(image: Image, config: SandboxConfig) -> Root:
    if (place := place_of(image, config)) is None:
        raise SandboxError(f"sandbox.images does not have {image.name}")
    root = Root(None, WORKSPACE, {}) if place == HOST_IMAGE else _read(place)
    workdir = posixpath.normpath(image.workdir or root.workdir)
    top = workdir.lstrip("/").partition("/")[0]
    if not workdir.startswith("/") or top in ("", "dev", "proc", "sys", "logs", "tests"):
        raise SandboxError(f"{workdir} cannot be a workspace. Name another workdir")
    base, is_bound = root.folder or Path("/"), root.folder or top in ("usr", "bin", "lib")
    if is_bound and top != "tmp" and (base / top).exists():
        inside = base / workdir.lstrip("/")
        if not inside.is_dir() or inside.resolve() != base.resolve() / workdir.lstrip("/"):
            raise SandboxError(f"it has no plain folder {workdir}. Name another workdir")
    return Root(root.folder, workdir, root.variables | image.variables)


def image_mounts(folder: Path) -> Mounts:
    entries = [each for each in sorted(folder.iterdir()) if each.name not in _OWN_FOLDERS]
    return Mounts(
        bound={f"/{each.name}": str(each) for each in entries if not each.is_symlink()},
        links={f"/{each.name}": str(each.readlink()) for each in entries if each.is_symlink()},
    )


@cache
def _read(place: str) -> Root:
    """A root folder, a bundle with `rootfs` and `config.json`, an OCI layout, or its archive."""
    if not (path := Path(place)).exists():
        raise SandboxError(f"there is no {path} on this machine. Check sandbox.images")
    if path.is_file() or (path / "oci-layout").exists():
        path = _unpacked(path)
    process = {}
    if (path / "rootfs").is_dir() and (path / "config.json").is_file():
        process, path = json.loads((path / "config.json").read_bytes())["process"], path / "rootfs"
    for program in ("bash", *["setpriv"] * is_root()):
        if not any(os.path.lexists(path / each / program) for each in ("bin", "usr/bin")):
            raise SandboxError(f"{place} has no {program}, which a sandbox needs. Install it there")
    variables = {"PATH": _PATH} | dict(each.split("=", 1) for each in process.get("env", ()))
    workdir = process.get("cwd", "/")
    return Root(path, WORKSPACE if workdir == "/" else workdir, variables | {"HOME": "/tmp"})


def _unpacked(path: Path) -> Path:
    status = (path if path.is_file() else path / "index.json").stat()
    name = sha256(f"{path} {status.st_size} {status.st_mtime_ns}".encode()).hexdigest()[:24]
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rollover/images")
    home.mkdir(parents=True, exist_ok=True)
    with (home / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (home / name).exists():
            remove_tree(partial := home / f"{name}.partial")
            try:
                _unpack(path, partial)
                (partial / "bundle").rename(home / name)
            except (OSError, ValueError, LookupError, tarfile.TarError) as error:
                raise SandboxError(
                    f"{path} is no OCI image ({error!s:.200}). Make one with `skopeo copy "
                    "docker://NAME oci-archive:image.tar`"
                ) from error
            finally:
                remove_tree(partial)
    return home / name


def _unpack(path: Path, folder: Path) -> None:
    if not shutil.which("umoci"):
        raise SandboxError("umoci unpacks images. Install it, as with `apt install umoci`")
    layout = folder / "layout"
    if path.is_file():
        with tarfile.open(path) as archive:
            archive.extractall(layout, filter="data")
    else:
        shutil.copytree(path, layout)
    index = json.loads((layout / "index.json").read_bytes())
    tag = {"annotations": {"org.opencontainers.image.ref.name": "image"}}  # it may have none
    (layout / "index.json").write_text(
        json.dumps(index | {"manifests": [index["manifests"][0] | tag]})
    )
    command = ["umoci", "unpack", "--rootless", "--image", "layout:image", "bundle"]
    if (done := subprocess.run(command, cwd=folder, capture_output=True, text=True)).returncode:
        raise ValueError(done.stderr.strip().rpartition("\n")[2])
    (folder / "bundle").chmod(0o755)
