"""The live display. Output that is not a terminal gets plain lines, with no control codes."""

import time
from contextlib import suppress
from threading import Event, Lock, Thread
from types import TracebackType
from typing import Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from rollouts.analysis.status import figures
from rollouts.base.terminal import duration, printable
from rollouts.store.records import Status

NEWS_INTERVAL_S = 10.0
"""Without a live display, the shortest time between progress lines while the activity changes."""
QUIET_LIMIT_S = 60.0
"""The time between progress lines once a run is under way, or while the activity is unchanged."""
TICK_S = 1.0
MAX_WARNINGS = 20
MAX_LINE_CHARS = 500


class Progress:
    def __init__(self, stderr: bool = False) -> None:
        self._activity = self._printed = "starting"
        self._bar: tuple[int, int] | None = None
        self._figures: dict[str, str] = {}
        self._warnings: set[str] = set()
        self._console = Console(highlight=False, stderr=stderr)
        self._started_at = self._printed_at = time.monotonic()
        self._spinner = Spinner("dots")
        self._ticker = Thread(target=self._tick, daemon=True)
        self._ended, self._print_lock = Event(), Lock()
        self._live = Live(
            console=self._console, get_renderable=self._render, transient=True, refresh_per_second=4
        )

    def __enter__(self) -> Self:
        if self._console.is_interactive:
            self._live.start()
        else:
            self._ticker.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._ended.set()
        self._live.stop()
        if self._ticker.is_alive():
            self._ticker.join(TICK_S)

    @property
    def activity(self) -> str:
        return self._activity

    @activity.setter
    def activity(self, text: str) -> None:
        self._activity = text
        if not self._figures:
            self._bar = None

    def count(self, activity: str, done: int, total: int) -> None:
        self._activity, self._bar = f"{activity}: {done:,} of {total:,}", (done, total)
        with self._print_lock:
            self._print_if_due()

    def show(self, status: Status) -> None:
        """Updates the displayed figures from the status of a running run."""
        self._figures = figures(status)
        if status.updates:
            self._bar = (status.version, status.updates)

    def say(self, line: str) -> None:
        self._printed_at = time.monotonic()
        stamp = duration(self._printed_at - self._started_at)
        indented = printable(line).replace("\n", "\n" + " " * 9)  # so it cannot fake a log line
        text = Text.assemble((f"{stamp:>5}  ", "dim"), indented)
        self._console.print(text, soft_wrap=True)

    def warn(self, line: str, example: str = "") -> None:
        """Prints each warning once, with its first example, up to `MAX_WARNINGS` in all."""
        if line not in self._warnings and len(self._warnings) < MAX_WARNINGS:
            self._warnings.add(line)
            self.say(f"{line} (first in {example})" if example else line)

    def _tick(self) -> None:
        """Runs on its own thread, so that lines appear during blocking work such as a download."""
        while not self._ended.wait(TICK_S):
            with self._print_lock, suppress(OSError):  # a failed print must not matter
                self._print_if_due()

    def _print_if_due(self) -> None:
        """Prints a line, if there is no live display and one is due."""
        is_news = not self._figures and self._activity != self._printed
        quiet_s = time.monotonic() - self._printed_at
        is_due = quiet_s >= (NEWS_INTERVAL_S if is_news else QUIET_LIMIT_S)
        if is_due and not self._live.is_started:
            self._printed = self._activity
            self.say(self._activity)
            for name in ("Learning", "Limit", "Waiting", "Oldest", "KV pressure", "Ledger"):
                for line in self._figures.get(name, "").splitlines():
                    self.say(f"  {name}: {line}")

    def _render(self) -> RenderableType:
        elapsed = duration(time.monotonic() - self._started_at)
        self._spinner.update(text=Text(f"{printable(self._activity)} ({elapsed})"))
        bar, table = Table.grid(padding=(0, 1)), Table.grid(padding=(0, 2))
        if counts := self._bar:  # another thread may change it
            done, total = counts
            bar.add_row(ProgressBar(total, done, width=40), f"{done:,}/{total:,}")
        table.add_column(style="bold", no_wrap=True)
        for name, text in self._figures.items():
            table.add_row(name, Text(printable(text[:MAX_LINE_CHARS])))
        return Group(self._spinner, bar, table)
