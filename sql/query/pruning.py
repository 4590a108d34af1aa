"""Ruling out files and row groups from the least and greatest values of their columns.

Pruning only saves reading. A condition that is not understood here rules nothing out, and DuckDB judges every row
that is read.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from featcache.format.parquet.data_file import DataFile
from featcache.format.parquet.file_reader import FileReader
from featcache.sql.query.syntax import Node

Range = tuple[Any, Any] | None
"""A column's least and greatest value. None if they are unknown, and (None, None) if every value is null."""
RangeOfColumn = Callable[[str], Range]
MIRRORED = {"EQUAL": "EQUAL", "NOTEQUAL": "NOTEQUAL", "LESSTHAN": "GREATERTHAN", "GREATERTHAN": "LESSTHAN"}
MIRRORED |= {"LESSTHANOREQUALTO": "GREATERTHANOREQUALTO", "GREATERTHANOREQUALTO": "LESSTHANOREQUALTO"}
ROUNDING = 1e-6
"""DuckDB may round a constant to a column's float32 before it compares them."""


class Filter:
    def __init__(self, where: Node | None, params: Mapping[str, Any], columns: pa.Schema) -> None:
        self._where = where
        self._columns = {field.name.lower(): field for field in columns}
        self._params = {name.lower(): value for name, value in params.items()}

    def admits(self, file: DataFile) -> bool:
        """Whether a row of the file may match, by its manifest."""

        def ranges(name: str) -> Range:
            found = [file.partition[name]] * 2 if name in file.partition else file.ranges.get(name)
            return (found[0], found[1]) if isinstance(found, list) and len(found) == 2 else None

        return self._where is None or self._may(self._where, ranges)

    def groups(self, reader: FileReader) -> Iterator[int]:
        """The row groups in which a row may match, by the file's footer."""
        for group in range(len(reader.file.groups)):

            def ranges(name: str, group: int = group) -> Range:
                # Parquet's statistics leave NaN out. Only a range in the manifest shows that a column has no NaN.
                floating = pa.types.is_floating(self._columns[name.lower()].type)
                return None if floating and name not in reader.file.ranges else reader.statistics(group, name)

            if self._where is None or self._may(self._where, ranges):
                yield group

    def _may(self, node: Node, ranges: RangeOfColumn) -> bool:
        kind = node["type"].removeprefix("COMPARE_")
        if kind in ("CONJUNCTION_AND", "CONJUNCTION_OR"):
            return (all if kind == "CONJUNCTION_AND" else any)(self._may(n, ranges) for n in node["children"])
        if kind in MIRRORED:
            left, right = node["left"], node["right"]
            return self._compare(left, kind, right, ranges) and self._compare(
                right, MIRRORED[kind], left, ranges
            )
        if kind == "BETWEEN" and self._alike([node["lower"], node["upper"]]):
            above = self._compare(node["input"], "GREATERTHANOREQUALTO", node["lower"], ranges)
            return above and self._compare(node["input"], "LESSTHANOREQUALTO", node["upper"], ranges)
        if kind == "IN" and self._alike(node["children"][1:]):
            column, *values = node["children"]
            return any(self._compare(column, "EQUAL", value, ranges) for value in values)
        return True

    def _alike(self, constants: list[Node]) -> bool:
        """Whether the constants of a BETWEEN or an IN have one type.

        Otherwise DuckDB casts them all, and the column too.
        """
        return len({type(self._constant(node)) for node in constants}) == 1

    def _compare(self, column: Node, kind: str, constant: Node, ranges: RangeOfColumn) -> bool:
        """Whether the comparison may hold for some value in the column's range."""
        names = column.get("column_names", [])
        value = self._constant(constant)
        field = self._columns.get(names[0].lower()) if len(names) == 1 else None
        if field is None or type(value) not in _comparable(field.type) or (found := ranges(field.name)) is None:
            return True
        least, greatest = found
        if least is None or {type(least), type(greatest)} - set(_comparable(field.type)):
            return least is not None
        low = high = value
        if isinstance(value, float) or pa.types.is_floating(field.type):
            if not (abs(value) < 1e38 and math.isfinite(value)):
                return True
            margin = abs(value) * ROUNDING + 1e-37
            low, high = value - margin, value + margin
        outcomes = {
            "EQUAL": least <= high and low <= greatest,
            "NOTEQUAL": not least == greatest == low == high,
            "LESSTHAN": least < high,
            "LESSTHANOREQUALTO": least <= high,
            "GREATERTHAN": greatest > low,
            "GREATERTHANOREQUALTO": greatest >= low,
        }
        return bool(outcomes[kind])

    def _constant(self, node: Node) -> Any:
        if node["class"] == "PARAMETER":
            return self._params.get(node["identifier"].lower())
        literal = node.get("literal", {})
        readers: dict[str, Callable[[str], Any]] = {"INTEGER": int, "NUMERIC": float, "STRING": str}
        readers["BOOLEAN"] = lambda text: text.lower() == "true"
        try:
            return readers[literal["kind"]](literal.get("text", ""))
        except (KeyError, ValueError):
            return None


def _comparable(kind: pa.DataType) -> tuple[type, ...]:
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return int, float
    return (str,) if kind == pa.string() else (bool,) if kind == pa.bool_() else ()
