"""HTML for notebooks. Every value passes through `_text`, so stored text is never markup."""

from __future__ import annotations

import html
from collections.abc import Sequence
from typing import Any

from featcache.readers.display.text import cell, is_number, safe

MOST_ROWS = 20
MOST_COLUMNS = 20
WIDEST = 80


def page(title: str, summary: str, *tables: str) -> str:
    # The classes keep MathJax, in its two generations, from reading dollar signs as formulas.
    heading = f"<p><b>{_text(title, 300)}</b><br>{_text(summary, 300)}</p>"
    return f'<div class="tex2jax_ignore mathjax_ignore">{heading}{"".join(tables)}</div>'


def table(names: Sequence[str], rows: Sequence[Sequence[Any]], total: int | None = None) -> str:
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
