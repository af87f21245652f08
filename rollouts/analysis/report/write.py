"""Reads a run twice, to count all of it and to copy a sample, and writes the page.

A run's text reaches the page only as JSON, which its scripts put into text nodes. Its content
security policy lets those scripts run, and allows no other script and no request.
"""

from base64 import b64encode
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from string import Template

import msgspec

from rollouts.analysis.progress import Progress
from rollouts.analysis.replay.lookup import number_of, unknown
from rollouts.analysis.report import lanes, transcripts
from rollouts.analysis.report.counts import MOST_CARRIED, RunCounts
from rollouts.analysis.report.protocol import ReportedRun
from rollouts.analysis.report.real import RealRun
from rollouts.analysis.report.simulated import SimulatedRun
from rollouts.base.durable import replacing
from rollouts.base.errors import InputError
from rollouts.base.terminal import printable
from rollouts.store.pace import Activity, Stage
from rollouts.store.reader import open_run
from rollouts.store.run_dir import RunDir

_HERE = Path(__file__).parent
_SCRIPTS = (
    "dom.js",
    "charts.js",
    "figures.js",
    "transcripts.js",
    "learning.js",
    "timeline.js",
    "main.js",
)


def write_report(run_dir: RunDir, out: Path, shown: Sequence[str], progress: Progress) -> int:
    """Returns how many trajectories the report covers. `out` is replaced atomically."""
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise InputError(f"--out {out}: name a file that ends in .html.")
    with _opened(run_dir) as run:
        counts = _count_all(run, progress)
        data = {
            "name": printable(run_dir.path.resolve().name),
            "stages": list(Stage),
            "doings": list(Activity),
            **_totals_data(run, counts),
            **_sample_data(run, counts, shown, progress),
        }
    try:
        with replacing(out) as partial:
            partial.write_text(_html(data), encoding="utf-8")
    except OSError as error:
        raise InputError(f"--out {out}: cannot be written ({error.strerror}).") from error
    return counts.size


@contextmanager
def _opened(run_dir: RunDir) -> Iterator[ReportedRun]:
    if run_dir.simulation.exists():
        yield SimulatedRun(run_dir)
    else:
        with open_run(run_dir) as database:
            yield RealRun(run_dir, database)


def _count_all(run: ReportedRun, progress: Progress) -> RunCounts:
    counts, total = RunCounts(run.overview.pass_reward), run.overview.ledger.admitted
    for trace in run.traces():
        counts.add(trace)
        if counts.size % 1024 == 0:
            progress.count("reading trajectories", counts.size, max(total, counts.size))
    return counts


def _totals_data(run: ReportedRun, counts: RunCounts) -> dict[str, object]:
    overview = run.overview
    lines = {name: printable(text) for name, text in overview.lines.items()}
    return msgspec.structs.asdict(overview) | {
        "lines": lines,
        "size": counts.size,
        "ages": counts.ages,
        "lengths": counts.lengths,
        "admitted": counts.admitted,
        "trained": counts.trained,
        "solved": counts.tasks.solved(),
    }


def _sample_data(
    run: ReportedRun, counts: RunCounts, shown: Sequence[str], progress: Progress
) -> dict[str, object]:
    overview, named = run.overview, set()
    for name in shown:
        if (number := number_of(name, counts.size, "--show")) not in counts:
            raise unknown(name, counts.size, "--show")
        named.add(number)
    drawn, transcribed = counts.choose()
    progress.activity = "reading the timelines"
    found = [
        lanes.lane_of(e, overview.elapsed_s, counts.updates)
        for e in run.rows(drawn | named, lanes.COLUMNS)
    ]
    progress.activity = "reading the transcripts"
    decode = transcripts.decoder(run.tokenizer)
    rows = () if overview.is_simulated else run.rows(transcribed | named, transcripts.COLUMNS)
    groups = counts.tasks.choose_groups(named)
    members = {
        row["trajectory_id"]: transcripts.transcript_of(row, decode, transcripts.MAX_MEMBER_TOKENS)
        for row in (run.rows({n for e in groups for n in e}, transcripts.COLUMNS) if groups else ())
    }
    return {
        "groups": [[members[f"t{number}"] for number in each] for each in groups],
        "lanes": sorted(filter(None, found), key=lambda each: (each.edges_s[0], int(each.id[1:]))),
        "untimed": found.count(None),
        "most_carried": MOST_CARRIED,
        "named": len(named),
        "max_spans": lanes.MAX_SPANS,
        "has_tokenizer": run.tokenizer is not None,
        "transcripts": [
            transcripts.transcript_of(
                row,
                decode,
                None if int(row["trajectory_id"][1:]) in named else transcripts.MAX_TOKENS,
            )
            for row in rows
        ],
    }


def _html(data: object) -> str:
    def read(name: str) -> str:
        return (_HERE / name).read_text(encoding="utf-8")

    def allowed(source: str) -> str:
        return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"

    script, style = "\n".join(['"use strict";', *map(read, _SCRIPTS)]), read("page.css")
    return Template(read("page.html")).substitute(
        policy=f"default-src 'none'; script-src {allowed(script)}; style-src {allowed(style)}",
        style=style,
        script=script,
        data=msgspec.json.encode(data).decode().replace("<", "\\u003c"),
    )
