"""The types of scalar columns: from Python and Arrow, to and from JSON."""

from __future__ import annotations

import datetime
import functools
import typing
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.errors import SchemaError, brief

NUMBERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)] + ["float32", "float64"]
SIMPLE = {name: pa.type_for_alias(name) for name in (*NUMBERS, "bool", "string", "binary", "date32")}
NAMES = {kind: name for name, kind in SIMPLE.items()}
PYTHON = {str: "string", int: "int64", float: "float64", bool: "bool", bytes: "binary", datetime.date: "date32"}


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_binary(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind)


def with_leaves(type: pa.DataType, leaf: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """`type` with `leaf` applied to what its lists and structs hold. Lists become plain, and maps lists of pairs."""
    if pa.types.is_map(type):
        return pa.list_(with_leaves(pa.struct([type.key_field, type.item_field]), leaf))
    if is_list(type):
        return pa.list_(with_leaves(type.value_type, leaf))
    if pa.types.is_struct(type):
        return pa.struct([(inner.name, with_leaves(inner.type, leaf)) for inner in type])
    return leaf(type)


def in_unit(type: pa.DataType, unit: str) -> pa.DataType:
    """`type` with all its timestamps in `unit`."""
    return with_leaves(type, lambda leaf: pa.timestamp(unit, leaf.tz) if pa.types.is_timestamp(leaf) else leaf)


def fits_nanoseconds(values: pa.Array) -> bool:
    """Whether all timestamps in `values` lie between 1677 and 2262, which 64 bits of nanoseconds can reach."""
    try:
        if (finest := in_unit(values.type, "ns")) != in_unit(values.type, "us"):
            values.cast(finest)
    except pa.ArrowInvalid:
        return False
    return True


def scalar_type(declared: Any) -> pa.DataType:
    """The stored type for a Python, NumPy or Arrow type."""
    if isinstance(declared, pa.DataType):
        return type_from_json(type_to_json(declared))
    if typing.get_origin(declared) is list and len(typing.get_args(declared)) == 1:
        return pa.list_(scalar_type(typing.get_args(declared)[0]))
    if declared is datetime.datetime:
        return pa.timestamp("us")
    if isinstance(declared, type) and declared in PYTHON:
        return SIMPLE[PYTHON[declared]]
    if isinstance(declared, np.dtype) or (isinstance(declared, type) and issubclass(declared, np.number)):
        return scalar_type(SIMPLE.get(np.dtype(declared).name, np.dtype(declared).name))
    raise _unknown(declared)


def type_to_json(kind: pa.DataType) -> Any:
    if pa.types.is_dictionary(kind):
        return type_to_json(kind.value_type)
    if is_text(kind) or is_binary(kind):
        return "string" if is_text(kind) else "binary"
    if kind in NAMES:
        return NAMES[kind]
    if pa.types.is_timestamp(kind):
        return {"timestamp": "ms" if kind.unit == "s" else kind.unit, "utc": kind.tz is not None}
    if is_list(kind):
        return {"list": type_to_json(kind.value_type)}
    if pa.types.is_struct(kind) and kind.num_fields:
        return {"struct": [{"name": field.name, "type": type_to_json(field.type)} for field in kind]}
    raise _unknown(kind)


def type_from_json(value: Any) -> pa.DataType:
    if isinstance(value, str):
        return SIMPLE[value]
    if "timestamp" in value:
        return pa.timestamp(value["timestamp"], "UTC" if value["utc"] else None)
    if "list" in value:
        return pa.list_(type_from_json(value["list"]))
    return pa.struct([(field["name"], type_from_json(field["type"])) for field in value["struct"]])


def _unknown(declared: Any) -> SchemaError:
    return SchemaError(
        f"{brief(declared)} is not a column type. Use str, int, float, bool, bytes, date, datetime, list[...], "
        "the like Arrow types or a struct of them; for arrays and float16, use fc.Tensor."
    )


@functools.cache
def dtype_of(kind: pa.DataType) -> np.dtype[Any]:
    """The NumPy dtype of a number or boolean type. Some versions of pyarrow need pandas for `to_pandas_dtype`."""
    dtype: np.dtype[Any] = pa.array([], kind).to_numpy(zero_copy_only=False).dtype
    return dtype


_KINDS = {
    "number": (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal),
    "text": (pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view),
    "bytes": (
        pa.types.is_binary,
        pa.types.is_large_binary,
        pa.types.is_binary_view,
        pa.types.is_fixed_size_binary,
    ),
    "list": (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list),
    "date": (pa.types.is_date,),
    "time": (pa.types.is_time,),
    "duration": (pa.types.is_duration,),
    "struct": (pa.types.is_struct,),
}


def sort_of(type: pa.DataType) -> str:
    """A name shared by the types that hold the same sort of value."""
    if pa.types.is_timestamp(type):
        return "instant" if type.tz else "local time"
    return next((name for name, tests in _KINDS.items() if any(test(type) for test in tests)), str(type))
