"""Writes a graph as Parquet tables, a batch at a time."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rollouts.base.durable import replacing
from synth.graph.concepts import Concept, Edge
from synth.graph.store import GraphStore
from synth.web.pages import Page

_TEXT, _NUMBER = pa.string(), pa.int64()
_SPAN = {"start": _NUMBER, "end": _NUMBER}
_COLUMNS = {
    "concepts": {"id": _NUMBER, "name": _TEXT, "kind": _TEXT, "url": _TEXT, "text": _TEXT},
    "edges": {"parent": _NUMBER, "child": _NUMBER, "label": _TEXT, "url": _TEXT},
    "facts": {"concept": _NUMBER, "kind": _TEXT, "text": _TEXT, "url": _TEXT} | _SPAN,
    "links": {"concept": _NUMBER, "target": _NUMBER, "url": _TEXT} | _SPAN,
    "pages": {"url": _TEXT, "title": _TEXT, "text": _TEXT},
}


def export_graph(store: GraphStore) -> None:
    def concepts() -> Iterator[tuple[int, Concept]]:
        return enumerate(store.all("concepts", Concept))

    tables: dict[str, Iterable[tuple[object, ...]]] = {
        "concepts": ((n, e.name, e.kind, e.url, e.text) for n, e in concepts()),
        "edges": ((e.parent, e.child, e.label, e.url) for e in store.all("edges", Edge)),
        "facts": ((n, f.kind, f.text, f.url, *f.span) for n, e in concepts() for f in e.facts),
        "links": ((n, m.target, e.url, m.start, m.end) for n, e in concepts() for m in e.mentions),
        "pages": ((e.url, e.title, e.text) for e in store.all("pages", Page)),
    }
    for name, rows in tables.items():
        path = store.folder / "parquet" / f"{name}.parquet"
        _write(path, pa.schema(_COLUMNS[name]), iter(rows), 200 if name == "pages" else 10_000)


def _write(path: Path, schema: pa.Schema, rows: Iterator[tuple[object, ...]], size: int) -> None:
    with replacing(path) as partial, pq.ParquetWriter(partial, schema) as writer:
        while batch := list(islice(rows, size)):
            writer.write_table(pa.table(list(map(list, zip(*batch, strict=True))), schema=schema))
