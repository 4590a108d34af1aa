"""A batch as the user gave it, checked against the schema. Nothing is stored of a batch that is refused."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.errors import SchemaError, brief, choices, count, some_rows
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.imported import import_only_columns
from featcache.format.memory.arrays import is_array, to_numpy
from featcache.format.memory.rows import NUMBER_DTYPES, Flags, Ints, Rows
from featcache.format.schema import ORIGIN, Schema
from featcache.format.tensor import EXTENDED_DTYPES
from featcache.writers.intake.tensors import Place, tensor_column
from featcache.writers.tables.casts import cast, plain_column, to_array
from featcache.writers.tables.read import read_table

_ARROW_TYPES = {dtype: kind for kind, dtype in NUMBER_DTYPES.items()}


def as_columns(schema: Schema, batch: Any, what: str) -> dict[str, Any]:
    """A dict of columns from a dict of columns, a list of row dicts or a table."""
    if isinstance(batch, Mapping):
        return dict(batch)
    if isinstance(batch, list | tuple) and all(isinstance(row, Mapping) for row in batch):
        names = dict.fromkeys(name for row in batch for name in row)
        for name in names.keys() & schema.scalars.keys():
            if absent := [at for at, row in enumerate(batch) if name not in row]:
                raise SchemaError(f"Row {absent[0]} of {what} lacks {name!r}. Give it a value, or None.")
        return {name: [row.get(name) for row in batch] for name in names}
    if hasattr(batch, "__arrow_c_stream__"):
        table = read_table(batch, what=what)
        return dict(zip(table.column_names, table.columns, strict=True))
    raise SchemaError(f"{what} is {brief(batch)}. Give a dict of columns or a list of row dicts.")


def length_of(columns: Mapping[str, Any], what: str, expected: int | None = None) -> int:
    """How many rows every column has."""
    first = None
    for name, values in columns.items():
        if (length := _length(values)) is None:
            raise SchemaError(
                f"Column {brief(name)} of {what} is {brief(values)}. "
                "Give a list or an array, with one value for each row."
            )
        if expected is None:
            expected = length
            first = name
        if length != expected:
            basis = "it was given" if first is None else f"{brief(first)} has"
            raise SchemaError(
                f"Column {brief(name)} of {what} has {count(length, 'row')}, but {basis} {expected:,}. "
                "Give every column one value for each row."
            )
    return expected or 0


def _length(values: Any) -> int | None:
    """None for anything but a list or an array."""
    # A tensor tells its shape several times sooner than its length.
    if isinstance(shape := getattr(values, "shape", None), tuple):
        return int(shape[0]) if shape else None
    listed = isinstance(values, Sized) and not isinstance(values, str | bytes | Mapping | set)
    return len(values) if listed and getattr(values, "ndim", 1) != 0 else None


def rows_of(header: CacheHeader, columns: Mapping[str, Any], what: str) -> Rows:
    """Tensors may still be the caller's memory: see `Rows.kept`. An omitted nullable tensor is null."""
    schema = header.schema
    length = length_of(columns, what)
    columns = {name: [None] * length for name in import_only_columns(header)} | dict(columns)
    _check_names(header, columns, what)
    keys = {name: scalar_column(header, name, columns[name]) for name in schema.key}
    if any(column.null_count for column in keys.values()):
        check_keys(pa.table(keys), f"{what} for {header.url}")
    arrays = dict(keys)

    def place(name: str, row: int) -> str:
        return f"Column {name!r} of key {some_rows(pa.table(keys).slice(row, 1))} in {header.url}"

    for name in schema.scalars:
        if name not in arrays:
            arrays[name] = scalar_column(header, name, columns[name], functools.partial(place, name))
    tensors = {}
    axes: dict[str, tuple[Ints, Flags, list[str]]] = {}
    for name, tensor in schema.tensors.items():
        given = columns[name] if name in columns else [None] * length
        tensors[name], shapes = tensor_column(tensor, given, functools.partial(place, name))
        valid = tensors[name].valid
        for at, axis in enumerate(tensor.shape):
            if isinstance(axis, int):
                continue
            sizes, known, users = axes.get(axis) or (shapes[:, at], valid, [])
            if users and (clash := known & valid & (sizes != shapes[:, at])).any():
                row = int(clash.argmax())
                raise SchemaError(
                    f"{place(name, row)} has {axis} = {shapes[row, at]}, but {' or '.join(map(repr, users))} "
                    f"has {axis} = {sizes[row]}. Make them agree, or give the two axes different names."
                )
            axes[axis] = np.where(valid, shapes[:, at], sizes), known | valid, [*users, name]
    for axis, (sizes, known, _) in axes.items():
        arrays[axis] = pa.array(sizes, mask=None if known.all() else ~known)
    return Rows(pa.Table.from_arrays([arrays[n] for n in schema.plain.names], schema=schema.plain), tensors)


