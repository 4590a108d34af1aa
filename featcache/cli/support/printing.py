"""Lines, tables and JSON for a terminal."""

from __future__ import annotations

import itertools
import json
import math
import shutil
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from featcache.format.errors import count
from featcache.readers.display.text import cell, is_number, safe

MEASURED_ROWS = 1_000
NARROWEST = 12
GAP = "  "


def say(*lines: str, error: bool = False) -> None:
    for line in lines:
        print(safe(line), file=sys.stderr if error else sys.stdout)


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, in which NaN and the infinities are strings."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, indent=indent)
    except ValueError:
        text = json.dumps(_finite(value), ensure_ascii=False, indent=indent)
    if text.isprintable():
        return text
    return "".join(
        c if c.isprintable() or c == "\n" else json.dumps(c)[1:-1].replace("\x7f", "\\u007f") for c in text
    )


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def say_json(value: Any) -> None:
    print(to_json(value, indent=2))


def table(
    names: Sequence[str], rows: Iterable[Sequence[Any]], widest: int | None = None, *, fit: bool = False
) -> Iterator[str]:
    """Lines of aligned columns, as wide as the first rows need. Text longer than `widest` is cut.

    With `fit`, the widest text is cut further, and then the last columns are left out, until the table fits the
    terminal. Numbers are never cut.
    """
    rows = iter(rows)
    first = list(itertools.islice(rows, MEASURED_ROWS))
    columns = [[name, *(row[at] for row in first)] for at, name in enumerate(names)]
    numeric = [any(map(is_number, column)) for column in columns]
    needed = [max(_width(safe(cell(value))) for value in column) for column in columns]
    room = fit and shutil.get_terminal_size((0, 0)).columns
    most = widest or room
    while True:
        widths = [n if kept or not most else min(n, most) for n, kept in zip(needed, numeric, strict=True)]
        shown = sum(
            not room or end <= room + len(GAP) for end in itertools.accumulate(w + len(GAP) for w in widths)
        )
        if shown == len(names) or most <= NARROWEST:
            break
        most -= 1
    shown = max(shown, 1)
    for row in itertools.chain([names, ["-" * width for width in widths]], first, rows):
        cells = []
        for value, width, right in zip(row[:shown], widths, numeric, strict=False):
            text = safe(cell(value))
            if (limit := width if room else most) and not right:
                text = _cut(text, limit)
            gap = " " * (width - _width(text))
            cells.append(gap + text if right else text + gap)
        yield GAP.join(cells).rstrip()
    if shown < len(names):
        yield f"... {count(len(names) - shown, 'more column')} in --json"


def say_table(names: Sequence[str], rows: Sequence[Sequence[Any]], *, fit: bool = True) -> None:
    """Print a blank line and a table, or nothing if there are no rows."""
    if rows:
        say("", *table(names, rows, fit=fit))


def _cut(text: str, width: int) -> str:
    if _width(text) <= width:
        return text
    ends = itertools.accumulate(map(_width, text[:width]))
    return text[: sum(end <= width - 3 for end in ends)] + "..."


def _width(text: str) -> int:
    """How many cells of a terminal `text` takes."""
    if text.isascii():
        return len(text)
    visible = (c for c in text if not unicodedata.combining(c))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in visible)
