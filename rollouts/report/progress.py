"""The live display. Output that is not a terminal gets the plain lines alone."""

import time
from types import TracebackType
from typing import Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from rollouts.report.status import figures
from rollouts.report.wording import duration, printable
from rollouts.store.records import Status

QUIET_LIMIT_S = 60.0
"""Where there is no live display, the longest that a run goes without printing a line."""
MAX_WARNINGS = 20


class Progress:
    def __init__(self, stderr: bool = False) -> None:
        self.activity = "starting"
        self._status: Status | None = None
        self._warnings: set[str] = set()
        self._console = Console(highlight=False, stderr=stderr)
        self._started_at = self._printed_at = time.monotonic()
        self._spinner = Spinner("dots")
        self._live = Live(
            console=self._console, get_renderable=self._render, transient=True, refresh_per_second=4
        )

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._live.stop()

    def say(self, line: str) -> None:
        self._printed_at = time.monotonic()
        stamp = duration(self._printed_at - self._started_at)
        text = Text.assemble((f"{stamp:>5}  ", "dim"), printable(line))
        self._console.print(text, soft_wrap=True)

    def warn(self, line: str, example: str = "") -> None:
        """Each warning once, up to a limit, with the first case of it."""
        if line not in self._warnings and len(self._warnings) < MAX_WARNINGS:
            self._warnings.add(line)
            self.say(f"{line} (first in {example})" if example else line)

    def show(self, status: Status) -> None:
        self._status = status
        self.keep_alive()

    def keep_alive(self) -> None:
        if not self._console.is_terminal and time.monotonic() - self._printed_at > QUIET_LIMIT_S:
            known = figures(self._status).values() if self._status else ()
            self.say(f"{self.activity}: {'; '.join(known)}" if known else self.activity)

    def _render(self) -> RenderableType:
        elapsed = duration(time.monotonic() - self._started_at)
        self._spinner.update(text=Text(f"{printable(self.activity)} ({elapsed})"))
        if not (status := self._status):
            return self._spinner
        bar = Table.grid(padding=(0, 1))
        bar.add_row(
            ProgressBar(status.updates, status.version, width=40),
            f"{status.version}/{status.updates}",
        )
        table = Table.grid(padding=(0, 2))
        table.add_column(style="bold", no_wrap=True)
        if status.updates:
            table.add_row("Updates", bar)
        for name, text in figures(status).items():
            table.add_row(name, Text(printable(text[:300])))
        return Group(Text(), self._spinner, table)
