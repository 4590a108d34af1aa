"""Arrow columns from Python values, in plain types, and casts that lose nothing."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import SchemaError, brief
from featcache.format.memory.rows import bounds_of, ints_of
from featcache.format.scalars import sort_of

Types = Mapping[str, pa.DataType]
REFUSALS = (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError, UnicodeError)


def spelled(types: Types, names: Collection[str]) -> Types:
    """`types`, with each name spelled as in `names`. As in SQL, a column ID stands for a key id."""
    folded = {name.lower(): type for name, type in types.items() if name not in names}
    return {name: type for name in names if (type := types.get(name) or folded.get(name.lower()))}


def to_array(values: Any, where: str, type: pa.DataType | None = None) -> pa.Array | pa.ChunkedArray:
    """A column from a sequence or array. `type` is only a hint: `cast` enforces it."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, str | bytes | Mapping | set | frozenset) or not isinstance(values, Iterable):
        raise SchemaError(f"{where} is {brief(values)}. Give a list or an array, with one value for each row.")
    if hasattr(values, "__arrow_c_stream__"):
        return pa.chunked_array(values)
    if hasattr(values, "__array__"):
        values = np.asarray(values)
        if values.dtype.kind in "biufmM" and values.ndim and 0 not in values.shape[1:]:
            array = pa.array(values.astype(values.dtype.newbyteorder("="), copy=False).ravel())
            for size in reversed(values.shape[1:]):
                array = pa.FixedSizeListArray.from_arrays(array, size)
            return array
        values = values.tolist()
    values = list(values)
    classes = {value.__class__ for value in values} - {None.__class__}
    if any(issubclass(cls, os.PathLike) for cls in classes):
        return to_array([os.fspath(v) if isinstance(v, os.PathLike) else v for v in values], where, type)
    # pyarrow would read True as 1.0 among floats, and text as bytes among bytes.
    for family in (bool, np.bool_), str:
        if len({issubclass(cls, family) for cls in classes}) > 1:
            examples = {isinstance(v, family): v for v in reversed(values) if v is not None}
            raise SchemaError(
                f"{where} holds both {brief(examples[True])} and {brief(examples[False])}. "
                "Give all its values one type, and use None for a missing one."
            )
    try:
        try:
            array = pa.array(values, type if type is not None and pa.types.is_map(type) else None)
            # pyarrow reads pandas' times as it does Python's, to the microsecond.
            finer = _in_nanoseconds(array.type)
            return pa.array(values, finer) if finer != array.type and _has_nanoseconds(values) else array
        except OverflowError:
            if classes != {int}:
                raise
            return pa.array(values, pa.uint64())
    except REFUSALS as error:
        raise SchemaError(
            f"{where} does not fit one Arrow type ({brief(str(error), 160)}). "
            "Give all its values one plain type; whole numbers beyond 64 bits must be text."
        ) from None


def strict_array(values: list[Any], name: str) -> pa.Array:
    """As `to_array`, but raises `ValueError` if Arrow would change a value deep inside lists and dicts."""
    array = to_array(values, name)
    level = values
    while level:
        classes = {value.__class__ for value in level} - {None.__class__}
        if len(classes) > 1 and classes not in ({int, float}, {list, tuple}):
            raise ValueError
        if dict in classes:
            for inner in {inner for value in level if value for inner in value}:
                strict_array([value.get(inner) for value in level if value], name)
        level = [item for value in level if value for item in value] if classes & {list, tuple} else []
    return array


def widen(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    """The narrowest type that both types are promoted to, or None. Stored schemas rest on these promotions."""
    try:
        schemas = [pa.schema({"": side}) for side in (one, other)]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return None


def _in_nanoseconds(type: pa.DataType) -> pa.DataType:
    match sort_of(type):
        case "instant" | "local time":
            return pa.timestamp("ns", type.tz)
        case "duration":
            return pa.duration("ns")
        case "list":
            return pa.list_(_in_nanoseconds(type.value_type))
        case "struct":
            return pa.struct([field.with_type(_in_nanoseconds(field.type)) for field in type])
    return type


def _has_nanoseconds(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_has_nanoseconds, value.values() if isinstance(value, dict) else value))
    return getattr(value, "nanosecond", getattr(value, "nanoseconds", 0)) > 0


def plain_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """`column` without views, dictionaries and 64-bit offsets, unless a chunk is too large to do without."""
    if _plain_type(column.type, large=False) == column.type:
        return column
    if pa.types.is_dictionary(column.type):
        values = _plain_type(column.type.value_type, large=True)
        chunks = [chunk.dictionary.cast(values).take(chunk.indices) for chunk in column.chunks]
        column = pa.chunked_array(chunks, values)
    # Older versions of pyarrow cannot tell the `nbytes` of views.
    bulky = (chunk for chunk in column.chunks if chunk.get_total_buffer_size() >= 2**31)
    large = any(chunk.cast(_plain_type(column.type, large=True)).nbytes >= 2**31 for chunk in bulky)
    try:
        return column.cast(_plain_type(column.type, large))
    except (pa.ArrowInvalid, pa.ArrowCapacityError):
        return column.cast(_plain_type(column.type, large=True))


