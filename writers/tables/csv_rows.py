"""CSV and TSV files as Arrow batches."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from featcache.format.errors import SchemaError, brief, count
from featcache.format.scalars import sort_of
from featcache.writers.tables import limits
from featcache.writers.tables.casts import spelled
from featcache.writers.tables.cells import CellTypes, parse, unit_among
from featcache.writers.tables.csv_dialect import Dialect, find_dialect
from featcache.writers.tables.limits import give_text_type
from featcache.writers.tables.text_file import TextFile, give

BLOCK = 1 << 22
_TOTAL = re.compile(r"\s*((grand )?totals?|sum):?\s*", re.IGNORECASE)
_BREAK = re.compile(r"\r\n?|\n")
_A_ROW = f"If it is a row like the others, {give('header=True')}."
_AS_TEXT = give('quote=""')


@dataclass(frozen=True, slots=True)
class _Block:
    """Whole rows of a file, and the line on which they start."""

    text: str
    line: int
    path: str
    dialect: Dialect

    def place(self, offset: int) -> str:
        return f"Line {self.line + _breaks(self.text[:offset]):,} of {self.path}"

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """The offset and raw cells of each row that is not blank. Slow: it serves messages only."""
        separator = re.escape(self.dialect.separator)
        start = 0
        cells = []
        for cell in re.finditer(
            rf"({self.dialect.quoted}|[^{separator}\r\n]*+)({separator}|\r\n?|\n)", self.text
        ):
            cells.append(cell[1])
            if cell[2] != self.dialect.separator or len(cells) > limits.MOST_FIELDS:
                if len(cells) > limits.MOST_FIELDS or any(value.strip() not in ("", '""') for value in cells):
                    yield start, cells
                start = cell.end()
                cells = []

    def where(self, name: str, row: int) -> str:
        offset = next((offset for number, (offset, _) in enumerate(self.rows()) if number == row), 0)
        return f"{self.place(offset)}, column {brief(name)},"


def stream_delimited(text: TextFile) -> Iterator[pa.RecordBatch]:
    """One or more batches with one schema. An empty cell is null."""
    quote = text.options.quote
    dialect = _settle_quotes(text) if quote is None else find_dialect(text, quote or "")
    types = spelled(text.types, dialect.names)
    guessing = text.options.header is None
    decimal = text.options.decimal
    evidence = {name: CellTypes() for name in dialect.names if name}
    for number, block in enumerate(_blocks(text, dialect)):
        columns = _cells(block)
        if not number and guessing and (name := unit_among(columns, types)):
            raise SchemaError(
                f"{block.where(name, 0)} holds {brief(columns[name][0].as_py())} above numbers, like a line of "
                f"units. Delete that line. {_A_ROW}"
            )
        for name, cells in columns.items():
            if name not in types or sort_of(types[name]) == "number":
                evidence[name].add(cells, name in types, functools.partial(block.where, name))
    found = {
        name: types.get(name) or seen.type(name, dialect.separator, decimal) for name, seen in evidence.items()
    }
    numbers = {name: evidence[name] for name in found if sort_of(found[name]) == "number"}
    if decimal is None:
        commas = _decimal_commas(numbers, dialect.separator)
    else:
        commas = set(numbers) if decimal == "," else set()
    sums = dict.fromkeys(numbers, 0.0) if guessing else {}
    for block in _blocks(text, dialect):
        batch = pa.record_batch(
            {
                name: parse(cells, found[name], functools.partial(block.where, name), name in commas)
                for name, cells in _cells(block).items()
            }
        )
        for name in sums:
            sums[name] += pc.sum(batch[name].cast(pa.float64(), safe=False), min_count=0).as_py()
        _refuse_total(batch, sums, block)
        yield batch


def _settle_quotes(text: TextFile) -> Dialect:
    """Double quotes enclose values, unless they can only be text. A file in which they can be either is refused."""
    try:
        dialect = find_dialect(text, '"')
        may_be_text = not dialect.quoted_header and _lines_are_rows(text, dialect)
        doubt = _doubtful_value(text, dialect) if may_be_text or dialect.bare else ""
    except limits.PastLimit:
        raise
    except SchemaError:
        with contextlib.suppress(SchemaError):
            if (plain := find_dialect(text, "")).bare:
                return plain
        raise
    if may_be_text and doubt:
        raise SchemaError(
            f"{doubt}, and its quotes may be text or enclose a value. To settle that, {_AS_TEXT} for text, "
            """or quote='"'."""
        )
    return dialect


def _lines_are_rows(text: TextFile, dialect: Dialect) -> bool:
    """Whether every line would be a whole row if quotes were text."""
    below = itertools.islice(text.lines(), dialect.skip, None)
    lines = (line for line in below if line.strip() and line[0] != dialect.comment)
    return all(line.count(dialect.separator) == len(dialect.names) - 1 for line in lines)


def _doubtful_value(text: TextFile, dialect: Dialect) -> str:
    """The place and text of a value whose quotes may be text, or nothing. Raises if the quotes do not pair up."""
    cell = re.compile(rf'"(?<![^{re.escape(dialect.separator)}\r\n]")(?:[^"]++|"")*+"')
    joining = ""
    needless = ""
    escaped = False
    for block in _blocks(text, dialect):
        for value in cell.finditer(block.text):
            escaped |= '"' in value[0][1:-1]
            if not joining and (dialect.separator in value[0] or _BREAK.search(value[0])):
                joining = f"{block.place(value.start())} has {brief(value[0], 40)}"
            needless = needless or f"{block.place(value.start())} has {brief(value[0], 40)}"
    # If no value needs its quotes, a program that quotes all values would have quoted the header too.
    return joining or (needless if dialect.bare and not escaped else "")


def _refuse_total(batch: pa.RecordBatch, sums: dict[str, float], block: _Block) -> None:
    """A spreadsheet's row of totals would pass for one more row. `sums` include the batch's last row."""
    if not len(batch) or not pa.types.is_string(batch.schema.types[0]):
        return
    if _TOTAL.fullmatch(batch[0][-1].as_py() or ""):
        for name, total in sums.items():
            if total and math.isclose(2 * float(batch[name][-1].as_py() or 0), total, rel_tol=1e-6):
                raise SchemaError(
                    f"{block.where(name, len(batch) - 1)} holds the total of the rows above. Delete that line. {_A_ROW}"
                )


def _decimal_commas(numbers: dict[str, CellTypes], separator: str) -> set[str]:
    """The columns written with a decimal comma. Refuses 1,234 or 1.234 where it could be either number."""
    marks = {mark for seen in numbers.values() for mark in seen.decimal}
    for name, seen in numbers.items():
        for mark, cell in seen.doubtful.items():
            settled = marks == {mark} or (mark == "." and marks != {","} and separator != ";")
            if mark not in seen.decimal and not settled:
                raise SchemaError(
                    f"{cell}, in which {mark!r} may mark decimals or thousands. Remove thousands separators. "
                    f"For decimals, {give(f'decimal={mark!r}')}. For text, {give_text_type(name)}."
                )
    return {
        name
        for name, seen in numbers.items()
        if "." not in seen.decimal and ("," in seen.decimal or "," in seen.doubtful)
    }


def _breaks(text: str) -> int:
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


class _RowFinder:
    """Finds where the rows of a dialect end. Its patterns never go back, so they take linear time."""

    def __init__(self, dialect: Dialect) -> None:
        separator = re.escape(dialect.separator)
        self._quote = quote = dialect.quote
        inside = rf"(?<=[^{separator}\r\n])" + (rf"(?<![{separator}] )" if dialect.spaced else "")
        piece = rf"[^{quote}\r\n]++|{inside}{quote or dialect.quoted}|{dialect.quoted}(?=[{separator}\r\n])"
        if dialect.comment:
            piece = f"{dialect.comment_line}|{piece}"
        cell = rf" ?{dialect.quoted}|(?! ?{quote or dialect.quoted})[^{separator}\r\n]*+"
        self._pieces = re.compile(f"(?:{piece})*+")
        self._rows = re.compile(rf"(?:(?:{piece})*+[\r\n])*+")
        self.quoted = re.compile(dialect.quoted)
        self.too_wide = re.compile(rf"(?:(?>{cell}){separator}){{{limits.MOST_FIELDS}}}")

    def end_of_rows(self, text: str) -> int:
        return _end(self._rows, text, 0) if self._quote and self._quote in text else _end_of_lines(text)

    def end_of_cells(self, text: str, start: int) -> int:
        """Where the row that begins at `start` has a quote that does not close properly, or else where it ends."""
        return _end(self._pieces, text, start)


def _blocks(source: TextFile, dialect: Dialect) -> Iterator[_Block]:
    """At least one block. Quotes are checked here: pyarrow lets a stray one swallow the rows after it."""

    def place(offset: int) -> str:
        return _Block(text, line, source.path, dialect).place(offset)

    finder = _RowFinder(dialect)
    file = source.rewound()
    for _ in itertools.islice(source.lines(), dialect.skip):
        pass
    line = dialect.skip + 1
    text = ""
    size = 0
    last = False
    while not last:
        # A value in quotes that spans blocks is matched again each time, so the blocks double.
        more = file.read(max(BLOCK, min(len(text), limits.LONGEST_ROW - size)))
        last = len(more) < BLOCK
        more += file.readline(BLOCK)
        text += more
        size += limits.size_of(more)
        if not last and (begun := more[_end_of_lines(more) :]):
            # pyarrow would take seconds to refuse a row of millions of values.
            if finder.too_wide.match(text, start := finder.end_of_rows(text)):
                raise limits.PastLimit(
                    f"{place(start)} has more than {limits.MOST_FIELDS:,} values, which is the limit. Correct it."
                )
            rest = source.rest_of_line(line + _breaks(text), limits.size_of(begun))
            text += rest
            size += limits.size_of(rest)
        if last:
            text = text.removesuffix("\x1a") + "\n"
        end = finder.end_of_rows(text)
        if end:
            size = limits.size_of(text[end:])
        if size > limits.LONGEST_ROW:
            # This is no `PastLimit`, since the file may be sound with its quotes read as text.
            raise SchemaError(f"{limits.too_long(place(end))} If a quote there is just text, {_AS_TEXT}.")
        stop = finder.end_of_cells(text, end)
        if stop < len(text) and (last or finder.quoted.match(text, stop)):
            raise SchemaError(
                f"{place(stop)} has a quote that does not close at the end of its value: "
                f"{brief(_BREAK.split(text[stop : stop + 80])[0])}. "
                f"If quotes are just text, {_AS_TEXT}. Otherwise write each quote inside a value twice."
            )
        if whole := dialect.plain(text[:end]):
            yield _Block(whole, line, source.path, dialect)
        line += _breaks(whole)
        text = text[end:]


def _end_of_lines(text: str) -> int:
    return max(text.rfind("\n"), text.rfind("\r")) + 1


def _end(pattern: re.Pattern[str], text: str, start: int) -> int:
    return match.end() if (match := pattern.match(text, start)) else start


def _cells(block: _Block) -> dict[str, pa.Array]:
    """The named columns of a block, as text, without its blank rows."""
    names = block.dialect.names
    separator = block.dialect.separator
    numbers = [str(number) for number in range(len(names))]
    data = block.text.encode()

    def skip_blank(row: Any) -> str:
        return "error" if row.text.replace(separator, "").replace('""', "").strip() else "skip"

    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=numbers, use_threads=False, block_size=len(data) + 1),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                quote_char=block.dialect.quote or False,
                newlines_in_values=True,
                invalid_row_handler=skip_blank,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(numbers, pa.string()), null_values=[""], strings_can_be_null=True
            ),
        )
    except pa.ArrowInvalid as error:
        for offset, cells in block.rows():
            if len(cells) != len(names):
                values = count(len(cells), "value") + (" or more" if len(cells) > limits.MOST_FIELDS else "")
                raise SchemaError(
                    f"{block.place(offset)} has {values}, {brief(separator.join(cells))}, "
                    f"but {block.dialect.header} has {len(names)}. Give each row one value for each column, put "
                    f"quotes round values that hold {separator!r}, and delete titles and notes. If the file was "
                    f"misread, {give('delimiter=, quote= or comment=')}."
                ) from None
        raise SchemaError(f"{block.path} is not a CSV file ({brief(str(error), 160)}).") from None
    columns = [column.combine_chunks() for column in table.columns]
    filled = [pc.not_equal(pc.utf8_trim_whitespace(column), "").fill_null(False) for column in columns]
    keep = functools.reduce(pc.or_, filled)
    if not pc.all(keep, min_count=0).as_py():
        columns, filled = ([array.filter(keep) for array in arrays] for arrays in (columns, filled))
    for number, name in enumerate(names):
        if not name and (row := pc.index(filled[number], True).as_py()) >= 0:
            raise SchemaError(
                f"{block.where(f'#{number + 1}', row)} holds {brief(columns[number][row].as_py())}, but "
                f"{block.dialect.header} has no name for that column. Name it, or delete the line if it is a title."
            )
    named = {name: column for name, column in zip(names, columns, strict=True) if name}
    if len(named) > 1:
        repeats = functools.reduce(pc.and_, [pc.ends_with(column, name) for name, column in named.items()])
        for row in pc.indices_nonzero(repeats).to_pylist():
            if all(column[row].as_py().lstrip("\ufeff ") == name for name, column in named.items()):
                raise SchemaError(
                    f"{block.where(next(iter(named)), row)} repeats the header. Delete that line. If it is a row, "
                    f"{give('header=False')}."
                )
    return named
