"""JSON Lines files as Arrow batches."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, TextIO

import pyarrow as pa

from featcache.format.errors import SchemaError, brief
from featcache.format.scalars import sort_of
from featcache.writers.tables.casts import REFUSALS, Types, cast, first_failure, to_array
from featcache.writers.tables.cells import parse

BLOCK = 1 << 22
_Lines = list[tuple[int, str]]


def stream_json_lines(file: TextIO, path: str, types: Types) -> Iterator[pa.RecordBatch]:
    """One or more batches whose columns are the union of all lines' keys. Reads the file twice."""
    found: dict[str, pa.DataType] = {}
    for lines in _blocks(file):
        rows = [_row(number, line, path) for number, line in lines]
        for name in {name: None for row in rows for name in row}:
            values = [row.get(name) for row in rows]
            found[name] = types.get(name) or _widen(found.get(name, pa.null()), values, name, lines, path)
    if not found:
        yield pa.record_batch({})
        return
    for lines in _blocks(file):
        rows = [json.loads(line) for _, line in lines]
        yield pa.record_batch(
            {name: _column(rows, name, type, lines, path) for name, type in found.items()},
        )


def _blocks(file: TextIO) -> Iterator[_Lines]:
    file.seek(0)
    first = 1
    while block := file.readlines(BLOCK):
        # Files joined with `cat` have byte-order marks in the middle.
        yield [(n, text) for n, line in enumerate(block, first) if (text := line.lstrip("\ufeff").strip())]
        first += len(block)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"{brief(max(row, key=names.count))} occurs twice")
    return row


STRICT = json.JSONDecoder(object_pairs_hook=_unique)
_VERBATIM = json.JSONDecoder(parse_int=str, parse_float=str)


def _row(number: int, line: str, path: str) -> dict[str, Any]:
    if line.startswith("["):
        raise SchemaError(
            f"Line {number:,} of {path} starts a JSON array: {brief(line)}. JSON Lines has one object on each "
            "line; `jq -c '.[]'` converts an array of objects."
        )
    try:
        row = STRICT.decode(line)
        if isinstance(row, dict):
            return row
        problem = "it is a bare value"
    except (ValueError, RecursionError) as error:
        problem = (
            f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else str(error)
        )
    raise SchemaError(
        f"Line {number:,} of {path} is not a JSON object ({problem}): {brief(line)}. "
        "Write one whole object on each line."
    )


def _widen(type: pa.DataType, values: list[Any], name: str, lines: _Lines, path: str) -> pa.DataType:
    """A type that holds both `type` and `values`."""

    def joined(part: list[Any]) -> pa.DataType | None:
        try:
            schemas = [pa.schema({name: side}) for side in (type, to_array(part, name).type)]
            return pa.unify_schemas(schemas, promote_options="permissive").types[0]
        except (SchemaError, *REFUSALS):
            return None

    if (wider := joined(values)) is not None:
        return wider
    row = first_failure(range(len(values)), lambda rows: joined(values[: rows.stop]) is not None)
    above = next((at for at in range(row) if values[at] is not None), None)
    example = "" if above is None else f" (line {lines[above][0]:,} has {brief(values[above])})"
    raise SchemaError(
        f"Line {lines[row][0]:,} of {path} has {brief(values[row])} for {brief(name)}, which does not fit one "
        f"type with the lines above{example}. Give all its values one type, and write missing ones as null; "
        "whole numbers beyond 64 bits need quotes."
    )


def _column(rows: list[dict[str, Any]], name: str, type: pa.DataType, lines: _Lines, path: str) -> pa.Array:
    def where(row: int) -> str:
        return f"Line {lines[row][0]:,} of {path}, column {brief(name)},"

    values = [row.get(name) for row in rows]
    classes = {value.__class__ for value in values}
    place = f"Column {brief(name)} of {path}"
    if pa.types.is_nested(type):
        return cast(to_array(values, place, type), type, where)
    for row, value in enumerate(values if classes & {list, dict} else ()):
        if isinstance(value, list | dict):
            raise SchemaError(f"{where(row)} holds {brief(value)}, but is declared as {type}. Correct either.")
    if str not in classes and sort_of(type) != "text" and type not in (pa.float16(), pa.float32()):
        return cast(to_array(values, place), type, where)
    # The digits as they were written: 1.10 is not 1.1.
    for row, value in enumerate(values):
        if isinstance(value, float) and sort_of(type) == "text":
            values[row] = str(_VERBATIM.decode(lines[row][1])[name])
        elif isinstance(value, int | float):
            values[row] = json.dumps(value)
    return parse(to_array(values, place).cast(pa.string()), type, where)