def _plain_type(type: pa.DataType, large: bool) -> pa.DataType:
    if pa.types.is_dictionary(type):
        return _plain_type(type.value_type, large)
    match sort_of(type):
        case "text":
            return pa.large_string() if large else pa.string()
        case "bytes" if not pa.types.is_fixed_size_binary(type):
            return pa.large_binary() if large else pa.binary()
        case "list" if pa.types.is_fixed_size_list(type):
            return pa.list_(_plain_type(type.value_type, large), type.list_size)
        case "list":
            return (pa.large_list if large else pa.list_)(_plain_type(type.value_type, large))
        case "struct":
            return pa.struct([field.with_type(_plain_type(field.type, large)) for field in type])
    return type


def cast(column: Any, type: pa.DataType, where: Callable[[int], str]) -> Any:
    """`column` as `type`, if every value stays what it is. `where` names the place of a row."""
    if column.type == type:
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), type)
    result = _exactly(column, type)
    if result is not None:
        return result
    row = first_failure(column, lambda part: part.null_count == len(part) or _exactly(part, type) is not None)
    remedy = (
        f"Correct the value, round the column to {type} yourself, or declare it as {column.type}."
        if _alike(column.type, type)
        else f"Convert the column to {type} yourself, or declare it as {column.type}."
    )
    value = brief(column[row].as_py())
    raise SchemaError(f"{where(row)} holds {value} ({column.type}), but is declared as {type}. {remedy}")


def first_failure(column: Any, passes: Callable[[Any], bool]) -> int:
    """The first row for which `passes`, a test of all rows of a slice, fails. Costs one more test of all."""
    low, high = 0, len(column)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if passes(column[low:middle]) else (low, middle)
    return low


def _alike(given: pa.DataType, wanted: pa.DataType) -> bool:
    if pa.types.is_null(given):
        return True
    if sort_of(given) != sort_of(wanted):
        return False
    if sort_of(given) == "list":
        return _alike(given.value_type, wanted.value_type)
    if sort_of(given) == "struct":
        names = {field.name for field in wanted}
        return all(field.name in names and _alike(field.type, wanted[field.name].type) for field in given)
    return True


def _exactly(column: Any, type: pa.DataType) -> Any:
    if not _alike(column.type, type):
        return None
    try:
        if pa.types.is_decimal(column.type) and pa.types.is_floating(type):
            # Arrow's direct cast is not correctly rounded.
            column = column.cast(pa.string()).cast(pa.float64())
        result = _fields_in_order(column, type).cast(type)
        return result if _same_floats(column, result) else None
    except REFUSALS:
        return None


def _fields_in_order(column: Any, type: pa.DataType) -> Any:
    """`column` with each struct's fields as `type` lists them. Older versions of pyarrow cast no other order."""
    if column.type == type or not pa.types.is_nested(column.type):
        return column
    if isinstance(column, pa.ChunkedArray):
        return pa.chunked_array([_fields_in_order(chunk, type) for chunk in column.chunks])
    if sort_of(type) == "struct":
        given = {field.name: column.field(at) for at, field in enumerate(column.type)}
        fields = [_fields_in_order(given.get(f.name, pa.nulls(len(column), f.type)), f.type) for f in type]
        return pa.StructArray.from_arrays(fields, [field.name for field in type], mask=column.is_null())
    if sort_of(type) == "list" and pa.types.is_nested(column.type.value_type):
        items = _fields_in_order(pc.list_flatten(column), type.value_type)
        if items.type != column.type.value_type:
            offsets = bounds_of(ints_of(pc.list_value_length(column)))
            return pa.LargeListArray.from_arrays(offsets, items, mask=column.is_null())
    return column


def _same_floats(before: Any, after: Any) -> bool:
    """Arrow's safe casts check everything but the rounding of floating-point numbers."""
    if before.null_count == len(before):
        return True
    if sort_of(after.type) == "list":
        return _same_floats(pc.list_flatten(before), pc.list_flatten(after))
    if sort_of(after.type) == "struct":
        names = [field.name for field in before.type]
        return all(_same_floats(pc.struct_field(before, [n]), pc.struct_field(after, [n])) for n in names)
    if not pa.types.is_floating(before.type) and not pa.types.is_floating(after.type):
        return True
    old, new = (np.asarray(side.drop_null().cast(pa.float64(), safe=False)) for side in (before, after))
    return np.array_equal(old, new, equal_nan=True)
