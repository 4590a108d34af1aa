"""The separator and the header of a CSV file: as given, or found from its first lines."""

from __future__ import annotations

import contextlib
import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice

from featcache.format.errors import SchemaError, brief
from featcache.writers.tables.limits import MOST_FIELDS, PastLimit
from featcache.writers.tables.text_file import TextFile, give

FORMULA = r"'*(?:\s*[-=+@]|[\t\r\n])"
"""The start of text that a spreadsheet would run. Our CSV puts such text in quotes, after an apostrophe."""
_GUARDED = re.compile(rf"""(?<![^,\r\n])"(?:'(?={FORMULA}))?((?:[^"]++|"")*+")""")
_SEPARATORS = ",;\t|"
_HEAD = 1 << 18
_ROWS = 100
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_WORD = re.compile(r"(?i)(?!(na|n/a|nan|null|none|inf)$)[^\W\d]")
_YEAR = re.compile(r"(19|20)\d\d")
_VALUE = re.compile(r"(?i)true|false|\w+://.*|.*\.(jpe?g|png|wav|flac|mp[34]|npy)|(\S+ +){3}.+")
"""A truth value, a URL, a file name or a sentence."""
_NO_HEADER = f"If the file has no header, {give('header=False or a list of names')}."
_COMMENTS = give('comment="#"')
_Rows = list[tuple[int, int, list[str]]]


@dataclass(frozen=True, slots=True)
class Dialect:
    separator: str
    quote: str  # Empty if quotes are text.
    names: tuple[str, ...]  # Empty for a column that the header does not name.
    header: str  # What messages call the source of the names.
    skip: int  # Lines above the first row.
    spaced: bool  # Whether a space follows every separator.
    quoted_header: bool
    comment: str  # The sign that starts a line which is no row, or empty.

    @property
    def bare(self) -> bool:
        """Whether files like this are often written with no quoting at all."""
        return self.separator in "\t|" and not self.quoted_header

    @property
    def quoted(self) -> str:
        """The pattern of a value in quotes."""
        return (
            f"{self.quote}(?:[^{self.quote}]++|{self.quote}{self.quote})*+{self.quote}"
            if self.quote
            else "(?!)"
        )

    @property
    def comment_line(self) -> str:
        """The pattern of a comment."""
        return rf"(?<![^\r\n]){re.escape(self.comment)}[^\r\n]*+"

    def plain(self, rows: str) -> str:
        """Whole rows without comments, spaces after separators, or the apostrophes that hide formulas."""
        separator = re.escape(self.separator)
        in_quotes = rf"((?<![^{separator} \r\n]){self.quoted})"
        if self.comment:
            rows = re.sub(f"{in_quotes}|{self.comment_line}", r"\1", rows)
        if self.spaced:
            rows = re.sub(f"{in_quotes}|(?<={separator}) +", r"\1", rows)
        return _unguarded(rows, self.quote)


def _unguarded(text: str, quote: str) -> str:
    return _GUARDED.sub(r'"\1', text) if quote == '"' and "\"'" in text else text


