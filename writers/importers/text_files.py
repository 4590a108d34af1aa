"""CSV and JSON Lines."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import pyarrow as pa

from featcache.format.text import stream_text
from featcache.writers.importers.inputs import Input
from featcache.writers.importers.source import Batch, Format, Request


def _read(source: Input, request: Request) -> Iterator[Batch]:
    with source.on_disk() as path:
        batches = stream_text(path)
        first = next(batches)
        # A key such as 1.10 or 2024-01-31 is a name, whatever it looks like.
        keys = [field for field in first.schema if field.name in request.key]
        names = {f.name: pa.string() for f in keys if not pa.types.is_integer(f.type) and f.type != pa.string()}
        start = 0
        for batch in stream_text(path, names) if names else itertools.chain([first], batches):
            if len(batch):
                yield Batch(start, len(batch), dict(zip(batch.column_names, batch.columns, strict=True)))
            start += len(batch)


CSV = Format((".csv", ".tsv", ".csv.gz", ".tsv.gz"), _read)
JSON_LINES = Format((".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz"), _read)
