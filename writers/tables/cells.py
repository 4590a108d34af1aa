"""Text cells as typed values: what a column may safely be taken for, and parsing it as that."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import SchemaError, brief
from featcache.format.scalars import sort_of
from featcache.writers.tables.casts import REFUSALS, first_failure
from featcache.writers.tables.limits import give_text_type
from featcache.writers.tables.text_file import give

_COMMAS = give('decimal=","')
_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None", "\\N"]
# No leading zero or plus sign, and no whole number that a float would round: those are identifiers.
_REAL = r"-?(0|[1-9]\d{0,14})|-?((0|[1-9]\d*)?POINT\d+|(0|[1-9]\d*)POINT)([eE][-+]?\d+)?|-?\d[eE][-+]\d+"
_SPECIAL = r"(?i:[-+]?(nan|inf|infinity))"
# Numbers as a spreadsheet displays them. Left as text, they would be sorted and compared as text.
_DISPLAYED = (
    r"-?[1-9]\d{0,2}((,\d{3})+(\.\d+)?|(\.\d{3})+,\d+|([\x{a0}\x{202f}']\d{3})+([.,]\d+)?)"
    r"|\x{2212}[\d.,]+|\(\d+[.,]\d+\)|\d+[.,]\d+-|[\x{ff0e}\x{ff10}-\x{ff19}]+|#(DIV/0|VALUE|REF|NUM)!"
)
_FORMS = {
    "bool": r"(?i:true|false)",
    "int": r"0|-?[1-9]\d{0,18}",
    "point": _REAL.replace("POINT", r"\.") + "|" + _SPECIAL,
    "comma": _REAL.replace("POINT", ",") + "|" + _SPECIAL,
    "displayed": r"-?\d+([.,]\d+)?|" + _DISPLAYED,
}
_TYPES = {"bool": pa.bool_(), "int": pa.int64(), "point": pa.float64(), "comma": pa.float64()}


def _matches(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def _values(cells: pa.Array) -> pa.Array:
    """Cells without their padding, and null where they say that a value is missing."""
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(cells, pa.array(_MISSING)), None, cells)


def _first(cells: pa.Array, chosen: pa.Array, where: Callable[[int], str]) -> str:
    """The start of a message about the first chosen cell, or nothing."""
    row = pc.index(chosen, True).as_py()
    return f"{where(row)} holds {brief(cells[row].as_py())}" if row >= 0 else ""


@dataclass(slots=True)
class CellTypes:
    """What the cells seen so far say about one column."""

    forms: list[str] = field(default_factory=lambda: list(_FORMS))
    """The forms that every cell fits."""
    has_value: bool = False
    decimal: set[str] = field(default_factory=set)
    """The marks, "." or ",", that some cell shows to be decimal."""
    doubtful: dict[str, str] = field(default_factory=dict)
    """For each mark, the place and text of the first cell like 1,234, in which it may as well separate thousands."""
    displayed: str = ""
    """The place and text of the first number that is written as a spreadsheet displays it."""
    with_comma: str = ""
    """The place and text of the first cell like 1,5."""
    comma_digits: set[int] = field(default_factory=set)
    """How many digits follow the comma in such cells."""
    trailing_zero: bool = False
    """Whether such a cell ends in a zero."""

    def add(self, cells: pa.Array, declared: bool, where: Callable[[int], str]) -> None:
        if not self.forms and not declared:
            return
        cells = _values(cells)
        if cells.null_count == len(cells):
            return
        forms = [form for form in self.forms if _fits(cells[:64], form)]
        if "int" in forms and _fits(cells, "int") and pc.max(pc.binary_length(cells)).as_py() <= 15:
            self.forms = [form for form in forms if form != "bool"]
            self.has_value = True
            return
        self.forms = [form for form in forms if _fits(cells, form)]
        if not self.forms and not declared:
            return
        if "displayed" in self.forms:
            self.displayed = self.displayed or _first(cells, _matches(cells, _DISPLAYED), where)
        self.has_value = self.has_value or not pc.all(_matches(cells, _SPECIAL)).as_py()
        if "comma" in self.forms:
            self._add_commas(cells, where)
        for mark in {".", ","} - self.decimal:
            marked = pc.match_substring(cells, mark)
            if pc.any(marked).as_py():
                grouped = _matches(cells, rf"[-+]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+")
                if pc.any(pc.and_not(marked, grouped)).as_py():
                    self.decimal.add(mark)
                elif mark not in self.doubtful:
                    self.doubtful[mark] = _first(cells, grouped, where)

    def _add_commas(self, cells: pa.Array, where: Callable[[int], str]) -> None:
        marked = _matches(cells, r"-?\d*,\d+")
        if pc.any(marked).as_py():
            self.with_comma = self.with_comma or _first(cells, marked, where)
            fractions = pc.replace_substring_regex(cells.filter(marked), "^.*,", "")
            self.comma_digits.update(pc.unique(pc.binary_length(fractions)).to_pylist())
            self.trailing_zero |= pc.any(_matches(fractions, r"\d+0")).as_py()

    def type(self, name: str, separator: str, decimal: str | None) -> pa.DataType:
        """The narrowest type that misreads no cell of the column `name`."""
        # A program writes either a fixed number of decimals, or no zero at the end. So 4,20 beside 4,2 is text.
        uneven = self.trailing_zero and len(self.comma_digits) > 1
        commas = decimal == "," if decimal else separator != "," and not uneven
        forms = [form for form in self.forms if commas or form != "comma"]
        if decimal == "," and "." in {*self.decimal, *self.doubtful}:
            forms = [form for form in forms if form != "point"]
        if forms == ["displayed"] and self.displayed:
            raise SchemaError(
                f"{self.displayed} among numbers. Write them plainly, like -1234.5, and leave missing ones "
                f"empty. If the column is text, {give_text_type(name)}."
            )
        # Decimal commas go with semicolons. Between tabs or bars, 4,2 is as often a pair of labels.
        if forms[:1] == ["comma"] and self.with_comma and not decimal and separator != ";":
            raise SchemaError(
                f"{self.with_comma}, which may be a number or a list. Remove thousands separators. For decimals, "
                f"{_COMMAS}. For text, {give_text_type(name)}."
            )
        return _TYPES.get(forms[0], pa.string()) if forms and self.has_value else pa.string()


def unit_among(columns: Mapping[str, pa.Array], declared: Container[str]) -> str | None:
    """The name of a column that holds only numbers below a first row without any, which may be a row of units."""
    values = {name: _values(cells) for name, cells in columns.items()}
    if any(pc.any(pc.match_substring_regex(cells[:1], r"^[-+.,]*\d")).as_py() for cells in values.values()):
        return None
    for name, cells in values.items():
        rest = cells[1:].drop_null()
        if name in declared or len(rest) < 3 or _fits(cells[:1], "point"):
            continue
        if _fits(rest, "point") or _fits(rest, "comma"):
            return name
    return None


def _fits(cells: pa.Array, form: str) -> bool:
    if not pc.all(_matches(cells, _FORMS[form]), min_count=0).as_py():
        return False
    return form in ("bool", "displayed") or _convert(cells, _TYPES[form], form == "comma") is not None


def parse(cells: pa.Array, type: pa.DataType, where: Callable[[int], str], comma: bool = False) -> pa.Array:
    """Text cells as `type`. `where` names the place of a row; `comma` is for decimal commas."""
    if sort_of(type) in ("text", "bytes") and not pa.types.is_fixed_size_binary(type):
        return cells.cast(type)
    values = _values(cells)
    result = _convert(values, type, comma)
    if result is None:
        row = first_failure(values, lambda part: _convert(part, type, comma) is not None)
        form = {
            "date": " (like 2024-01-31)",
            "local time": " (like 2024-01-31 18:00:00)",
            "instant": " (like 2024-01-31T18:00:00Z)",
        }.get(sort_of(type), "")
        raise SchemaError(
            f"{where(row)} holds {brief(cells[row].as_py())}, which is not a value of type {type}{form}. "
            "Correct it, or declare the column with another type."
        )
    return result


def _convert(cells: pa.Array, type: pa.DataType, comma: bool) -> Any:
    if cells.null_count == len(cells):
        return pa.nulls(len(cells), type)
    if comma:
        if pc.any(pc.match_substring(cells, ".")).as_py():
            return None
        cells = pc.replace_substring(cells, ",", ".")
    try:
        if pa.types.is_integer(type) and pc.any(pc.match_substring_regex(cells, r"[^-\d]")).as_py():
            # Arrow reads 0xff as -1 in an int8. 5.000 may be five thousand.
            cells = pc.replace_substring_regex(cells, r"^\+?(-?\d+)(\.00?)?$", r"\1")
            if not pc.all(_matches(cells, r"-?\d+")).as_py():
                return None
        result = cells.cast(type)
    except REFUSALS:
        return None
    if pa.types.is_floating(type):
        infinite = cells.filter(pc.is_inf(result.cast(pa.float64())))
        if not pc.all(_matches(infinite, _SPECIAL), min_count=0).as_py():
            return None
    return result