def scalar_column(header: CacheHeader, name: str, values: Any, place: Place | None = None) -> pa.Array:
    """A copy of `values`, with the declared type."""
    kind = header.schema.scalars[name]
    if isinstance(values, list | tuple):
        if any(hasattr(cls, "detach") or cls is np.ndarray for cls in set(map(type, values))):
            values = [_numbers(value).tolist() if is_array(value) else value for value in values]
    elif hasattr(values, "detach"):
        values = _numbers(values)
    if type(values) is np.ndarray and values.ndim == 1 and _ARROW_TYPES.get(values.dtype) == kind:
        return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values.copy())], 0)
    where = f"Column {name!r} of {header.url}"
    array = to_array(values, where, kind)
    if array.type != kind:
        column = plain_column(array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array]))
        array = cast(column, kind, place or (lambda row: f"{where}, at row {row:,},"))
    return pa.concat_arrays(array.chunks if isinstance(array, pa.ChunkedArray) else [array])


def _numbers(value: Any) -> Any:
    array = to_numpy(value)
    extended = array.dtype not in _ARROW_TYPES and array.dtype.name in EXTENDED_DTYPES
    return array.astype(np.float32) if extended else array


def check_keys(keys: pa.Table, what: str) -> None:
    for name, column in zip(keys.column_names, keys.columns, strict=True):
        if column.null_count:
            row = int(column.is_null().to_numpy(zero_copy_only=False).argmax())
            raise SchemaError(f"The key {name!r} is null in row {row:,} of {what}. Give every row a key.")


def key_values(keys: pa.Table) -> Sequence[Any]:
    """Keys as Python values that can be hashed: bare for one column, tuples for several."""
    columns = [column.to_numpy(zero_copy_only=False).tolist() for column in keys.columns]
    return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))


def with_origin(rows: Rows, stamps: pa.Array | None, base: int, writer: str) -> Rows:
    unstamped, *origin = _origin(len(rows), base, writer)
    scalars = rows.scalars
    for field, column in zip(ORIGIN, [unstamped if stamps is None else stamps, *origin], strict=True):
        scalars = scalars.append_column(field, column)
    return Rows(scalars, rows.tensors)


@functools.lru_cache(1)
def _origin(rows: int, base: int, writer: str) -> list[pa.ChunkedArray]:
    """Most batches have the length of the one before, and making these takes a tenth of a small one's time."""
    values = zip(ORIGIN, [None, base, writer], strict=True)
    return [pa.chunked_array([pa.repeat(pa.scalar(value, field.type), rows)]) for field, value in values]


def _check_names(header: CacheHeader, columns: Mapping[str, Any], what: str) -> None:
    schema = header.schema
    for name in columns:
        if name not in schema.columns:
            remedy = "It is an axis, and is filled in from the shapes." if name in schema.axes else None
            raise SchemaError(
                f"{what} has the column {brief(name)}, which {header.url} does not declare. "
                + (remedy or f"Leave it out, or declare it in a new cache. {choices(name, schema.columns)}")
            )
    for name in schema.columns:
        if name not in columns and not (name in schema.tensors and schema.tensors[name].nullable):
            raise SchemaError(f"{what} lacks the column {name!r}, which {header.url} declares. Give it too.")
