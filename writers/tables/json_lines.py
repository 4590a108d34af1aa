"""JSON Lines files, and JSON arrays of objects, as Arrow batches."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from featcache.format.errors import SchemaError, brief
from featcache.format.scalars import sort_of
from featcache.writers.tables.casts import REFUSALS, cast, first_failure, spelled, strict_array, to_array
from featcache.writers.tables.cells import parse
from featcache.writers.tables.text_file import TextFile

BLOCK = 1 << 22
AS_JSON = b"as_json"
"""The metadata of a batch that names the columns which are kept as JSON text."""
_Lines = list[tuple[int, str]]
_GAP = re.compile(r"[\s,]*")


def stream_json(text: TextFile) -> Iterator[pa.RecordBatch]:
    """One or more batches whose columns are the union of all rows' keys. An array is read whole."""
    path, found = text.path, dict[str, pa.DataType | None]()  # None for a column that is kept as JSON text.
    for lines in _blocks(text):
        rows = [_row(number, line, path) for number, line in lines]
        types = spelled(text.types, names := {name: None for row in rows for name in row})
        for name in names:
            if (known := found.get(name, pa.null())) is not None:
                found[name] = types.get(name) or _widen(
                    known, [row.get(name) for row in rows], name, lines, text
                )
    if not found:
        yield pa.record_batch({})
        return
    for lines in _blocks(text):
        rows = [json.loads(line) for _, line in lines]
        columns = {name: _column(rows, name, type, lines, path) for name, type in found.items()}
        yield pa.record_batch(columns, metadata={AS_JSON: json.dumps([n for n in found if found[n] is None])})


def _blocks(text: TextFile) -> Iterator[_Lines]:
    if text.rewound().read(4096).lstrip("\ufeff \t\r\n").startswith("["):
        yield list(_items(text.rewound().read(), text.path))
        return
    file, first = text.rewound(), 1
    while block := file.readlines(BLOCK):
        # Files joined with `cat` have byte-order marks in the middle.
        yield [(n, row) for n, line in enumerate(block, first) if (row := line.lstrip("\ufeff").strip())]
        first += len(block)


def _items(array: str, path: str) -> Iterator[tuple[int, str]]:
    """The line and the text of each item of an array."""
    line, start, end = 1, 0, array.index("[") + 1
    try:
        while (gap := _GAP.match(array, end)) and not array.startswith("]", gap.end()):
            line, start = line + array.count("\n", start, gap.end()), gap.end()
            end = _VERBATIM.raw_decode(array, start)[1]
            yield line, array[start:end]
        json.loads("[" + array[end:].lstrip(", \t\r\n"))
    except (ValueError, RecursionError) as error:
        raise SchemaError(f"{path} is not a JSON array after line {line:,} ({error}). Correct it.") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"{brief(max(row, key=names.count))} occurs twice")
    return row


STRICT = json.JSONDecoder(object_pairs_hook=_unique)
_VERBATIM = json.JSONDecoder(parse_int=str, parse_float=str)


def _row(number: int, line: str, path: str) -> dict[str, Any]:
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
        "Write one whole object on each line, or one array of objects."
    )


def _widen(
    type: pa.DataType, values: list[Any], name: str, lines: _Lines, text: TextFile
) -> pa.DataType | None:
    """A type that holds both `type` and `values`, or None for lists and objects that vary in shape."""

    def joined(part: list[Any]) -> pa.DataType | None:
        try:
            schemas = [pa.schema({name: side}) for side in (type, strict_array(part, name).type)]
            return pa.unify_schemas(schemas, promote_options="permissive").types[0]
        except (SchemaError, ValueError, *REFUSALS):
            return None

    if (wider := joined(values)) is not None:
        return wider
    if pa.types.is_nested(type) or any(isinstance(value, list | dict) for value in values):
        text.notes.append(f"Column {brief(name)} of {text.path} has no one type and is kept as JSON text.")
        return None
    row = first_failure(range(len(values)), lambda rows: joined(values[: rows.stop]) is not None)
    above = next((at for at in range(row) if values[at] is not None), None)
    example = "" if above is None else f" (line {lines[above][0]:,} has {brief(values[above])})"
    raise SchemaError(
        f"Line {lines[row][0]:,} of {text.path} has {brief(values[row])} for {brief(name)}, which does not fit one "
        f"type with the lines above{example}. Give all its values one type, and write missing ones as null; "
        "whole numbers beyond 64 bits need quotes."
    )


def _column(
    rows: list[dict[str, Any]], name: str, type: pa.DataType | None, lines: _Lines, path: str
) -> pa.Array:
    def where(row: int) -> str:
        return f"Line {lines[row][0]:,} of {path}, column {brief(name)},"

    values = [row.get(name) for row in rows]
    classes = {value.__class__ for value in values}
    place = f"Column {brief(name)} of {path}"
    if type is None:
        return to_array([v if v is None else json.dumps(v, ensure_ascii=False) for v in values], place).cast(
            pa.string()
        )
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
