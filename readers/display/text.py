"""Values as short text, in which stored text is never anything but text. It loads no other library."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from featcache.format.errors import count

MOST_ITEMS = 6


class Figure(str):
    """A formatted number, which a table aligns to the right."""


def safe(text: str) -> str:
    """`text` with its control and invisible characters spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def figure(number: float | None) -> Figure:
    return Figure("" if number is None else f"{number:,.0f}" if isinstance(number, float) else f"{number:,}")


def some_keys(keys: Any) -> str:
    """How many keys a table has, and the first few."""
    rows = zip(*(column.to_pylist() for column in keys.slice(0, MOST_ITEMS).columns), strict=True)
    shown = [repr(row if len(row) > 1 else row[0]) for row in rows] + (
        ["..."] if len(keys) > MOST_ITEMS else []
    )
    return count(len(keys), "key") + (f" ({', '.join(shown)})" if shown else "")


def size(number: float) -> Figure:
    power = min(5, (len(f"{number:.0f}") - 1) // 3)
    return Figure(f"{number / 1000**power:.{min(power, 1)}f} {' kMGTP'[power].strip()}B")


def pairs(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={cell(value)}" for name, value in values.items())


def cell(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        shown = value if len(value) <= MOST_ITEMS else value[: MOST_ITEMS // 2]
        rest = [f"... {len(value):,} in all"] if len(shown) < len(value) else []
        return f"[{', '.join([*map(cell, shown), *rest])}]"
    if isinstance(value, dict):
        return f"{{{pairs(value)}}}"
    return "NULL" if value is None else f"{value:.10g}" if isinstance(value, float) else json.dumps(value)


def is_number(value: Any) -> bool:
    return isinstance(value, Figure | float) or type(value) is int


def fields(value: Any, place: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested dicts, each with its dotted name."""
    if not isinstance(value, dict):
        yield place, value
        return
    for name, item in value.items():
        yield from fields(item, f"{place}.{name}" if place else name)


def cache_state(found: Mapping[str, Any]) -> list[str]:
    """Sentences on how complete and how large a cache is, from what `summarize` found."""
    held = f"{count(found['rows'], 'row')}, {size(found['bytes'])} in {count(found['files'], 'file')}"
    older = f"; version {found['snapshot']} was, with {held}" if found["snapshot"] else ""
    state = f"complete: {held}" if found["complete"] else f"not complete{older}"
    sentences = [f"Version {found['version']} is {state}."]
    if found["unmerged_rows"]:
        sentences.append(f"Committed but not merged: {count(found['unmerged_rows'], 'row')}.")
    return sentences
