"""The separator and the header of a CSV file, found from its first lines."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice

from featcache.format.errors import SchemaError, brief

_SEPARATORS = ",;\t|"
_ROWS = 100
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_Rows = list[tuple[int, int, list[str]]]


@dataclass(frozen=True, slots=True)
class Dialect:
    separator: str
    names: tuple[str, ...]  # Empty for a column that the header does not name.
    header_line: int
    skip: int  # Lines above the first row.
    spaced: bool  # Whether a space follows every separator.


def find_dialect(head: str, path: str, declared: Collection[str]) -> Dialect:
    """The dialect of the file that starts with `head`. A `declared` column name shows where the header is."""
    lines = io.StringIO(head, newline="").readlines()
    separators = "\t,;|" if path.lower().removesuffix(".gz").endswith((".tsv", ".tab")) else _SEPARATORS
    if lines and (hint := re.fullmatch(r'"?sep=([\t -~])"?[,;\t]*\s*', lines[0], re.IGNORECASE)):
        separators, lines[0] = hint[1], "\n"
    parses = {separator: _rows(lines, separator) for separator in separators}
    separator = max(separators, key=lambda s: _score(parses[s], declared))
    rows = parses[separator]
    if not rows:
        raise SchemaError(f"{path} is empty. Its first line must name the columns.")
    first, last, cells = rows[_header(rows, lines, path, declared)]
    if len(cells) == 1:
        separator = separators[0]
    names = [cell.strip() for cell in cells]
    where = f"Line {first:,} of {path}"
    if len(names) == 1 and names[0] not in declared and {*names[0].split()} & {*declared}:
        raise SchemaError(f"{where} has no separator: {brief(names[0])}. Put commas or tabs between columns.")
    if not {*names} & {*declared} and _is_data(names, [row[2] for row in rows if row[0] > first]):
        raise SchemaError(f"{where} holds values, {brief(names)}. Add a first line that names the columns.")
    for name, times in Counter(names).items():
        if name and times > 1:
            raise SchemaError(f"{where} has {times} columns named {brief(name)}. Rename or drop all but one.")
    if not names[0] and all(names[1:]) and "column0" not in names:
        names[0] = "column0"  # The row labels that pandas and R write.
    header = lines[first - 1]
    spaced = header.count(separator + " ") == header.count(separator) > 0
    return Dialect(separator, tuple(names), first, last, spaced)


def _rows(lines: list[str], separator: str) -> _Rows:
    """The first line, last line and cells of the first rows that are not blank."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")
    rows, done = [], 0
    try:
        for cells in islice(reader, 10 * _ROWS):
            if "".join(cells).strip(" \r\n\xa0" + _SEPARATORS):
                rows.append((done + 1, reader.line_num, cells))
            done = reader.line_num
    except csv.Error:
        pass  # A cell too long for this parser: the rows above it are enough.
    return rows[:_ROWS]


def _score(rows: _Rows, declared: Collection[str]) -> tuple[bool, float, int]:
    """Best is the separator that uncovers a declared name, then the one that gives rows of one width."""
    named = any(cell.strip() in declared for _, _, cells in rows[:20] for cell in cells)
    widths = Counter(len(cells) for _, _, cells in rows if len(cells) > 1)
    width, times = max(widths.items(), key=lambda item: item[::-1], default=(1, 0))
    if rows and len(rows[0][2]) > 1:
        times += len(rows) if widths[len(rows[0][2])] * 2 > times else 0
    return named, times / max(len(rows), 1), width


def _header(rows: _Rows, lines: list[str], path: str, declared: Collection[str]) -> int:
    """Which of `rows` is the header. Lines above it are skipped only where they cannot be one themselves."""
    filled = [sum(bool(cell.strip()) for cell in cells) for _, _, cells in rows]
    usual = Counter(filled[1:] or filled).most_common(1)[0][0]
    if usual == 1 or filled[0] >= usual or any(cell.strip() in declared for cell in rows[0][2]):
        return 0
    for index, (first, _, cells) in enumerate(rows[:20]):
        if filled[index] < usual:
            continue
        named = any(cell.strip() in declared for cell in cells)
        comments = all(row[2][0].startswith("#") for row in rows[:index])
        apart = first > rows[index - 1][1] + 1 and max(filled[:index]) == 1
        if named or ((comments or apart) and not any(_NUMBER.fullmatch(cell.strip()) for cell in cells)):
            return index
        break
    if filled[0] > 1 or [bool(cell) for cell in rows[0][2]] == [False, True]:
        return 0
    raise SchemaError(
        f"Line {rows[0][0]:,} of {path} is {brief(lines[rows[0][0] - 1].strip())}, but the rows below have "
        f"{usual} values. If it is a title, delete it; if it names the only column, put the values in quotes."
    )


def _is_data(names: list[str], rows: list[list[str]]) -> bool:
    """Whether a supposed header is a row like those below it: numbers above numbers, not 0, 1, 2, ..."""
    numbers = [(index, name) for index, name in enumerate(names) if _NUMBER.fullmatch(name)]
    if len(numbers) > 1 and [name for _, name in numbers] == [str(n) for n in range(len(numbers))]:
        return False
    return any(all(_NUMBER.fullmatch(row[i].strip()) for row in rows[:1] if i < len(row)) for i, _ in numbers)
