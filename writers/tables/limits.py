"""The limits of text files. Below them, time and memory grow in proportion to the text."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np

from featcache.format.errors import SchemaError, brief

LONGEST_ROW = 1 << 26
"""In bytes of UTF-8."""
MOST_DEPTH = 32
MOST_FIELDS = 10_000
"""Of a file, at all depths together."""
FREE_CELLS = 1_000_000
MOST_CELLS_FOR_A_VALUE = 200
"""A table has a cell for every field in every row. Beyond `FREE_CELLS`, one cell in so many must be filled."""
LONG_JSON = 1 << 19
"""A JSON value of more characters than this is checked before all of it is parsed."""
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
_UP_TO_LAST_COMMA = re.compile(rf'(?:(?:[^",]++|{_STRING.pattern})*+,)*+')
_Path = tuple[str | None, ...]
"""The names that lead to a nested value. None stands for the items of a list."""


class PastLimit(SchemaError):
    """The text is past a limit, so it is not worth reading it again in another way."""


def size_of(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def too_long(place: str) -> PastLimit:
    return PastLimit(
        f"{place} starts a row of over {LONGEST_ROW:,} bytes, which is the limit. Store the table as Parquet."
    )


def too_deep(place: str) -> PastLimit:
    return PastLimit(f"{place} is nested more than {MOST_DEPTH} deep, which is past the limit. Flatten it.")


def give_text_type(column: str) -> str:
    """The words in which a message says that a column can be read as text."""
    declared = f"{{{brief(column)}: str}}"
    return f"give types={declared} to fc.read_table, or columns={declared} to fc.convert (--columns)"


def check_depth(value: Any, place: str) -> None:
    level = [value]
    for _ in range(MOST_DEPTH):
        inner = (each.values() if type(each) is dict else each for each in level if type(each) in (dict, list))
        level = list(itertools.chain.from_iterable(inner))
    if any(type(each) in (dict, list) for each in level):
        raise too_deep(place)


def check_long_json(text: str, place: str, flat: Collection[str]) -> None:
    """Check beginnings of one JSON value, up to a quarter of it. Parsing all could take seconds and gigabytes.

    `flat` is as in `Nesting`. JSON that is not valid passes, and is left to the parser of the whole value.
    """
    size = LONG_JSON
    while size < len(text):
        beginning = None
        with contextlib.suppress(ValueError, RecursionError):
            beginning = json.loads(_closed(text[: size // 4]))
        Nesting(flat=flat).add([beginning], place)
        size *= 4


def _closed(beginning: str) -> str:
    """The beginning of a JSON value up to its last comma, and then the brackets that close it."""
    whole = _UP_TO_LAST_COMMA.match(beginning, 0, beginning.rfind(",") + 1)
    kept = whole[0][:-1] if whole else ""
    brackets = np.frombuffer(re.sub(r"[^][{}]+", "", _STRING.sub("", kept)).encode(), np.uint8)
    opens = np.isin(brackets, list(b"[{"))
    depths = np.where(opens, 1, -1).cumsum()
    unclosed = brackets[opens & (depths == np.minimum.accumulate(depths[::-1])[::-1])]
    return kept + bytes(unclosed[::-1]).decode().replace("[", "]").replace("{", "}")


class Nesting:
    """Counts the depth and the distinct fields of plain values, before Arrow builds a column for each field.

    The values are whole rows, or else those of `column`. Fields of a row whose names, in lower case, are in `flat`
    are read as text or as maps, so what lies inside them does not count.
    """

    def __init__(self, column: str | None = None, flat: Collection[str] = ()) -> None:
        self._column = column
        self._flat = flat
        self._names = defaultdict[_Path, set[str]](set)
        self._objects = Counter[_Path]()
        self._fields = 0
        self._filled = 0

    def add(self, values: list[Any], place: str) -> None:
        """Raises `PastLimit`. Costs one pass over all that `values` hold, and one over the objects' paths."""
        self._add(values, (), len(values), place)
        rows = self._objects[()]
        cells = sum(max(rows, self._objects[path]) * len(names) for path, names in self._names.items())
        if cells > FREE_CELLS + MOST_CELLS_FOR_A_VALUE * self._filled:
            sparse = f"fewer than 1 in {MOST_CELLS_FOR_A_VALUE} of them in a row"
            raise self._too_wide(place, f"has {self._fields:,} distinct fields, and {sparse}")

    def _add(self, values: list[Any], path: _Path, objects: int, place: str) -> None:
        """`objects` is how many values Arrow will hold at `path`, counting the null ones."""
        classes = set(map(type, values))
        if classes.isdisjoint((dict, list)):
            return
        if len(path) >= MOST_DEPTH:
            raise self._past_limit(place, f"is nested more than {MOST_DEPTH} deep", path[0])
        if dict in classes:
            inner = defaultdict[str, list[Any]](list)
            for value in values:
                if type(value) is dict and len(inner) <= MOST_FIELDS:
                    for name, item in itertools.islice(value.items(), MOST_FIELDS + 1):
                        inner[name].append(item)
            self._fields += len(inner.keys() - self._names[path])
            self._names[path].update(inner)
            self._objects[path] += objects
            self._filled += sum(map(len, inner.values()))
            if self._fields > MOST_FIELDS:
                raise self._too_wide(place, f"has more than {MOST_FIELDS:,} distinct fields")
            for name, items in inner.items():
                if path or not self._flat or name.lower() not in self._flat:
                    self._add(items, (*path, name), objects, place)
        if list in classes:
            items = list(itertools.chain.from_iterable(value for value in values if type(value) is list))
            self._add(items, (*path, None), len(items), place)

    def _too_wide(self, place: str, problem: str) -> PastLimit:
        widths = Counter[str | None]()
        for path, names in self._names.items():
            widths[path[0] if path else None] += len(names)
        return self._past_limit(place, problem, widths.most_common(1)[0][0])

    def _past_limit(self, place: str, problem: str, field: str | None) -> PastLimit:
        """`field` is the outermost one at fault, or None if the rows themselves have too many."""
        if (column := self._column or field) is None:
            return PastLimit(f"{place} {problem}, which is past the limit. Give all rows the same few fields.")
        return PastLimit(
            f"Column {brief(column)} of {place} {problem}, which is past the limit. To keep it as JSON text, "
            f"{give_text_type(column)}. If it holds rows, write one object on each line."
        )
