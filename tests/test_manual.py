"""The manual, held against the code."""

import json
import re
import shlex
import subprocess
import sys
import tomllib
from fnmatch import fnmatch
from importlib import import_module

import msgspec
import pytest
from msgspec import inspect

import launch
from rollouts.analysis.status import read_status, status_json
from rollouts.config.file import config_of
from rollouts.config.schema import Config
from rollouts.config.toml import keys_of, overridden
from rollouts.driver.metrics.scalars import run_scalars, update_scalars
from rollouts.store.rows import SCHEMA
from rollouts.store.run_dir import RunDir
from tests.project import ROOT
from tests.store.feeding import Feeder, new_store

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def text_of(name):
    return (ROOT / "docs" / name).read_text()


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def first_cells(text):
    """The names in the first column of its tables."""
    return {
        name for cell in re.findall(r"(?m)^\|(.*?)\|", text) for name in re.findall("`(.*?)`", cell)
    }


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@each_page
def test_every_link_and_every_path_into_the_tree_leads_somewhere(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)
    for path in re.findall(r"(?<![\w/.])(?:rollouts|cluster|synth|examples|tests)/[\w/.]*\w", text):
        assert (ROOT / path).exists(), path
    for module in re.findall(r"-m (tests\.[\w.]+)", text):
        path = ROOT / module.replace(".", "/")
        assert path.with_suffix(".py").exists() or (path / "__main__.py").exists(), module


@each_page
def test_every_command_and_config_that_is_shown_is_accepted(page):
    text = page.read_text()
    for block in blocks(text, "toml"):
        assert config_of(tomllib.loads(block)) != Config()
    shown = "\n".join(blocks(text, "sh") + re.findall(r"(?m)^    (.*)", text))
    for line in re.findall(r"(?m)(?:^|-- )rollover (.*)", re.sub(r"\\\n", "", shown)):
        flags = launch._parser().parse_args(shlex.split(line, comments=True))
        if not line.startswith("simulate"):
            config_of(overridden({"tasks": [{"file": "f"}]}, getattr(flags, "set", [])))


def test_the_python_examples_run(stored):
    [reading], [ranking] = (blocks(text_of(e), "python") for e in ("replay.md", "scheduling.md"))
    reading = reading.replace("runs/guess", str(stored.run_dir)).replace('"secret"', '"id"')
    command = [sys.executable, "-c", f"{reading}\n{ranking}\ntest_rank()"]
    status = stored.status()
    lines = subprocess.check_output(command, cwd=ROOT).splitlines()
    assert len(lines) == status["ledger"]["admitted"] + status["version"]


def test_the_readme_lists_every_page_and_the_reference_every_command_and_flag():
    readme, everything = PAGES[0].read_text(), "".join(page.read_text() for page in PAGES)
    assert all(f"(docs/{page.name})" in readme for page in PAGES[1:])
    [commands] = (each.choices for each in launch._parser()._actions if each.choices)
    assert set(re.findall(r"(?m)^\| `rollover (\w+)", text_of("config.md"))) == set(commands)
    flags = {e for each in commands.values() for e in re.findall(r"--[\w-]+", each.format_usage())}
    assert not {flag for flag in flags if not re.search(rf"{flag}(?![\w-])", everything)}


def test_the_reference_has_every_key_with_its_default():
    kinds = {key: getattr(kind, "item_type", kind) for key, kind in keys_of(Config).items()}
    keys = {key for key, kind in kinds.items() if not isinstance(kind, inspect.StructType)} - {
        "tasks"
    }
    rows = dict(re.findall(r"(?m)^\| `([\w.]+)` \| ?(.*?) ?\|", text_of("config.md")))
    assert rows.keys() == keys
    for key, said in rows.items():
        table, _, name = key.rpartition(".")
        choices = getattr(kinds[table], "types", [kinds[table]]) if table else ()
        structs = [each.cls for each in choices if hasattr(each, "cls")] or [Config]
        fields = (each for struct in structs for each in msgspec.structs.fields(struct))
        default = next(each.default for each in fields if each.name == name)
        if isinstance(default, bool):
            assert said == json.dumps(default), key
        elif isinstance(default, int | float):
            assert float(said.replace(",", "")) == default, key
        elif default and isinstance(default, str):
            assert said in (f"`{default}`", f"`{json.dumps(default)}`"), key


def test_every_column_status_key_and_metric_is_described(tmp_path):
    with new_store(tmp_path) as store:
        feeder = Feeder(store)
        for trajectory in (0, 1):
            feeder.finish(trajectory, float(trajectory))
        feeder.coordinator.record_status("", {"host": 0.1})
    columns, keys = text_of("storage.md").split("## Columns")[1].split("## `status")
    assert first_cells(columns) == set(SCHEMA.names)
    assert first_cells(keys) == set(json.loads(status_json(RunDir(tmp_path))))
    status, [update], _ = read_status(RunDir(tmp_path))
    patterns = [
        re.sub("[A-Z]+$", "*", each) for each in first_cells(text_of("watching.md")) if "/" in each
    ]
    for name in run_scalars(status) | update_scalars(update):
        assert any(fnmatch(name, each) for each in patterns), name


def test_the_public_api_is_what_the_manual_names():
    rows = re.findall(r"(?m)^\| `(rollouts\.\w+)` \| (.*?) \|", text_of("install.md"))
    assert len(rows) == 3
    for module, names in rows:
        assert import_module(module).__all__ == re.findall(r"`(\w+)`", names)
