"""The summaries that `rollover crawl` and `rollover synth` print when they finish."""

from collections.abc import Mapping
from pathlib import Path

from rollouts.tasks.bundles import bundles_beside
from synth.graph_job import CrawlReport
from synth.output import Written
from synth.tasks.gates import Gate


def crawl_summary(report: CrawlReport, folder: Path) -> str:
    crawl, totals = report.crawl, ("pages", "concepts", "edges", "cross links", "facts")
    others = {name: count for name, count in report.graph.items() if name not in totals}
    flags = ", ".join(f"--{each.replace('_', '-')}" for each in sorted(crawl.limits))
    return _table(
        {
            "Visits": _counts(crawl.outcomes),
            "Not read": "; ".join(f"{url}: {text}" for url, text in crawl.problems.items()),
            "Stopped by": flags and f"{flags}. With more, a crawl goes on from here.",
            "Explorers": _counts(report.growth),
            "Model": _counts(report.model),
            "Graph": _counts({name: report.graph[name] for name in totals} | others),
            "Parquet": str(folder / "parquet"),
        }
    )


def written_text(written: Written, out: Path) -> str:
    total = sum(written.tasks.values())
    multi_hop = f", of which {written.multi_hop:,} are multi-hop" * bool(written.multi_hop)
    rows = {
        "Wrote": f"{total:,} tasks to {out}{multi_hop}",
        "Bundles": f"{bundles_beside(out)}, which must stay beside it" * bool(total),
        "Types": _counts(written.tasks),
        "Ran out of": ", ".join(written.ran_out),
        "Model": _counts(written.model),
        "Yield": _yield(written),
        "Policy": _counts(written.policy),
    }
    rejected = [
        f"  {kind}: {', '.join(f'{gate} ({count:,})' for gate, count in gates.items())}"
        for kind, gates in written.rejections.items()
    ]
    short = f"That is all that there is: {total:,} of the {written.asked:,} asked for."
    ending = [*written.notices, *[short] * (total < written.asked)]
    return "\n".join([_table(rows), *["Rejected"] * bool(rejected), *rejected, *ending])


def _yield(written: Written) -> str:
    if not (kept := written.tasks.get("written")):
        return ""
    rejected = written.rejections.get("written", {})
    drafts = kept + sum(rejected.values()) - rejected.get(Gate.NO_MATERIAL, 0)
    tokens = written.model.get("tokens", 0) // kept
    return f"{kept:,} of the model's {drafts:,} drafts were kept, at {tokens:,} tokens for each"


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)


def _table(rows: Mapping[str, str]) -> str:
    return "\n".join(f"{name:<12} {text}" for name, text in rows.items() if text)
