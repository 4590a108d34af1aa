"""An index: a table beside the tensors that gives each row its key and more columns."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from featcache.format.errors import SchemaError, brief, choices, count, some
from featcache.format.memory.rows import Ints
from featcache.format.storage.locations import Options
from featcache.writers.importers.interface import GO_ON
from featcache.writers.tables.casts import Types
from featcache.writers.tables.inputs import Input, find_inputs
from featcache.writers.tables.read import concatenated, is_text_file, read_table

BY_POSITION = "position"


@dataclass(frozen=True, slots=True)
class Index:
    table: pa.Table
    files: list[Input]
    checksum: str


@dataclass(frozen=True, slots=True)
class SourceRows:
    """What an index can be matched with, for every row of a source."""

    places: Ints
    """Each row's place among all rows, which counts those that were never written."""
    span: int
    """How many places there are."""
    names: list[str] | None
    file_of: Callable[[int], Input]


def read_index(given: Any, types: Types, storage: Options) -> Index:
    """`given` is a table, or the paths of files that are read in turn."""
    paths = given if isinstance(given, list | tuple) else [given]
    if paths and all(isinstance(path, str | os.PathLike) for path in paths):
        files = find_inputs(paths, "", storage)
        if any(file.found for file in files):
            raise SchemaError(f"index is the folder {brief(given, 300)}. Name its files, or give a pattern.")
        tables = [_table_in(file, types) for file in files]
    else:
        files = []
        tables = [read_table(given, what="the index")]
    table = concatenated(tables, "the index").combine_chunks()
    digest = xxhash.xxh3_128(str(table.schema.names).encode())
    for batch in table.to_batches():
        digest.update(batch.serialize())
    return Index(table, files, digest.hexdigest())


def _table_in(file: Input, types: Types) -> pa.Table:
    with file.on_disk() as path:
        return read_table(path, types if is_text_file(path) else None)


def aligned(
    index: pa.Table, on: Sequence[str], rows: SourceRows, on_missing: str, notes: list[str]
) -> pa.Table:
    """The index's row for each row of the source."""
    if tuple(on) == (BY_POSITION,) or (rows.names is None and not on):
        if len(index) != rows.span:
            raise SchemaError(
                f"The index has {count(len(index), 'row')}, but the source has {rows.span:,}. They are matched by "
                "position, so give an index with exactly one row for each, in the same order."
            )
        return index.take(rows.places)
    if rows.names is None:
        raise SchemaError(
            "The source's rows have no names, so they are matched by position. Leave out index_on."
        )
    found = _matched(index, on, rows, rows.names) if on else _matched_by_any_column(index, rows, rows.names)
    if (found < 0).any():
        lacking = [rows.names[at] for at in np.flatnonzero(found < 0)]
        raise SchemaError(
            f"The index lacks {count(len(lacking), 'row')} of the source: {some(lacking)}. Add them."
        )
    if len(unused := np.setdiff1d(np.arange(len(index)), found)):
        problem = (
            f"The index lists {count(len(unused), 'row')} that the source lacks, first "
            f"{brief(index.slice(unused[0], 1).to_pylist()[0], 200)}."
        )
        if on_missing == "error":
            raise SchemaError(f"{problem} {GO_ON}")
        notes.append(problem)
    return index.take(found)


def _matched_by_any_column(index: pa.Table, rows: SourceRows, names: list[str]) -> Ints:
    """Numbers are not tried, since a column of them can hold every name by chance."""
    readings = {}
    for field in index.schema:
        if field.type == pa.string() and len(index[field.name].unique()) == len(index):
            found = _matched(index, [field.name], rows, names)
            if (found >= 0).any():
                readings[field.name] = found
    whole = [found for found in readings.values() if (found >= 0).all()] or list(readings.values())
    if whole and all(np.array_equal(whole[0], other) for other in whole):
        return whole[0]
    problem = (
        f"The columns {some(list(readings))} of the index each hold"
        if whole
        else "No column of the index holds"
    )
    raise SchemaError(
        f"{problem} the names of the source's rows, such as {brief(names[0])}, once each. Give index_on= the column "
        'of names, or those of files and of names if names repeat, or "position" if both are in the same order.'
    )


def _matched(index: pa.Table, on: Sequence[str], rows: SourceRows, names: list[str]) -> Ints:
    """For each name its row in the index, or -1. The index may give a name with its file's suffix."""
    if len(on) > 2:
        raise SchemaError(f"index_on is {brief(on)}. Give the column of names, or those of files and of names.")
    for name in on:
        if name not in index.column_names:
            raise SchemaError(
                f"index_on names {brief(name)}, which it lacks. {choices(name, index.column_names)}"
            )
    values = index[on[-1]].to_pylist()
    files = index[on[0]].to_pylist() if len(on) == 2 else [None] * len(index)
    places: dict[tuple[Any, str], int] = {}
    for at, (file, value) in enumerate(zip(files, values, strict=True)):
        if places.setdefault((file, str(value)), at) != at:
            raise SchemaError(f"The index has {brief(value)} twice in {brief(on[-1])}. Keep one row for each.")
    for (file, text), at in list(places.items()):
        for stem in posixpath.splitext(text)[0], re.sub(r"\.[^/]*$", "", text):
            places.setdefault((file, stem), at)
    numbered = pa.types.is_integer(index[on[-1]].type)

    def place(row: int, name: str) -> int:
        name = name.lstrip("0") or "0" if numbered else name
        if len(on) == 1:
            return places.get((None, name), -1)
        file = rows.file_of(row)
        return places.get((file.name, name), places.get((file.base, name), -1))

    found = np.array([place(row, name) for row, name in enumerate(names)], np.int64)
    matches, times = np.unique(found[found >= 0], return_counts=True)
    if (times > 1).any():
        raise SchemaError(
            f"The source has several rows called {brief(values[matches[times.argmax()]])}. Give index_on= the "
            "index's column of files and its column of names."
        )
    return found
