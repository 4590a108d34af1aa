"""JSON Lines files, and JSON arrays of objects, as Arrow batches."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from featcache.format.errors import SchemaError, brief
from featcache.format.scalars import sort_of
from featcache.writers.tables.casts import cast, first_failure, spelled, strict_array, to_array, widen
from featcache.writers.tables.cells import parse
from featcache.writers.tables.json_rows import json_rows
from featcache.writers.tables.limits import Nesting, give_text_type, too_deep
from featcache.writers.tables.text_file import TextFile

BLOCK = 1 << 22
AS_JSON = b"as_json"
"""The metadata of a batch that names the columns which are kept as JSON text."""
_Lines = list[tuple[int, str]]


def stream_json(text: TextFile) -> Iterator[pa.RecordBatch]:
    """One or more batches whose columns are the union of all rows' keys."""
    if not (found := _column_types(text)):
        yield pa.record_batch({})
        return
    for lines in _blocks(text):
        rows = [json.loads(line) for _, line in lines]
        columns = {name: _column(rows, name, type, lines, text.path) for name, type in found.items()}
        yield pa.record_batch(columns, metadata={AS_JSON: json.dumps([n for n in found if found[n] is None])})


def _column_types(text: TextFile) -> dict[str, pa.DataType | None]:
    """None stands for a column that is kept as JSON text."""
    found: dict[str, pa.DataType | None] = {}
    flat = text.options.flat_columns()
    nesting = Nesting(flat=flat)
    for lines in _blocks(text):
        rows = [_row(number, line, text.path) for number, line in lines]
        names = {name: None for row in rows for name in row}
        types = spelled(text.types, names)
        nesting.add(rows, text.path)
        for name in names:
            if (known := found.get(name, pa.null())) is None:
                continue
            values = [row.get(name) for row in rows]
            as_text = name in types and name.lower() in flat and sort_of(types[name]) == "text"
            if as_text and {*map(type, values)} & {list, dict}:
                found[name] = None
            else:
                found[name] = types.get(name) or _holding(known, values, name, lines, text)
    return found


def _blocks(text: TextFile) -> Iterator[_Lines]:
    lines: _Lines = []
    size = 0
    for line in json_rows(text):
        lines.append(line)
        size += len(line[1])
        if size >= BLOCK:
            yield lines
            lines = []
            size = 0
    if lines:
        yield lines


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        [(repeated, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"{brief(repeated)} occurs twice")
    return row


STRICT = json.JSONDecoder(object_pairs_hook=_unique)
_VERBATIM = json.JSONDecoder(parse_int=str, parse_float=str)


def _row(number: int, line: str, path: str) -> dict[str, Any]:
    try:
        row = STRICT.decode(line)
        if isinstance(row, dict):
            return row
        problem = "it is a bare value"
    except RecursionError:
        raise too_deep(f"Line {number:,} of {path}") from None
    except ValueError as error:
        problem = (
            f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else str(error)
        )
    raise SchemaError(
        f"Line {number:,} of {path} is not a JSON object ({problem}): {brief(line)}. "
        "Write one whole object on each line, or one array of objects."
    )


def _holding(
    type: pa.DataType, values: list[Any], name: str, lines: _Lines, text: TextFile
) -> pa.DataType | None:
    """A type that holds both `type` and `values`, or None for lists and objects that vary in shape."""

    def joined(part: list[Any]) -> pa.DataType | None:
        try:
            return widen(type, strict_array(part, name).type)
        except (SchemaError, ValueError):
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
        f"whole numbers beyond 64 bits need quotes. To read them all as text, {give_text_type(name)}."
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
