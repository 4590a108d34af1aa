"""The first pass over a source, which finds its schema and keys, and the second, which streams its rows."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.errors import SchemaError, brief, choices, count, some, some_rows
from featcache.format.memory.rows import Flags, Ints, bounds_of
from featcache.format.schema import MOST_COLUMNS, Schema, declare
from featcache.format.tensor import Tensor, named_axes
from featcache.writers.convert.column_types import ColumnType, Where
from featcache.writers.convert.detect import SourceFiles
from featcache.writers.convert.encodings import TensorEncoding, encoded
from featcache.writers.convert.keys import KeyColumn, first_repeat
from featcache.writers.convert.names import INDEX, Names
from featcache.writers.convert.row_shapes import folded_rows, other_readings
from featcache.writers.importers.interface import NAME, Batch, Request, batched, decoding

MOST_NOTES = 20


@dataclass(frozen=True, slots=True)
class SourceScan:
    source: SourceFiles
    request: Request
    schema: Schema
    fields: dict[str, ColumnType]
    """By column. A column that is not here numbers the rows."""
    starts: Ints
    """How many rows lie before each file, and then how many there are."""
    keys: pa.Table
    """In the order of the source."""
    notes: list[str]
    """All that will differ from the source."""


def scan_source(
    source: SourceFiles, key: tuple[str, ...], encoding: TensorEncoding, begin: Callable[[int], None]
) -> SourceScan:
    """Check every file, keeping only the keys in memory. `begin` gets each file's number in turn."""
    request, notes = Request(key or (INDEX,), source.options, left_out=[*source.left_out]), [*source.notes]
    names, seen, candidates = Names(source.format, notes), dict[str, ColumnType](), dict[str, KeyColumn]()
    total, sizes = 0, np.zeros(len(source.files), np.int64)

    def requests() -> Iterator[tuple[int, Request]]:
        for number in range(len(source.files)):
            begin(number)
            yield number, request

    for numbers, batch, where in _read(source, requests()):
        if (
            source.name == "csv"
            and seen
            and not seen.keys() & batch.fields.keys() - source.labels[numbers[0]].keys()
        ):
            notes.append(
                f"{source.files[numbers[0]].location} shares no column with the files before it. If its first "
                "line is a row, add the header."
            )
        for field, values in batch.fields.items():
            if field not in seen:
                seen[field] = ColumnType(field)
                if field == NAME or request.names(field, field.replace("/", "."), names.wish(field)):
                    candidates[field] = KeyColumn(seen[field])
            try:
                seen[field].add(values, where)
            except SchemaError as error:
                raise SchemaError(f"{error}{other_readings(source.name) * (source.name == 'hdf5')}") from None
            if field in candidates:
                candidates[field].add(total, values)
        if len(seen) >= MOST_COLUMNS:
            raise SchemaError(
                f"With {where(batch.rows - 1)} the source has {MOST_COLUMNS:,} columns. Import fewer."
                + other_readings(source.name)
            )
        total += batch.rows
        sizes[numbers] += batch.rows // len(numbers)
    if not total:
        raise SchemaError(f"There are no rows in {some([f.name for f in source.files])}. Check the source.")

    kinds = {field: evidence.kind(total, str) for field, evidence in seen.items()}
    padded = [
        f for f, kind in kinds.items() if isinstance(kind, Tensor) and (named_axes(kind) or kind.nullable)
    ]
    renamed, starts = names.columns(seen, padded), bounds_of(sizes)
    fields = {renamed[field]: evidence for field, evidence in seen.items()}
    columns = {name: e.kind(total, functools.partial(names.axis, name)) for name, e in fields.items()}
    usable = {renamed[field]: candidate for field, candidate in candidates.items()}
    spellings = {name.lower(): name for name in fields} | renamed | {name: name for name in fields}
    key = tuple(spellings.get(name) or spellings.get(name.lower(), name) for name in key)
    key = key or ((renamed[NAME],) if NAME in seen else (INDEX,))
    try:
        keys = _keys(source, starts, key, columns, usable)
    except SchemaError:
        if key != (INDEX,):
            raise
        keys = pa.table({names.unused(INDEX): np.arange(total)})
        columns = {keys.column_names[0]: pa.int64(), **columns}
        if keys.column_names != [INDEX]:
            notes.append(
                f"The rows are numbered in {keys.column_names[0]!r}, as the source uses {INDEX!r} otherwise."
            )
    read = list(dict.fromkeys(request.notes))
    notes += read[:MOST_NOTES] + [f"There are {len(read) - MOST_NOTES:,} more such notes."] * (
        len(read) > MOST_NOTES
    )
    notes += folded_rows(source.name, seen, total)
    notes += [note for name, evidence in fields.items() for note in evidence.notes(name)]
    if request.left_out:
        notes.append(
            f"Left out {count(len(request.left_out), 'file')} of other kinds: {some(request.left_out)}."
        )
    columns = encoded(columns, encoding, notes)
    return SourceScan(source, request, declare(columns, keys.column_names), fields, starts, keys, notes)


