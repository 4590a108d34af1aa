"""Tables: Parquet and Arrow files, in which Hugging Face datasets are stored too, and CSV and JSON files."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from featcache.format.errors import SchemaError, brief, some
from featcache.format.schema import check_width
from featcache.writers.importers.arrow_tensors import plain
from featcache.writers.importers.interface import Format, Request, SourceBatch, rows_per_batch
from featcache.writers.tables.casts import Types
from featcache.writers.tables.folders import PARQUET_SUFFIXES
from featcache.writers.tables.inputs import Input
from featcache.writers.tables.json_lines import AS_JSON
from featcache.writers.tables.limits import PastLimit
from featcache.writers.tables.parquet import open_parquet, range_index
from featcache.writers.tables.read import stream_text

READ_BUFFER = 1 << 20
PROBE_ROWS = 4
CLASS_NAMES = "class_names"


def _open(source: Input) -> Any:
    # A native file, because pyarrow's threads can hang on a Python one while the interpreter exits.
    return pa.OSFile(source.location) if source.store is None else source.open()


def _read_parquet(source: Input, request: Request) -> Iterator[SourceBatch]:
    options = {"pre_buffer": False, "buffer_size": READ_BUFFER, "page_checksum_verification": True}
    with _open(source) as stream, open_parquet(stream, source.location, **options) as file:
        _describe(file.schema_arrow, source, request)
        start = 0
        decoded = 0.0
        index = range_index(file)
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            if group.num_rows and not request.skips(start, group.num_rows):
                # Encoded rows can be far smaller than decoded ones, so a few are decoded to see.
                if not decoded:
                    probe = next(file.iter_batches(PROBE_ROWS, [number], use_threads=False), None)
                    decoded = (probe.nbytes + 1) / len(probe) if probe else 0
                step = rows_per_batch(max(group.total_byte_size / group.num_rows, decoded))
                end = start
                for batch in _batches(file.iter_batches(step, [number], use_threads=False), start, source):
                    end += batch.rows
                    for name, values in index.items():
                        batch.fields[name] = pa.array(values[batch.start : end], pa.int64())
                    yield batch
                if end != start + group.num_rows:
                    raise ValueError(f"row group {number} has {end - start:,} rows, not {group.num_rows:,}")
            start += group.num_rows


def _read_arrow(source: Input, request: Request) -> Iterator[SourceBatch]:
    indexed = source.read(6) == b"ARROW1"
    with _open(source) as stream:
        reader = pa.ipc.open_file(stream) if indexed else pa.ipc.open_stream(stream)
        _describe(reader.schema, source, request)
        yield from _batches(
            map(reader.get_batch, range(reader.num_record_batches)) if indexed else reader, 0, source
        )


def _describe(schema: pa.Schema, source: Input, request: Request) -> None:
    check_width(len(schema))
    for name, times in Counter(schema.names).items():
        if times > 1:
            raise SchemaError(f"{source.location} has {times} columns named {brief(name)}. Rename all but one.")
    for name, content in (schema.metadata or {}).items():
        with contextlib.suppress(ValueError):
            request.metadata.setdefault(name.decode(), content.decode())
            if name == b"huggingface" and isinstance(request.metadata["huggingface"], str):
                request.metadata["huggingface"] = json.loads(content, parse_constant=str)
    with contextlib.suppress(LookupError, TypeError, ValueError):
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        for column, names in _class_names(features, ()):
            if (first := request.metadata.setdefault(CLASS_NAMES, {}).setdefault(column, names)) != names:
                raise SchemaError(
                    f"Column {brief(column)} of {source.location} numbers the classes {some(names)}, but an earlier "
                    f"file has {some(first)}. Give all files the same ClassLabel, or import them separately."
                )


def _class_names(feature: Any, path: tuple[str, ...]) -> Iterator[tuple[str, list[str]]]:
    """The names of each Hugging Face `ClassLabel`, also inside lists and structs, by its column's dotted path."""
    if isinstance(feature, list):
        yield from _class_names(feature[0], path)
    elif not isinstance(feature.get("_type"), str):
        for name, inner in feature.items():
            yield from _class_names(inner, (*path, name))
    elif feature["_type"] == "ClassLabel":
        yield ".".join(path), feature["names"]
    elif "feature" in feature:
        yield from _class_names(feature["feature"], path)


def _batches(batches: Any, start: int, source: Input) -> Iterator[SourceBatch]:
    for batch in batches:
        batch.validate(full=True)
        step = rows_per_batch(batch.nbytes / max(1, len(batch)))
        for at in range(0, len(batch), step):
            part = batch.slice(at, step)
            columns = zip(part.schema, part.columns, strict=True)
            yield SourceBatch(
                start + at, len(part), {f.name: plain(f, column, source.location) for f, column in columns}
            )
        start += len(batch)


PARQUET = Format(PARQUET_SUFFIXES, _read_parquet)
ARROW = Format((".arrow", ".feather", ".ipc", ".arrows"), _read_arrow)


def _text_batches(path: str, name: str, request: Request, stored: Types) -> Iterator[pa.RecordBatch]:
    """A key that is not a whole number is text, whatever it looks like: 1.10, 1,234 or 2024-01-31."""
    stream = functools.partial(stream_text, path, options=request.options.text, notes=request.notes, name=name)
    before = len(request.notes)
    batches = stream(stored)
    try:
        first = next(batches)
    except PastLimit:
        raise
    except SchemaError:
        types = dict.fromkeys(request.key, pa.string())
    else:
        keys = [field for field in first.schema if request.names(field.name)]
        types = {f.name: pa.string() for f in keys if not pa.types.is_integer(f.type) and f.type != pa.string()}
        if not types:
            return itertools.chain([first], batches)
    del request.notes[before:]
    return stream({**types, **stored})


def _read_text(source: Input, request: Request, stored: Types) -> Iterator[SourceBatch]:
    start = 0
    with source.on_disk() as path:
        for batch in filter(len, _text_batches(path, source.location, request, stored)):
            fields = dict(zip(batch.column_names, batch.columns, strict=True))
            # As values again, so that the other files' values of the column become JSON text too.
            for name in json.loads((batch.schema.metadata or {}).get(AS_JSON, "[]")):
                fields[name] = [text and json.loads(text) for text in fields[name].to_pylist()]
            yield SourceBatch(start, len(batch), fields)
            start += len(batch)


CSV = Format(
    (".csv", ".tsv", ".csv.gz", ".tsv.gz"),
    lambda source, request: _read_text(source, request, request.options.stored_types),
    options=("delimiter", "quote", "header", "encoding", "decimal", "comment"),
)
JSON_LINES = Format(
    (".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz"),
    lambda source, request: _read_text(source, request, {}),
    options=("encoding", "records"),
)
