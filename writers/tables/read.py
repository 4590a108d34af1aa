"""Whatever people call a table, as a pyarrow Table."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from featcache.format.errors import SchemaError, brief, count, log
from featcache.format.scalars import fits_nanoseconds
from featcache.format.storage.locations import downloaded, is_url
from featcache.format.storage.store import Store
from featcache.writers.tables.casts import REFUSALS, Types, cast, plain_column, spelled, to_array
from featcache.writers.tables.text import stream_text
from featcache.writers.tables.text_file import TextOptions

_FORMS = (
    "Give a pyarrow, Polars, pandas or DuckDB table, a list of dicts, a dict of columns, "
    "or the path of a Parquet, CSV or JSON Lines file."
)


def read_table(
    source: Any,
    types: Types | None = None,
    *,
    what: str = "the table",
    near: Iterable[Store] = (),
    options: TextOptions | None = None,
) -> pa.Table:
    """All of `source`, in memory, with plain column types. Messages call it `what`.

    A column named in `types` gets that type: text files are parsed as it, and other tables are cast if no
    value changes. A name in `types` that the table lacks is ignored. A URL is reached as the stores `near` it are.
    """
    types = types or {}
    if isinstance(source, str | os.PathLike):
        what = os.path.expanduser(os.fsdecode(source))
        with downloaded(what, near) if is_url(what) else contextlib.nullcontext(what) as path:
            table = _from_file(path, types, options or TextOptions(), what)
    else:
        table = _from_object(source, types, what)
    columns, types = {}, spelled(types, table.column_names)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name in columns:
            times = Counter(table.column_names)[name]
            raise SchemaError(f"{what} has {times} columns named {brief(name)}. Rename or drop all but one.")
        columns[name] = _typed(plain_column(column), types.get(name), f"Column {brief(name)} of {what}")
    return pa.table(columns)


def is_text_file(source: Any) -> bool:
    """Whether `source` is the path of a file whose values have no types of their own."""
    return isinstance(source, str | os.PathLike) and not _is_parquet(os.path.expanduser(os.fsdecode(source)))


def _is_parquet(path: str) -> bool:
    if is_url(path):
        return path.lower().endswith(".parquet")
    if path.lower().endswith(".parquet") or not os.path.isfile(path):
        return os.path.isfile(path)
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(4) == b"PAR1"
    return False


def _typed(column: pa.ChunkedArray, type: pa.DataType | None, where: str) -> Any:
    if type is None or (type == pa.string() and column.type == pa.large_string()):
        return column
    return cast(column, type, lambda row: f"{where}, at row {row:,},")


def _from_file(path: str, types: Types, options: TextOptions, name: str) -> pa.Table:
    if _is_parquet(path):
        try:
            with pa.OSFile(path) as file:
                table = (parquet := open_parquet(file, name)).read()
                for column, values in range_index(parquet).items():
                    table = table.append_column(column, pa.array(values, pa.int64()))
                return table
        except (OSError, pa.ArrowInvalid) as error:
            raise SchemaError(f"{name} cannot be read ({error}). Check the file, or write it again.") from None
    notes: list[str] = []
    try:
        return pa.Table.from_batches(stream_text(path, types, options, notes, name))
    finally:
        for note in dict.fromkeys(notes):
            log.warning("%s", note)


def open_parquet(file: Any, name: str, **options: int) -> pq.ParquetFile:
    """Spark's old INT96 timestamps are read as nanoseconds, unless some lie where those would wrap round."""
    coarse = pq.ParquetFile(file, coerce_int96_timestamp_unit="us", **options)
    fine = pq.ParquetFile(file, metadata=coarse.metadata, **options)
    old = [column.path for column in coarse.schema if column.physical_type == "INT96"]
    if all(fits_nanoseconds(times) for path in old for times in _leaves(coarse, path)):
        return fine
    for path in old:
        for micro, nano in zip(_leaves(coarse, path), _leaves(fine, path), strict=True):
            # The product wraps round just as the nanoseconds did.
            if not pc.multiply(micro.cast(pa.int64()), 1000).equals(nano.cast(pa.int64())):
                raise SchemaError(
                    f"Column {brief(path)} of {name} has nanoseconds, and the file also has times before 1677 or "
                    "after 2262. No timestamp holds both: round them to microseconds."
                )
    return coarse


def range_index(file: pq.ParquetFile) -> dict[str, range]:
    """A named index that pandas has stored not as a column, but as a range in the metadata."""
    with contextlib.suppress(LookupError, TypeError, ValueError):
        [index] = json.loads(file.metadata.metadata[b"pandas"])["index_columns"]
        name, whole = index["name"], range(index["start"], index["stop"], index["step"])
        if (
            isinstance(name, str)
            and name not in file.schema_arrow.names
            and len(whole) == file.metadata.num_rows
        ):
            return {name: whole}
    return {}


def _leaves(file: pq.ParquetFile, path: str) -> Iterator[pa.Array]:
    """The values of one Parquet column, out of the lists and structs that hold them."""
    for batch in file.iter_batches(columns=[path], use_threads=False):
        values = batch[0]
        while pa.types.is_nested(values.type):
            values = (
                values.field(values.type.num_fields - 1) if pa.types.is_struct(values.type) else values.values
            )
        yield values


def _from_object(source: Any, types: Types, what: str) -> pa.Table:
    pandas, polars = sys.modules.get("pandas"), sys.modules.get("polars")
    if isinstance(source, pa.Table):
        return source
    if polars and isinstance(source, polars.LazyFrame):
        source = source.collect()
    try:
        if pandas and isinstance(source, pandas.DataFrame):
            named = [name for name in source.index.names if name is not None and name not in source.columns]
            return pa.Table.from_pandas(source.reset_index(named) if named else source, preserve_index=False)
        if hasattr(type(source), "__arrow_c_stream__"):
            return pa.RecordBatchReader.from_stream(source).read_all()
    except (*REFUSALS, ValueError) as error:
        raise SchemaError(f"{what} cannot be read as a table ({brief(str(error), 240)}). {_FORMS}") from None
    if isinstance(source, Mapping):
        return _from_columns(source, types, what)
    if isinstance(source, bytes) or not isinstance(source, Iterable):
        raise SchemaError(f"{what} is {brief(source)}, which is not a table. {_FORMS}")
    rows = list(source)
    names: dict[str, Any] = {}
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise SchemaError(f"Row {number:,} of {what} is {brief(row)}, not a dict. {_FORMS}")
        names.update(row)
    return _from_columns({name: [row.get(name) for row in rows] for name in names}, types, what)


def _from_columns(given: Mapping[Any, Any], types: Types, what: str) -> pa.Table:
    columns: dict[str, Any] = {}
    for name, values in given.items():
        if not isinstance(name, str):
            raise SchemaError(f"{what} has a column named {brief(name)}. Name its columns with strings.")
        columns[name] = to_array(values, f"Column {brief(name)} of {what}", types.get(name))
        first = next(iter(columns))
        if len(columns[name]) != len(columns[first]):
            raise SchemaError(
                f"Column {brief(name)} of {what} has {count(len(columns[name]), 'value')}, but {brief(first)} "
                f"has {len(columns[first]):,}. Give every column one value for each row."
            )
    return pa.table(columns)
