"""How a cache, a snapshot, a plan and a status show themselves in a notebook.

Only the first few rows are read. Every value passes through `_text`, so stored text is never markup.
"""

from __future__ import annotations

import html
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from featcache.format.errors import count
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.state import read_state
from featcache.format.memory.json_values import json_values
from featcache.readers.display.describe import (
    describe_schema,
    fetch_traits,
    first_examples,
    summarize,
    type_name,
)
from featcache.readers.display.text import cache_state, cell, fields, figure, is_number, safe, size
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.snapshot.reader import PartialView, SnapshotReader

FIRST_ROWS = 5
MOST_ROWS = 20
MOST_COLUMNS = 20
WIDEST = 80


def cache_html(header: CacheHeader, first: PlanExamples | None) -> str:
    """`first` holds the rows of the newest snapshot, if the cache has one."""
    state = " ".join(cache_state(summarize(read_state(header))))
    return _page(f"Cache {header.url}", state, _declaration(header), _first(first) if first else "")


def snapshot_html(source: SnapshotReader, first: PlanExamples) -> str:
    version = f"Version {source.snapshot.version}"
    if isinstance(source.snapshot, PartialView):
        version += ", partial"
    held = f"{count(len(source), 'row')}, {size(source.files.size)} in {count(len(source.files), 'file')}"
    return _page(
        f"Snapshot of {source.header.url}", f"{version}: {held}.", _declaration(source.header), _first(first)
    )


def plan_html(examples: PlanExamples) -> str:
    header = examples.header
    named = list(zip(examples.names, examples.sources, strict=True))
    columns = [[field.name, type_name(field.type), ""] for field in header.scalars]
    for name, spec in header.fetches.items():
        origins = " or ".join(f"{named[part.source][0]}.{part.column}" for part in spec.parts)
        columns.append([name, f"{spec.dtype} tensor", ", ".join([origins, *fetch_traits(spec)])])
    caches = [[name, s.snapshot.version, figure(len(s)), size(s.files.size), s.header.url] for name, s in named]
    stages = [[stage.name, figure(stage.rows)] for stage in header.stages if stage.name is not None]
    return _page(
        f"Plan of {count(len(examples), 'example')}",
        f"Fingerprint {header.fingerprint}",
        _table(["column", "type", "from"], columns),
        _table(["cache", "version", "rows", "size", "path"], caches),
        _table(["stage", "examples"], stages),
        _first(examples),
    )


def status_html(status: Mapping[str, Any]) -> str:
    """The counts among the fields of a `Status`, and then each of its lists and tables that has rows."""
    counts = [f"{n:,} {name}" for name, n in status.items() if type(n) is int and name != "version"]
    tables = []
    for rows in status.values():
        if isinstance(rows, pa.Table):
            shown = zip(*map(json_values, rows.slice(0, MOST_ROWS).columns), strict=True)
            tables.append(_table(rows.column_names, list(shown), len(rows)))
        elif isinstance(rows, list) and rows:
            tables.append(_table(list(rows[0]), [list(row.values()) for row in rows]))
    state = "complete" if status["complete"] else "not complete"
    return _page(f"Version {status['version']} is {state}", f"Keys: {', '.join(counts)}.", *tables)


def _declaration(header: CacheHeader) -> str:
    columns = [[c["name"], c["type"], ", ".join(c["traits"])] for c in describe_schema(header.schema)]
    identity = [] if header.identity is None else list(fields(header.identity))
    return _table(["column", "type", "notes"], columns) + _table(["identity", "value"], identity)


def _first(examples: PlanExamples) -> str:
    found = first_examples(examples, FIRST_ROWS)
    return _table(list(found), list(zip(*found.values(), strict=True)))


def _page(title: str, summary: str, *tables: str) -> str:
    # The classes keep MathJax, in its two generations, from reading dollar signs as formulas.
    heading = f"<p><b>{_text(title, 300)}</b><br>{_text(summary, 300)}</p>"
    return f'<div class="tex2jax_ignore mathjax_ignore">{heading}{"".join(tables)}</div>'


def _table(names: Sequence[str], rows: Sequence[Sequence[Any]], total: int | None = None) -> str:
    """The first rows and columns, with a note of how many are left out. Nothing, if there are no rows."""
    if not rows:
        return ""
    lines = [_row("th", names), *(_row("td", row) for row in rows[:MOST_ROWS])]
    more = {"rows": (total or len(rows)) - MOST_ROWS, "columns": len(names) - MOST_COLUMNS}
    notes = [f"<p>... and {number:,} more {noun}</p>" for noun, number in more.items() if number > 0]
    return f"<table>{''.join(lines)}</table>{''.join(notes)}"


def _row(tag: str, values: Sequence[Any]) -> str:
    cells = [
        f'<{tag} style="text-align: {"right" if is_number(value) else "left"}">{_text(value, WIDEST)}</{tag}>'
        for value in values[:MOST_COLUMNS]
    ]
    return f"<tr>{''.join(cells)}</tr>"


def _text(value: Any, widest: int) -> str:
    text = cell(value)
    return html.escape(safe(text if len(text) <= widest else text[: widest - 3] + "..."))
