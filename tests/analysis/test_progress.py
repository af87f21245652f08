"""Long work shows how far it has got: live on a terminal, and as plain lines anywhere else."""

import os
import pty
import subprocess
import sys
from contextlib import suppress
from threading import Event

import pytest

import launch
from rollouts.analysis import progress
from tests.project import ROOT
from tests.simulator.workloads import long_tailed

HOSTILE = "[red]\x1b]0;title\x07\x1b[2J"


@pytest.fixture
def printed(monkeypatch, capsys):
    monkeypatch.setattr(launch, "_stop_on_signals", lambda: None)
    monkeypatch.setattr(progress, "NEWS_INTERVAL_S", 0)

    def printed(*words):
        assert launch.main(list(map(str, words))) == 0
        out, err = capsys.readouterr()
        assert not {"\x1b", "\r"} & set(out + err)
        return err

    return printed


def test_each_long_command_prints_plain_lines(printed, stored, tmp_path):
    workload = long_tailed(tmp_path / "w.jsonl")
    said = printed("simulate", "--workload", workload, "--set", "updates=2", "--json")
    assert "simulating rollover, updates: 2 of 2" in said
    admitted = stored.status()["ledger"]["admitted"]
    assert f"exporting: {admitted} of {admitted}" in printed("export", "run", "--out", "a.jsonl")
    said = printed("synth", "--type", "assistant", "--count", 2, "--out", "t.jsonl")
    assert "writing tasks: 2 of 2" in said


def test_work_that_gets_no_further_is_not_repeated_as_often(monkeypatch, capsys):
    monkeypatch.setattr(progress, "NEWS_INTERVAL_S", 0)
    with progress.Progress() as shown:
        for done in (1, 1, 1, 2):
            shown.count("pages", done, 2)
    assert [line.split(maxsplit=1)[1] for line in capsys.readouterr().out.splitlines()] == [
        "pages: 1 of 2",
        "pages: 2 of 2",
    ]


def test_work_that_blocks_gets_a_line_too(monkeypatch):
    monkeypatch.setattr(progress, "NEWS_INTERVAL_S", 0)
    monkeypatch.setattr(progress, "TICK_S", 0.01)
    fetching = Event()
    with progress.Progress() as shown:
        shown.say = lambda line: line == "fetching a model" and fetching.set()
        shown.activity = "fetching a model"
        assert fetching.wait(30)


def test_on_a_terminal_the_display_says_why_and_outside_text_stays_text():
    code = f"""
from rollouts.analysis.progress import Progress
from rollouts.store.records import Status
with Progress() as progress:
    progress.activity = {HOSTILE!r}
    progress.show(Status(updates=8, version=3, setting_up="a node", last_failure={HOSTILE!r}))
    progress.say({HOSTILE!r})
"""
    reader, terminal = pty.openpty()
    environment = {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen([sys.executable, "-c", code], stdout=terminal, cwd=ROOT, env=environment):
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(reader, 4096):
                shown += chunk
    os.close(reader)
    text = shown.decode()
    assert "3/8" in text and "for the set-up: a node" in text
    assert text.count(r"[red]\x1b]0;title\x07\x1b[2J") >= 3
    assert "\x1b]0" not in text and "\x1b[2J" not in text