def find_dialect(text: TextFile, quote: str) -> Dialect:
    """The dialect of a file whose quote is `quote`. A line that holds a declared column's name is the header."""
    path = text.path
    header = text.options.header
    declared = {name.lower() for name in text.types}
    head = text.rewound().read(_HEAD) + text.file.readline(_HEAD)
    lines = io.StringIO(_unguarded(head.removeprefix("\ufeff"), quote), newline="").readlines()
    if comment := text.options.comment or "":
        lines = ["\n" if line.startswith(comment) else line for line in lines]
    separators = "\t,;|" if path.lower().removesuffix(".gz").endswith((".tsv", ".tab")) else _SEPARATORS
    if lines and (hint := re.fullmatch(r'"?sep=([\t -~])"?[,;\t]*\s*', lines[0], re.IGNORECASE)):
        separators = hint[1]
        lines[0] = "\n"
    parses = {separator: _rows(lines, separator, quote) for separator in text.options.delimiter or separators}
    separator = max(parses, key=lambda s: _score(parses[s], declared))
    rows = parses[separator] or _unparsed_first_row(text, lines)
    headed = header is None or header is True
    first, last, cells = rows[_header(rows, lines, path, declared) if headed else 0]
    separator = separator if len(cells) > 1 else next(iter(parses))
    names = [cell.strip() for cell in cells]
    line = lines[first - 1]
    where = f"Line {first:,} of {path}"
    if len(cells) > MOST_FIELDS:
        raise PastLimit(
            f"{where} has more than {MOST_FIELDS:,} columns, which is the limit. Store it as Parquet."
        )
    if text.options.comment is None and header is not True and not (headed and _has_declared(names, declared)):
        _doubt_comment(line, headed, where)
    if not headed:
        names = [*header] if isinstance(header, Sequence) else [f"column{n}" for n in range(len(cells))]
    elif header is None and not _has_declared(names, declared):
        if len(names) == 1 and _has_declared(names[0].split(), declared):
            raise SchemaError(f"{where} has no separator: {brief(names[0])}. For spaces, {give('delimiter=')}.")
        _doubt_header(names, [row[2] for row in rows if row[0] > first], where)
    source = f"the header on line {first:,}" if headed else "the header given" if header else f"line {first:,}"
    for name, times in Counter(names).items():
        if name and times > 1:
            raise SchemaError(
                f"{where} has {times} columns named {brief(name)}. Rename all but one. {_NO_HEADER}"
            )
    if not names[0] and all(names[1:]) and "column0" not in names:
        names[0] = "column0"  # The row labels that pandas and R write.
    outside = re.sub(f"{quote}[^{quote}]*{quote}", "x", line) if quote else line
    spaced = outside.count(separator + " ") == outside.count(separator) > 0
    quoted_header = headed and line.startswith('"')
    skip = last if headed else first - 1
    return Dialect(separator, quote, tuple(names), source, skip, spaced, quoted_header, comment)


def _unparsed_first_row(text: TextFile, lines: list[str]) -> _Rows:
    """Stands in for a first row with a value too long for Python's parser. Raises unless the names were given."""
    first = next((n for n, line in enumerate(lines, 1) if line.strip(' \r\n\xa0"' + _SEPARATORS)), 0)
    if not first:
        problem = (
            "is empty" if sum(map(len, lines)) < _HEAD else f"has no value in its first {_HEAD:,} characters"
        )
        raise SchemaError(f"{text.path} {problem}. Its first line must name the columns.")
    # This refuses a line that is past the limit.
    next(islice(text.lines(), first - 1, None))
    if not isinstance(text.options.header, Sequence):
        raise SchemaError(
            f"Line {first:,} of {text.path} has a value that is too long for a column's name. If the file has no "
            f"header, {give('header= with a list of names')}."
        )
    return [(first, first, list(text.options.header))]


def _doubt_comment(line: str, headed: bool, where: str) -> None:
    """Refuses a first line that starts like a comment. A column that is called just # does not."""
    if re.match(r"#[^,;\t|]" if headed else r"#[ #]", line):
        otherwise = "names the columns, give header=True" if headed else 'is a row, give comment=""'
        raise SchemaError(
            f"{where} is {brief(line.strip())}. If it is a comment, {_COMMENTS}, and header= with a list of names "
            f"if no other line names the columns. If it {otherwise}."
        )


def _has_declared(cells: list[str], declared: Collection[str]) -> bool:
    return any(cell.strip().lower() in declared for cell in cells)


