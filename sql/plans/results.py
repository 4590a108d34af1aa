"""A plan's query result: its columns in types that can be stored, and a hash of its rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import xxhash

from featcache.format.errors import PlanError, SchemaError, brief
from featcache.format.manifests.lists import regrouped
from featcache.format.memory.digest import fixed_bytes_of, record_bytes
from featcache.format.memory.mapped_table import MappedTable, large_type
from featcache.format.memory.rows import one_array
from featcache.format.scalars import is_list, is_text, scalar_type
from featcache.sql.query.scope import HANDLE, TENSOR_HINT

HASHED_ROWS = 262_144
"""Part of every fingerprint that has been saved, so it can never change."""


@dataclass(frozen=True, slots=True)
class Handle:
    """A tensor in the select list, or a list of tensors, by the numbers of its table and its column."""

    table: int
    column: int


@dataclass(frozen=True, slots=True)
class Result:
    rows: MappedTable
    scalars: pa.Schema
    handles: dict[str, Handle]
    content: str


def collected(reader: pa.RecordBatchReader) -> Result:
    """Stream a result to scratch."""
    for name, times in Counter(map(str.lower, reader.schema.names)).items():
        if times > 1:
            raise PlanError(f"The query gives {times} columns named {brief(name)}. Rename all but one with AS.")
    schema = pa.schema([(field.name, _storable(field.name, field.type)) for field in reader.schema])
    handles = {field.name: handle for field in schema if (handle := _handle(field.name, field.type))}
    digest = xxhash.xxh3_128()

    def tables() -> Iterator[pa.Table]:
        for table in regrouped(reader, HASHED_ROWS):
            columns = [_cast(one_array(c), field) for c, field in zip(table.columns, schema, strict=True)]
            for column in columns:
                _hash(digest, column)
            yield pa.table(columns, schema.names)

    rows = MappedTable.of(schema, tables())
    return Result(rows, pa.schema([f for f in schema if f.name not in handles]), handles, digest.hexdigest())


def _storable(name: str, kind: pa.DataType) -> pa.DataType:
    """The type in which a plan stores a column. DuckDB gives decimals for integer sums and for literals such as 0.5."""
    if pa.types.is_decimal(kind):
        return pa.float64() if kind.scale else pa.int64()
    if pa.types.is_null(kind):
        return pa.int32()
    if is_list(kind):
        return pa.list_(_storable(name, kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _storable(name, field.type)) for field in kind])
    try:
        return scalar_type(kind)
    except SchemaError:
        raise PlanError(
            f"A plan cannot hold {brief(name)}, which is {kind}. CAST it to a number or text."
        ) from None


def _cast(column: pa.Array, field: pa.Field) -> pa.Array:
    try:
        return column.cast(_decimals_as_text(column.type)).cast(large_type(field.type))
    except pa.ArrowInvalid as error:
        raise PlanError(
            f"A plan cannot hold {brief(field.name)} as {field.type}: {error}. CAST it to DOUBLE or to text."
        ) from None


def _decimals_as_text(kind: pa.DataType) -> pa.DataType:
    """The type through which decimals become floats, since Arrow's direct cast is not correctly rounded."""
    if is_list(kind):
        return pa.large_list(_decimals_as_text(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _decimals_as_text(field.type)) for field in kind])
    return pa.string() if pa.types.is_decimal(kind) and kind.scale else kind


def _handle(name: str, kind: pa.DataType) -> Handle | None:
    """The tensor that a column of the result stands for, or None for a scalar column."""
    if name.startswith(HANDLE):
        raise PlanError(f"The query takes a tensor apart.{TENSOR_HINT}")
    if HANDLE not in str(kind):
        return None
    inner = kind.value_type if is_list(kind) else kind
    tags = {field.name.rpartition(":")[0] for field in inner} if pa.types.is_struct(inner) else set()
    if len(tags) != 1 or not (tag := tags.pop()).startswith(HANDLE):
        raise PlanError(
            f"The column {brief(name)} nests tensors, or mixes those of several columns. Select their keys, and "
            f'pass fetch={{{name!r}: fc.Fetch("table", "column", on="key")}}; fc.mix and fc.stages join plans.'
        )
    return Handle(*map(int, tag.removeprefix(HANDLE).split(":")))


def _hash(digest: xxhash.xxh3_128, column: pa.Array) -> None:
    """Add a column's values to `digest`. A column without nulls or nesting is hashed without a copy."""
    plain = not column.null_count and (is_text(column.type) or pa.types.is_primitive(column.type))
    digest.update(bytes([plain]))
    if not plain:
        digest.update(record_bytes([column]))
    elif is_text(column.type):
        offsets = np.frombuffer(column.buffers()[1], np.int64, len(column) + 1, 8 * column.offset)
        digest.update(np.diff(offsets).data)
        digest.update(memoryview(column.buffers()[2] or b"")[offsets[0] : offsets[-1]])
    else:
        digest.update(fixed_bytes_of(column).data)
