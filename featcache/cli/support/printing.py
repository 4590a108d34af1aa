"""Text for terminals, in which stored text is never anything but text."""

from __future__ import annotations

import itertools
import json
import math
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

MEASURED_ROWS = 1_000
MOST_ITEMS = 6


class Figure(str):
    """A formatted number, which a table aligns to the right."""


def safe(text: str) -> str:
    """With control and invisible characters spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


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


def figure(number: float | None) -> Figure:
    return Figure("" if number is None else f"{number:,.0f}" if isinstance(number, float) else f"{number:,}")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def some_keys(keys: Any) -> str:
    """How many keys a table has, and the first few."""
    rows = zip(*(column.to_pylist() for column in keys.slice(0, MOST_ITEMS).columns), strict=True)
    shown = [repr(row if len(row) > 1 else row[0]) for row in rows] + ["..."] * (len(keys) > MOST_ITEMS)
    return counted(len(keys), "key") + f" ({', '.join(shown)})" * bool(shown)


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
        rest = [f"... {len(value):,} in all"] * (len(shown) < len(value))
        return f"[{', '.join([*map(cell, shown), *rest])}]"
    if isinstance(value, dict):
        return f"{{{pairs(value)}}}"
    return "NULL" if value is None else f"{value:.10g}" if isinstance(value, float) else json.dumps(value)


def table(names: Sequence[str], rows: Iterable[Sequence[Any]], widest: int | None = None) -> Iterator[str]:
    """Lines of aligned columns, as wide as the first rows need. A cell longer than `widest` is cut."""

    def texts(row: Sequence[Any]) -> list[str]:
        found = [safe(cell(value)) for value in row]
        return [text[: widest - 3] + "..." if widest and len(text) > widest else text for text in found]

    rows = iter(rows)
    first = list(itertools.islice(rows, MEASURED_ROWS))
    columns = [[row[at] for row in first] for at in range(len(names))]
    right = [any(isinstance(value, Figure | float) or type(value) is int for value in c) for c in columns]
    widths = [max(map(_width, texts([name, *column]))) for name, column in zip(names, columns, strict=True)]
    for row in itertools.chain([names, ["-" * width for width in widths]], first, rows):
        gaps = ((text, " " * (width - _width(text))) for text, width in zip(texts(row), widths, strict=True))
        yield "  ".join(
            gap + text if r else text + gap for (text, gap), r in zip(gaps, right, strict=True)
        ).rstrip()


def say_table(names: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """After a blank line, if there are rows."""
    if rows:
        say("", *table(names, rows))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)