def _rows(lines: list[str], separator: str, quote: str) -> _Rows:
    """The first line, last line and cells of the first rows that are not blank."""
    reader = csv.reader(lines, delimiter=separator, quotechar=quote or None, skipinitialspace=separator != " ")
    rows = []
    done = 0
    with contextlib.suppress(csv.Error):  # A cell too long for this parser: the rows above it are enough.
        for cells in islice(reader, 10 * _ROWS):
            if "".join(cells).strip(" \r\n\xa0" + _SEPARATORS):
                rows.append((done + 1, reader.line_num, cells[: MOST_FIELDS + 1]))
            done = reader.line_num
    return rows[:_ROWS]


def _score(rows: _Rows, declared: Collection[str]) -> tuple[bool, float, int]:
    """Best is the separator that uncovers a declared name, then the one that gives rows of one width."""
    named = any(_has_declared(cells, declared) for _, _, cells in rows[:20])
    widths = Counter(len(cells) for _, _, cells in rows if len(cells) > 1)
    width, times = max(widths.items(), key=lambda item: item[::-1], default=(1, 0))
    if rows and len(rows[0][2]) > 1:
        times += len(rows) if widths[len(rows[0][2])] * 2 > times else 0
    return named, times / max(len(rows), 1), width


def _header(rows: _Rows, lines: list[str], path: str, declared: Collection[str]) -> int:
    """Which of `rows` is the header. A line above it is skipped only if that line cannot be the header."""
    filled = [sum(bool(cell.strip()) for cell in cells) for _, _, cells in rows]
    usual = Counter(filled[1:] or filled).most_common(1)[0][0]
    if usual == 1 or filled[0] >= usual or _has_declared(rows[0][2], declared):
        return 0
    for index, (first, _, cells) in enumerate(rows[:20]):
        if filled[index] < usual:
            continue
        comments = all(row[2][0].startswith("#") for row in rows[:index])
        apart = first > rows[index - 1][1] + 1 and max(filled[:index]) == 1
        if _has_declared(cells, declared) or (
            (comments or apart) and not any(_NUMBER.fullmatch(c.strip()) for c in cells)
        ):
            return index
        break
    if filled[0] > 1 or [bool(cell) for cell in rows[0][2]] == [False, True]:
        return 0
    raise SchemaError(
        f"Line {rows[0][0]:,} of {path} is {brief(lines[rows[0][0] - 1].strip())}, but the rows below have "
        f"{usual} values. If it is a title, delete it; if it names the only column, {give('delimiter=')}."
    )


def _doubt_header(names: list[str], rows: list[list[str]], where: str) -> None:
    """Refuses a first line that is like the lines below it, since it would be lost as the header."""
    numbers: list[str] = []
    alike = False
    # A header that is repeated further down gets a message of its own.
    rows = [row for row in rows if len(row) == len(names) and (len(row) == 1 or row != names)]
    for name, *cells in zip(names, *rows, strict=True):
        below = [cell.strip() for cell in cells]
        if _YEAR.fullmatch(name) and not any(map(_YEAR.fullmatch, below)):
            continue
        if _NUMBER.fullmatch(name) and all(map(_NUMBER.fullmatch, below[:1])):
            numbers.append(name)
        like = [cell for cell in below if _signs(cell) == _signs(name) != set() and not _NUMBER.fullmatch(cell)]
        alike |= name in filter(None, below) or 2 * len(like) > len(below)
        alike |= bool(_VALUE.fullmatch(name)) and any(map(_VALUE.fullmatch, below or [name]))
        if _WORD.match(name) and below and all(map(_NUMBER.fullmatch, below)):
            return  # A word above numbers is a name.
    # pandas numbers the columns that have no names.
    counted = len(numbers) > 2 and numbers == list(map(str, range(len(numbers))))
    if (numbers or alike) and not counted:
        raise SchemaError(
            f"{where} looks like a row: {brief(names)}. {_NO_HEADER} If this line names the columns, give header=True."
        )


def _signs(cell: str) -> set[str]:
    """What a file name, an id or a sentence has and a column's name seldom does: digits and punctuation."""
    return {*re.sub(r"\d", "0", re.sub(r"[^\W\d]|[\s_-]", "", cell))}
