"""Whatever people call a table, as a pyarrow Table."""

from __future__ import annotations

import contextlib
import gzip
import io
import json
import os
import re
import sys
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from featcache.format.errors import SchemaError, brief, choices, count, log
from featcache.format.storage.locations import downloaded, is_url
from featcache.format.storage.store import Store
from featcache.writers.tables.casts import REFUSALS, Types, cast, plain_column, spelled, to_array
from featcache.writers.tables.csv_rows import stream_delimited
from featcache.writers.tables.folders import hive_columns, names_several, parquet_files
from featcache.writers.tables.json_lines import stream_json
from featcache.writers.tables.parquet import open_parquet, periods_as_text, range_index
from featcache.writers.tables.text_file import TextFile, TextOptions, give

_FORMS = (
    "Give a pyarrow, Polars, pandas or DuckDB table, a list of dicts, a dict of columns, "
    "or the path of a Parquet, CSV or JSON Lines file, or of a folder of Parquet files."
)
_NOT_TEXT = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "an Excel workbook or another archive",
    (b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY"): "compressed with zstd, xz or bzip2",
    (b"ARROW1\0", b"\x93NUMPY", b"\x89PNG"): "an Arrow, NumPy or PNG file",
}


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
    value changes. A name in `types` that the table lacks is ignored. A URL gets the settings of a store in `near`.
    """
    options = options or TextOptions()
    types = {**(types or {}), **options.types}
    if isinstance(source, str | os.PathLike):
        what = os.path.expanduser(os.fsdecode(source))
        if names_several(what):
            table = _from_folder(what, list(near))
        else:
            with downloaded(what, near) if is_url(what) else contextlib.nullcontext(what) as path:
                table = (
                    _from_parquet(path, what) if _is_parquet(path) else _from_text(path, types, options, what)
                )
    else:
        table = _from_object(source, types, what)
    names = table.column_names
    for name in options.types:
        if name.lower() not in map(str.lower, names):
            raise SchemaError(f"types names {brief(name)}, which {what} lacks. {choices(name, names)}")
    types = spelled(types, set(names))
    columns = {}
    for field, column in zip(table.schema, table.columns, strict=True):
        if (name := field.name) in columns:
            times = Counter(names)[name]
            raise SchemaError(f"{what} has {times} columns named {brief(name)}. Rename or drop all but one.")
        place = f"Column {brief(name)} of {what}"
        columns[name] = _typed(plain_column(periods_as_text(field, column, place)), types.get(name), place)
    return pa.table(columns)


def is_text_file(source: Any) -> bool:
    """Whether `source` is the path of a file whose values have no types of their own."""
    if not isinstance(source, str | os.PathLike):
        return False
    path = os.path.expanduser(os.fsdecode(source))
    return not names_several(path) and not _is_parquet(path)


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


def _from_parquet(path: str, name: str) -> pa.Table:
    try:
        with pa.OSFile(path) as file:
            table = (parquet := open_parquet(file, name)).read()
            for column, values in range_index(parquet).items():
                table = table.append_column(column, pa.array(values, pa.int64()))
            return table
    except (OSError, pa.ArrowInvalid) as error:
        raise SchemaError(f"{name} cannot be read ({error}). Check the file, or write it again.") from None


def _from_folder(path: str, near: Sequence[Store]) -> pa.Table:
    tables = []
    for file in parquet_files(path, near):
        with file.on_disk() as local:
            table = read_table(_from_parquet(local, file.location), what=file.location)
        for name, value in hive_columns(file).items():
            if name not in table.column_names:
                table = table.append_column(name, pa.repeat(pa.scalar(value, pa.string()), len(table)))
        tables.append(table)
    return concatenated(tables, path)


def concatenated(tables: Sequence[pa.Table], what: str) -> pa.Table:
    """The rows of all tables in turn. A column that a table lacks is null in its rows."""
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except REFUSALS as error:
        raise SchemaError(
            f"The files of {what} do not make one table ({brief(str(error), 240)}). Give each column one type."
        ) from None


def _from_text(path: str, types: Types, options: TextOptions, name: str) -> pa.Table:
    notes: list[str] = []
    try:
        return pa.Table.from_batches(stream_text(path, types, options, notes, name))
    finally:
        for note in dict.fromkeys(notes):
            log.warning("%s", note)


def stream_text(
    path: str, types: Types, options: TextOptions, notes: list[str], name: str = ""
) -> Iterator[pa.RecordBatch]:
    """The rows of a CSV, TSV or JSON file, gzipped or not, as one or more batches with one schema.

    The file is read through before the first batch, so that every row has its say in the inferred types. Columns
    named in `types` are parsed as that type. Guesses are added to `notes`. Messages call the file `name`.
    """
    name = name or path
    if not os.path.isfile(path):
        problem = "is not a regular file" if os.path.exists(path) else "does not exist"
        raise SchemaError(f"{brief(name, 300)} {problem}. Give the path of a Parquet, CSV or JSON Lines file.")
    try:
        with open(path, "rb") as raw:
            file: Any = gzip.open(raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw  # noqa: SIM115
            head = file.read(8)
            if what := next((what for magic, what in _NOT_TEXT.items() if head.startswith(magic)), ""):
                raise SchemaError(f"{name} is {what}, not a text file. Save it as CSV or JSON Lines.")
            # This tells UTF-8, UTF-16 and UTF-32 apart. No bytes can show which of the older encodings was meant.
            decoded = io.TextIOWrapper(file, options.encoding or json.detect_encoding(head), newline="")
            text = TextFile(decoded, name, {**types, **options.types}, options, notes)
            named = re.search(r"\.(jsonl?|ndjson)(\.gz)?$", name.lower())
            seen = not options.delimiter and re.match(r'\s*(\[\s*)?\{\s*"', text.rewound().read(4096))
            yield from stream_json(text) if named or seen else stream_delimited(text)
    except UnicodeDecodeError as error:
        around = bytes(error.object[max(0, error.start - 20) : error.end + 20])
        raise SchemaError(
            f"{name} is not text in {error.encoding}: it holds {brief(around, 200)}. Save it in UTF-8, or "
            f'{give("encoding=")}. Excel on Windows writes "cp1252" for English and western European languages.'
        ) from None
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise SchemaError(f"{name} cannot be read ({error}). Check the file, or write it again.") from None


def _from_object(source: Any, types: Types, what: str) -> pa.Table:
    pandas = sys.modules.get("pandas")
    polars = sys.modules.get("polars")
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
