"""A snapshot as a Polars LazyFrame.

pyarrow decodes the files. Polars' own scan compares no checksum, and will not do for a bucket's credentials and disk
cache, for unlike files, or for int8 tensors.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from featcache.format.errors import import_extra
from featcache.format.memory.int8 import numbers_of
from featcache.format.memory.rows import bounds_of
from featcache.format.scalars import is_list
from featcache.format.schema import Schema
from featcache.format.tensor import Tensor, arrow_field
from featcache.readers.snapshot.reader import SnapshotReader

if TYPE_CHECKING:
    import polars as pl


def _decoded_fields(schema: Schema) -> dict[str, pa.Field]:
    """Each int8 tensor is shown as it would be if it had been declared without an encoding."""
    return {
        name: arrow_field(name, Tensor(tensor.dtype, tensor.shape, nullable=tensor.nullable))
        for name, tensor in schema.tensors.items()
        if tensor.encoding == "int8"
    }


def _empty(schema: Schema) -> pa.Table:
    decoded = _decoded_fields(schema)
    return pa.schema([decoded.get(field.name, field) for field in schema.stored]).empty_table()


def _decoded(source: SnapshotReader, group: int, field: pa.Field) -> pa.Array:
    column = source.column(field.name)
    addresses = np.arange(*source.open_files.bounds[group : group + 2])
    shapes, valid = column.shapes(addresses)
    flat = numbers_of(column.tensor, column.values(addresses, checked=True), shapes)
    bounds = bounds_of(shapes.prod(axis=1))
    if field.type == pa.binary():
        buffers = [None, pa.py_buffer(bounds * flat.itemsize), pa.py_buffer(flat.view(np.uint8))]
        array = pa.Array.from_buffers(pa.large_binary(), len(valid), buffers)
    else:
        array = pa.LargeListArray.from_arrays(bounds, pa.array(flat))
    return (array if valid.all() else array.take(pa.array(np.arange(len(valid)), mask=~valid))).cast(field.type)


def _frame(polars: ModuleType, table: pa.Table) -> pl.DataFrame:
    """Where Polars has no float16, float32 takes its place."""

    def known(kind: pa.DataType) -> pa.DataType:
        if hasattr(polars, "Float16") or not is_list(kind) or kind.value_type != pa.float16():
            return kind
        return pa.list_(pa.float32(), getattr(kind, "list_size", -1))

    frame: pl.DataFrame = polars.from_arrow(
        table.cast(pa.schema([f.with_type(known(f.type)) for f in table.schema]))
    )
    return frame


def lazy_frame(polars: ModuleType, source: SnapshotReader) -> pl.LazyFrame:
    """All stored columns. A row group's other columns are read only if the filter keeps some of its rows."""
    open_files = source.open_files
    decoded = _decoded_fields(source.header.schema)
    empty = _frame(polars, _empty(source.header.schema))

    def read(group: int, names: Sequence[str]) -> pl.DataFrame:
        reader, at = open_files.open(group)
        if any(name in source.header.schema.tensors for name in names):
            source.check_unless_covered(np.arange(*open_files.bounds[group : group + 2]), "once")
        stored = [name for name in names if name not in decoded]
        table = reader.columns(at, stored) if stored else pa.table({})
        columns = {
            name: _decoded(source, group, decoded[name]) if name in decoded else table[name] for name in names
        }
        return _frame(polars, pa.table(columns))

    def scan(
        columns: list[str] | None, predicate: pl.Expr | None, limit: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        names = empty.columns if columns is None else columns or [open_files.header.schema.key[0]]
        tested = [] if predicate is None else list(dict.fromkeys(predicate.meta.root_names()))

        def part(group: int) -> pl.DataFrame:
            rows = slice(None if limit is None else limit - int(open_files.bounds[group]))
            if predicate is None:
                return read(group, names)[rows]
            first = read(group, tested or names)[rows]
            if first.filter(predicate).is_empty():
                return empty.select(names)
            if others := [name for name in names if name not in first.columns]:
                first = first.hstack(read(group, others)[rows])
            return first.filter(predicate)[names]

        groups = [group for group, start in enumerate(open_files.bounds[:-1]) if limit is None or start < limit]
        return open_files.header.store.each(part, groups)

    frame: pl.LazyFrame = importlib.import_module("polars.io.plugins").register_io_source(
        scan, schema=empty.schema
    )
    return frame


def polars_scan(source: SnapshotReader) -> pl.LazyFrame:
    """The declared columns and the axes of the rows that count."""
    polars = import_extra("polars", "polars")
    schema = source.header.schema
    frame = lazy_frame(polars, source) if len(source.files) else _frame(polars, _empty(schema)).lazy()
    if source.kept is not None:
        frame = frame.with_row_index("_address").filter(polars.col("_address").is_in(source.kept.tolist()))
    selected: pl.LazyFrame = frame.select(
        polars.nth([frame.collect_schema().names().index(n) for n in (*schema.columns, *schema.axes)])
    )
    return selected
