"""An open text file, with what the user has said about how it is written."""

from __future__ import annotations

import itertools
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TextIO

import pyarrow as pa

from featcache.format.errors import SchemaError, brief
from featcache.format.scalars import sort_of
from featcache.writers.tables import limits
from featcache.writers.tables.casts import Types

PIECE = 1 << 20


@dataclass(frozen=True, slots=True)
class TextOptions:
    """The options of `fc.read_table`. An option that is None is found from the file."""

    delimiter: str | None = None
    quote: str | Literal[False] | None = None
    header: bool | Sequence[str] | None = None
    encoding: str | None = None
    decimal: str | None = None
    comment: str | None = None
    records: str | Literal[False] | None = None
    types: Types = field(default_factory=dict)

    def __post_init__(self) -> None:
        def refuse(name: str, wanted: str) -> SchemaError:
            return SchemaError(f"{name} cannot be {brief(getattr(self, name))}. Give {wanted}.")

        if self.delimiter not in [None, *{*string.punctuation, *" \t\x01\x1f"} - {self.quote or '"'}]:
            raise refuse("delimiter", 'the one sign that stands between columns, such as ";" or "\\t"')
        if self.quote not in (None, False, "", '"', "'"):
            raise refuse("quote", """'"' or "'", or "" if quotes are just text""")
        names = isinstance(self.header, list | tuple) and {type(name) for name in self.header} == {str}
        if not names and not isinstance(self.header, bool | None):
            raise refuse("header", "True, False, or a list of names for a file that has none")
        try:
            "".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, TypeError):
            raise refuse("encoding", 'the encoding of the text, such as "utf-8" or "cp1251"') from None
        if self.decimal not in (None, ".", ","):
            raise refuse("decimal", '"." or ","')
        if self.comment not in [None, "", *{*string.punctuation} - {'"', "'", self.delimiter}]:
            raise refuse("comment", 'the one sign that starts a comment line, such as "#", or "" for none')
        if not isinstance(self.records, str | None) and self.records is not False:
            raise refuse("records", "the field that holds the list of rows, or False if the object is one row")

    def flat_columns(self) -> set[str]:
        """The columns that are declared as text or as maps, in lower case. Any JSON may lie inside them."""
        return {n.lower() for n, type in self.types.items() if sort_of(type) == "text" or pa.types.is_map(type)}


@dataclass(frozen=True, slots=True)
class TextFile:
    file: TextIO
    path: str
    types: Types
    """The types in the options, and those that a cache declares."""
    options: TextOptions
    notes: list[str]
    """Where the reader says what it has guessed."""

    def rewound(self) -> TextIO:
        self.file.seek(0)
        return self.file

    def lines(self) -> Iterator[str]:
        """All lines from the start. A line that is past the limit is refused before the rest of it is read."""
        file = self.rewound()
        for number in itertools.count(1):
            line = file.readline(PIECE)
            if not line:
                return
            if len(line) == PIECE and line[-1] not in "\r\n":
                line += self.rest_of_line(number, limits.size_of(line))
            yield line

    def rest_of_line(self, number: int, size: int) -> str:
        """Read to the end of the line `number`, of which `size` bytes have been read."""
        pieces = []
        while piece := self.file.readline(PIECE):
            size += limits.size_of(piece)
            if size > limits.LONGEST_ROW:
                raise limits.too_long(f"Line {number:,} of {self.path}")
            pieces.append(piece)
            if piece[-1] in "\r\n":
                break
        return "".join(pieces)


def give(option: str) -> str:
    """The words in which a message names an option. Work lists and side tables take no options themselves."""
    return f"give {option} to fc.read_table or fc.convert (--{option.partition('=')[0]} to featcache import)"
