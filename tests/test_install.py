"""What a user gets from pip. `.ci/run` goes on to run the demo from the wheel."""

import ast
import re
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions

import pytest

from tests import installing
from tests.installing import ROOT

PACKAGES = ("cluster", "rollouts", "synth")
LIGHT = (
    "import sys, launch\ntry: launch.main()\n"
    "finally: print({'torch', 'ray', 'numpy', 'pyarrow', 'transformers'} & {*sys.modules})"
)


def shipped():
    return {e for e in installing.tracked() if e.split("/")[0] in (*PACKAGES, "launch.py")}


@pytest.mark.slow
def test_the_wheel_has_every_file_of_the_packages_and_nothing_else(tmp_path):
    names = zipfile.ZipFile(installing.wheel(tmp_path)).namelist()
    assert {name for name in names if ".dist-info/" not in name} == shipped()
    assert {f"{package}/py.typed" for package in PACKAGES} <= set(names)


@pytest.mark.slow
def test_from_a_git_url_it_works_outside_the_checkout(tmp_path, stored):
    source = installing.repository(tmp_path / "source")
    rollover = installing.install(f"git+{source.as_uri()}", tmp_path / "environment")
    where = [rollover.with_name("python"), "-c", "import rollouts; print(rollouts.__file__)"]
    assert subprocess.check_output(where, text=True).startswith(str(tmp_path / "environment"))
    checked = subprocess.check_output([rollover, "check", source / "examples/guess/run.toml"])
    assert b"Guess my number" in checked
    subprocess.run([rollover, "report", "run", "--out", "run.html"], check=True)
    assert "class Timeline" in (tmp_path / "run.html").read_text()


def test_every_library_that_the_source_imports_is_declared():
    def plain(requirement):
        return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for name, each in project["optional-dependencies"].items() if name != "dev"]
    declared = {plain(each) for group in (project["dependencies"], *extras) for each in group}
    imported = set()
    for file in (each for package in PACKAGES for each in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                imported |= {each.name.split(".")[0] for each in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.split(".")[0])
    owners = packages_distributions()
    libraries = imported - sys.stdlib_module_names - set(PACKAGES)
    libraries.remove("verifiers")  # only a script imports it, which the user's own Python runs
    assert not {e for e in libraries if not declared & set(map(plain, owners.get(e, [])))}


@pytest.mark.parametrize("command", ["--help", "status", "check"])
def test_the_quick_commands_import_no_heavy_library(stored, command):
    arguments = {"status": [stored.run_dir], "check": ["examples/guess/run.toml"]}.get(command, [])
    words = [sys.executable, "-c", LIGHT, command, *arguments]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    assert (done.stderr, done.stdout.splitlines()[-1]) == ("", "set()")
