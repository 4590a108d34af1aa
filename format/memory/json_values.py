"""Arrow values as JSON holds them."""

from __future__ import annotations

import decimal
from typing import Any

import pyarrow as pa

from featcache.format.scalars import is_text, with_leaves


def json_values(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    """Bytes become hexadecimal, and dates and times ISO text. NaN and infinity stay floats."""
    kind = column.type
    if pa.types.is_integer(kind) or is_text(kind) or kind in (pa.float64(), pa.bool_()):
        return list(column.to_pylist())
    # Python's own types hold neither nanoseconds nor every year.
    timeless = with_leaves(kind, lambda leaf: pa.string() if _is_moment(leaf) else leaf)
    return [_plain(value) for value in (column if timeless == kind else column.cast(timeless)).to_pylist()]


def _is_moment(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_time(kind))


def _plain(value: Any) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, pa.MonthDayNano):
        return {"months": value.months, "days": value.days, "nanoseconds": value.nanoseconds}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, decimal.Decimal):
        return int(value) if value.as_tuple().exponent == 0 else float(value)
    return value.hex() if isinstance(value, bytes) else str(value)
