"""Installs this tree as a user would, in a new environment that cannot see the checkout.

It borrows this environment's other packages, so that nothing is downloaded.
"""

import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
PIP = ["-m", "pip", "--quiet", "--disable-pip-version-check"]
ALONE = ["--no-deps", "--no-index", "--no-build-isolation"]


def tracked():
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=ROOT, text=True).splitlines()
    return [name for name in names if (ROOT / name).is_file()]


def repository(folder):
    """A copy of the tree as it stands, committed."""
    for name in tracked():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=tests", "-c", "user.email=tests@localhost"]
    for words in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message=copy"]):
        subprocess.run([*git, *words], cwd=folder, check=True)
    return folder


def wheel(folder):
    source = repository(folder / "source")
    subprocess.run([sys.executable, *PIP, "wheel", *ALONE, "-w", folder, source], check=True)
    shutil.rmtree(source)
    return next(folder.glob("*.whl"))


def install(requirement, folder):
    """Returns the path of its `rollover` command."""
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    command = [folder / "bin/python", *PIP, "install", *ALONE, "--ignore-installed", requirement]
    subprocess.run(command, cwd=folder, check=True)
    return folder / "bin/rollover"
