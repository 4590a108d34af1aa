"""Where the rows of a JSON file are: on its lines, in one array, or in an array inside one object."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from featcache.format.errors import SchemaError, brief, choices
from featcache.writers.tables import limits
from featcache.writers.tables.text_file import TextFile, give

RowTexts = Iterator[tuple[int, str]]
"""The line on which each row starts, and the row's text."""
READ_AHEAD = 1 << 20
_GAP = re.compile(r"[\s,\ufeff]*")
_TOKEN_LENGTH = 3
"""A parser that stops this near to the end of what has been read may have met half a number, such as 1e-."""
_SKIPPING = json.JSONDecoder(parse_int=len, parse_float=len)
_NO_MARKS = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = bytes.maketrans(b'"[{]}', b"\x00\x01\x01\xff\xff")
"""What each mark adds to the depth, as an int8."""


def json_rows(text: TextFile) -> RowTexts:
    """Only one row at a time is in memory."""
    scanner = _JsonText(text)
    records = text.options.records
    if isinstance(records, str):
        yield from _field_items(scanner, records)
    elif scanner.peek() == "[":
        yield from scanner.items()
        scanner.expect("")
    else:
        spread = re.match(r"\{[ \t]*[\r\n]", scanner.ahead(80))
        rows = _values(scanner) if spread else _lines(text)
        first = list(itertools.islice(rows, 2))
        if len(first) == 1 and records is None:
            _refuse_whole_table(first[0][1], text.path)
        yield from itertools.chain(first, rows)


def _lines(text: TextFile) -> RowTexts:
    flat = text.options.flat_columns()
    for number, line in enumerate(text.lines(), 1):
        # Files joined with `cat` have byte-order marks in the middle.
        if row := line.lstrip("\ufeff").strip():
            limits.check_long_json(row, text.path, flat)
            yield number, row


def _values(scanner: _JsonText) -> RowTexts:
    while scanner.peek():
        yield scanner.value()


def _field_items(scanner: _JsonText, field: str) -> RowTexts:
    """The items of the array in one field of the file's object."""
    names = set()
    arrays = []
    scanner.expect("{")
    while scanner.peek() == '"':
        name = json.loads(scanner.value()[1])
        if name in names:
            raise SchemaError(f"The field {brief(name)} occurs twice in {scanner.path}. Rename one.")
        names.add(name)
        scanner.expect(":")
        if scanner.peek() == "[":
            arrays.append(name)
            yield from (row for row in scanner.items(are_rows=name == field) if name == field)
        else:
            scanner.value(is_row=False)
    scanner.expect("}")
    scanner.expect("")
    if field not in arrays:
        raise SchemaError(
            f"records names {brief(field)}, which is not a list in {scanner.path}. {choices(field, arrays[:20])}"
        )


def _refuse_whole_table(row: str, path: str) -> None:
    """A file that holds a single object may hold a whole table in it."""
    try:
        fields: dict[str, Any] = dict(json.loads(row).items())
    except (ValueError, RecursionError, AttributeError):
        return  # The reader of rows says what is wrong.
    kinds = set(map(type, fields.values()))
    wrapped = [name for name, v in fields.items() if isinstance(v, list) and v and isinstance(v[0], dict)]
    if re.search(r"\.(jsonl|ndjson)(\.gz)?$", path.lower()):
        # A line of such a file is a row, unless `to_json` was called without lines=True.
        if kinds != {dict} or len(fields) < 2 or len({tuple(value) for value in fields.values()}) > 1:
            return
    elif not wrapped and not (kinds and kinds <= {dict, list}):
        return
    remedy = (
        f"For a row for each item of {brief(wrapped[0])}, {give(f'records={brief(wrapped[0])}')}."
        if wrapped
        else 'Write one object for each row, as a data frame\'s to_json(orient="records", lines=True) does.'
    )
    raise SchemaError(
        f"{path} holds one JSON object, which looks like a whole table. {remedy} "
        f"If the object is one row, {give('records=False')}."
    )


class _JsonText:
    """Walks through JSON that is too large to hold, one value at a time."""

    def __init__(self, text: TextFile) -> None:
        self.path = text.path
        self._file = text.rewound()
        self._flat = text.options.flat_columns()
        self._text = ""
        self._at = 0
        self._line = 1

    def ahead(self, size: int) -> str:
        if len(self._text) - self._at < size:
            self._read(READ_AHEAD)
        return self._text[self._at : self._at + size]

    def peek(self) -> str:
        """The next character that is no space or comma; empty at the end."""
        while (gap := _GAP.match(self._text, self._at)) is not None:
            self._advance(gap.end())
            if self._at < len(self._text) or not self._read(READ_AHEAD):
                break
        return self._text[self._at : self._at + 1]

    def expect(self, character: str) -> None:
        if (found := self.peek()) != character:
            raise self._malformed(
                f"{brief(found) if found else 'its end'} stands where {brief(character) if character else 'its end'} "
                "belongs"
            )
        self._advance(self._at + len(character))

    def items(self, are_rows: bool = True) -> RowTexts:
        self.expect("[")
        while self.peek() not in ("]", ""):
            yield self.value(are_rows)
        self.expect("]")

    def value(self, is_row: bool = True) -> tuple[int, str]:
        """The next value's line and text. Only rows are held to the limits on nesting and fields."""
        try:
            end = self._end_of_value()
            whole = end < len(self._text) - _TOKEN_LENGTH
        except json.JSONDecodeError:
            whole = False
        if not whole:
            self._read_rest_of_value()
            if is_row and len(self._text) > 2 * READ_AHEAD:
                limits.check_long_json(self._text, self.path, self._flat)
            try:
                end = self._end_of_value()
            except json.JSONDecodeError as error:
                self._advance(error.pos)
                raise self._malformed(error.msg) from None
        row = self._line, self._text[self._at : end]
        self._advance(end)
        return row

    def _end_of_value(self) -> int:
        try:
            return _SKIPPING.raw_decode(self._text, self._at)[1]
        except RecursionError:
            raise limits.too_deep(self._place()) from None

    def _read_rest_of_value(self) -> None:
        """Only brackets and quotes are looked at, since parsing a value that is past the limit could exhaust memory."""
        pieces = [self._text[self._at :]]
        size = 0
        depth = 0
        in_string = False
        escape = b""
        while pieces[-1]:
            plain = pieces[-1].encode(errors="replace")
            size += len(plain)
            plain = (escape + plain).replace(b"\\\\", b"").replace(b'\\"', b"")
            escape = b"\\" if plain.endswith(b"\\") else b""
            if len(steps := np.frombuffer(plain.translate(_STEPS, _NO_MARKS), np.int8)):
                quotes = steps == 0
                quoted = (np.logical_xor.accumulate(quotes) if quotes.any() else quotes) ^ in_string
                depths = (steps * ~quoted).cumsum(dtype=np.int32)
                if ((depths <= -depth) & ~quoted).any():
                    break
                depth += int(depths[-1])
                in_string = bool(quoted[-1])
            if size > limits.LONGEST_ROW:
                raise limits.too_long(self._place())
            pieces.append(self._file.read(READ_AHEAD))
        self._text = "".join(pieces)
        self._at = 0

    def _read(self, size: int) -> bool:
        if more := self._file.read(size):
            self._text = self._text[self._at :] + more
            self._at = 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _place(self) -> str:
        return f"Line {self._line:,} of {self.path}"

    def _malformed(self, problem: str) -> SchemaError:
        return SchemaError(f"{self._place()} is not valid JSON ({problem}). Correct it.")
