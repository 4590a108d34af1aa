"""CSV and JSON Lines."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import pyarrow as pa

from featcache.format.errors import SchemaError
from featcache.writers.importers.inputs import Input
from featcache.writers.importers.interface import Batch, Format, Request
from featcache.writers.tables.text import stream_text


def _batches(path: str, request: Request) -> Iterator[pa.RecordBatch]:
    """A key that is not a whole number is text, whatever it looks like: 1.10, 1,234 or 2024-01-31."""
    batches = stream_text(path)
    try:
        first = next(batches)
    except SchemaError:
        return stream_text(path, dict.fromkeys(request.key, pa.string()))
    keys = [field for field in first.schema if request.names(field.name)]
    names = {f.name: pa.string() for f in keys if not pa.types.is_integer(f.type) and f.type != pa.string()}
    return stream_text(path, names) if names else itertools.chain([first], batches)


def _read(source: Input, request: Request) -> Iterator[Batch]:
    start = 0
    with source.on_disk() as path:
        for batch in filter(len, _batches(path, request)):
            yield Batch(start, len(batch), dict(zip(batch.column_names, batch.columns, strict=True)))
            start += len(batch)


CSV = Format((".csv", ".tsv", ".csv.gz", ".tsv.gz"), _read)
JSON_LINES = Format((".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz"), _read)