def _keys(
    source: SourceFiles,
    starts: Ints,
    key: tuple[str, ...],
    columns: dict[str, Any],
    usable: dict[str, KeyColumn],
) -> pa.Table:
    def file_of(position: int) -> int:
        return int(np.searchsorted(starts, position, "right")) - 1

    def place(position: int) -> str:
        number = file_of(position)
        row = "" if source.name == "tensors" else f" (row {position - starts[number]:,})"
        return source.files[number].location + row

    for name in key:
        if name not in usable:
            known = [column for column in columns if column != name]
            raise SchemaError(f"The key {brief(name)} is not a column of the source. {choices(name, known)}")
    keys = pa.table({name: usable[name].column(name, columns[name], int(starts[-1]), place) for name in key})
    if repeat := first_repeat(keys):
        remedy = f"Name columns that identify a row as the key, or give the key {INDEX!r} to number the rows."
        if source.name == "webdataset" and key == (next(iter(columns)),) and len({*map(file_of, repeat)}) == 1:
            remedy = "The files of a sample must be neighbours: make the archive again with `tar --sort=name`."
            remedy += other_readings(source.name)
        raise SchemaError(
            f"The key {some(key)} is {some_rows(keys.slice(repeat[0], 1))} in both {place(repeat[0])} and "
            f"{place(repeat[1])}. {remedy}"
        )
    return keys


def stream(found: SourceScan, wanted: Flags) -> Iterator[tuple[list[int], int, dict[str, Any]]]:
    """The `wanted` rows, as the numbers of their files, a count of rows, and columns for the writer."""
    starts = found.starts
    parts = (wanted[first:last] for first, last in itertools.pairwise(starts))
    requests = (
        (number, Request(found.request.key, found.source.options, part))
        for number, part in enumerate(parts)
        if part.any()
    )
    for numbers, batch, where in _read(found.source, requests):
        positions = starts[numbers] + (batch.start + np.arange(batch.rows) if len(numbers) == 1 else 0)
        if not len(at := np.flatnonzero(wanted[positions])):
            continue
        columns: dict[str, Any] = {}
        for column, kind in found.schema.columns.items():
            if (evidence := found.fields.get(column)) is None:
                columns[column] = positions[at]
                continue
            values = evidence.conform(batch.fields.get(evidence.name, [None] * batch.rows), kind, where)
            columns[column] = values if len(at) == batch.rows else _take(values, at)
        yield numbers, len(at), columns


def _take(values: Any, at: Ints) -> Any:
    if isinstance(values, list):
        return [values[row] for row in at]
    return values[at] if isinstance(values, np.ndarray) else values.take(at)


def _read(
    source: SourceFiles, requests: Iterator[tuple[int, Request]]
) -> Iterator[tuple[list[int], Batch, Where]]:
    """Batches with the numbers of their files: one, or one for each row where a file is a row."""

    def batches(number: int, request: Request) -> Iterator[Batch]:
        with decoding(source.files[number].location):
            yield from source.format.read(source.files[number], request)

    def where(numbers: list[int], batch: Batch, row: int) -> str:
        if source.name == "tensors":
            return source.files[numbers[row]].location
        named = source.name in ("webdataset", "hdf5", "dict")
        inside = f"sample {brief(batch.fields[NAME][row])}" if named else f"row {batch.start + row:,}"
        return f"{source.files[numbers[0]].location} ({inside})"

    if source.name == "tensors":
        read: list[int] = []

        def rows() -> Iterator[dict[str, Any]]:
            for number, request in requests:
                read.append(number)
                for one in batches(number, request):
                    yield {field: values[0] for field, values in one.fields.items()}

        for batch in batched(rows()):
            numbers, read[:] = read[: batch.rows], read[batch.rows :]
            yield numbers, replace(batch, start=0), functools.partial(where, numbers, batch)
        return
    for number, request in requests:
        for batch in batches(number, request):
            _add_labels(source, number, batch, request.notes)
            yield [number], batch, functools.partial(where, [number], batch)


def _add_labels(source: SourceFiles, number: int, batch: Batch, notes: list[str]) -> None:
    """The columns that a file's path gives, unless the file has its own."""
    for name, value in source.labels[number].items():
        label, own = pa.repeat(pa.scalar(value, pa.string()), batch.rows), batch.fields.get(name)
        if own is None:
            batch.fields[name] = label
        elif getattr(own, "type", None) in (pa.string(), pa.large_string()) and own.cast(label.type) != label:
            notes.append(
                f"{source.files[number].location} has its own column {brief(name)}, which is kept in place of the "
                f"{brief(value)} that its path gives."
            )
