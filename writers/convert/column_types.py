"""A column's type, from all its values: a tensor where every value is a block of numbers, else a scalar."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import SchemaError, brief
from featcache.format.memory.rows import Array, ints_of
from featcache.format.scalars import (
    SIMPLE,
    dtype_of,
    fits_nanoseconds,
    in_unit,
    is_list,
    scalar_type,
    with_leaves,
)
from featcache.format.tensor import MOST_AXES, Tensor
from featcache.writers.tables.casts import REFUSALS, cast, strict_array, to_array, widen
from featcache.writers.tables.limits import Nesting

Where = Callable[[int], str]
"""Names the file and row of an index in a batch."""


@dataclass(slots=True)
class ColumnType:
    """What has been seen of one field. `add` costs one pass over the lengths of the values."""

    name: str
    present: int = 0
    first: str = ""
    """Where the first value was."""
    arrays: tuple[str, int] | None = None
    """The dtype and rank, if the values are NumPy arrays."""
    type: pa.DataType = field(default_factory=pa.null)
    sizes: dict[int, tuple[int, int]] = field(default_factory=dict)
    """The least and greatest size of each axis."""
    blocks: bool = True
    """Whether no list has held a null, or lists of different lengths."""
    loose: bool = True
    """Whether all values were plain Python ones, which JSON text can hold if no one type does."""
    mixed: bool = False
    huge: tuple[int, str] = (0, "")
    """The whole number of the greatest magnitude, and where it is, if a float64 might not hold it."""
    far: bool = False
    """Whether a timestamp lies beyond the years that nanoseconds reach."""
    fine: str = ""
    """Where there is a timestamp that only nanoseconds hold."""
    decimals_fit: bool = True
    """Whether every decimal comes back from an int64, or from the shortest text of a float64."""
    long_decimal: str = ""
    """Where there is a decimal that does not come back from a float64."""
    given_types: set[pa.DataType] = field(default_factory=set)
    as_text: bool = False
    """Whether the column is declared as text, so that lists and dicts in it are kept as JSON."""
    nesting: Nesting = field(init=False)

    def __post_init__(self) -> None:
        self.nesting = Nesting(self.name)

    def add(self, values: Any, where: Where) -> None:
        if isinstance(values, np.ndarray):
            self._add_array(values.dtype.name, values.shape[1:], where, 0)
            self.present += len(values)
        elif isinstance(values, pa.Array):
            self.loose = False
            if self.mixed:
                self._as_json(values.to_pylist(), where)
            else:
                self._add_arrow(values, where)
            self.present += len(values) - values.null_count
        else:
            for row, value in enumerate(values):
                if isinstance(value, np.ndarray):
                    self._add_array(value.dtype.name, value.shape, where, row)
                elif value is not None:
                    self._add_other(where, row)
                self.present += value is not None
            self.mixed |= self.as_text and any(isinstance(value, list | dict) for value in values)
            if not self.arrays and not self.mixed:
                self.nesting.add(values, where(0))
                try:
                    self._add_arrow(strict_array(values, self.name), where)
                except (SchemaError, ValueError):
                    self.mixed = True
            if self.mixed:
                self._as_json(values, where)

    def _differs(self, place: str, now: str, before: str) -> SchemaError:
        return SchemaError(
            f"Column {brief(self.name)} is {now} in {place}, but {before} in {self.first}. "
            "Make them alike, or import them into separate caches."
        )

    def _add_array(self, dtype: str, shape: tuple[int, ...], where: Where, row: int) -> None:
        if not self.first:
            self.first = where(row)
            self.arrays = (dtype, len(shape))
        if self.arrays != (dtype, len(shape)):
            before = "{} of rank {}".format(*self.arrays) if self.arrays else "not an array"
            raise self._differs(where(row), f"{dtype} of rank {len(shape)}", before)
        for axis, size in enumerate(shape):
            self._add_sizes(axis, size, size)

    def _add_other(self, where: Where, row: int) -> None:
        if self.arrays:
            raise self._differs(where(row), "not an array", "an array")
        self.first = self.first or where(row)

    def _add_sizes(self, axis: int, low: int, high: int) -> None:
        before = self.sizes.get(axis, (low, high))
        self.sizes[axis] = min(before[0], low), max(before[1], high)

    def _add_arrow(self, values: pa.Array, where: Where) -> None:
        if values.null_count == len(values) and not pa.types.is_null(self.type):
            return
        if values.null_count < len(values):
            self._add_other(where, pc.index(values.is_valid(), True).as_py())
        known = self.type if self.present else pa.null()
        given = _unsized(values.type)
        wider = widen(known, given)
        if wider is None or {known, given} == {pa.string(), pa.binary()}:
            raise self._differs(where(0), str(given), str(known))
        self.type = wider
        self._add_numbers(values, where)
        self._add_times(values, where)
        self._add_decimals(values, given, where)
        level = values.drop_null()
        owners = None
        axis = 0
        while self.blocks and is_list(level.type) and len(level):
            lengths = ints_of(pc.list_value_length(level))
            self._add_sizes(axis, int(lengths.min()), int(lengths.max()))
            if owners is not None:
                self.blocks = not ((owners[1:] == owners[:-1]) & (lengths[1:] != lengths[:-1])).any()
            level = level.flatten()
            axis = axis + 1
            self.blocks &= not level.null_count
            if is_list(level.type):
                owners = np.repeat(np.arange(len(lengths)) if owners is None else owners, lengths)

    def _add_numbers(self, values: pa.Array, where: Where) -> None:
        """Refuses whole numbers that the type shared with other rows would round or overflow."""
        numbers = pc.list_flatten(values, recursive=True) if is_list(values.type) else values
        if numbers.type in (pa.int64(), pa.uint64()):
            most = max((edge or 0 for edge in pc.min_max(numbers).as_py().values()), key=abs)
            if abs(most) > max(1 << 53, abs(self.huge[0])):
                self.huge = (
                    most,
                    where(
                        0 if is_list(values.type) else pc.index(values, pa.scalar(most, values.type)).as_py()
                    ),
                )
        leaf = _leaf(self.type)[0]
        if self.huge[0] and (pa.types.is_floating(leaf) or (leaf == pa.int64() and self.huge[0] >> 63 > 0)):
            raise SchemaError(
                f"Column {brief(self.name)} holds {self.huge[0]} in {self.huge[1]}, but is {leaf} elsewhere, which "
                "would change it. Give the column one type."
            )

    def _add_decimals(self, values: pa.Array, given: pa.DataType, where: Where) -> None:
        """Whole numbers of one file become floats too, if another has fractions."""
        if _has(given, pa.types.is_decimal):
            values = values.cast(given)
            self.decimals_fit = self.decimals_fit and _decimals_fit(values, _number)
            if not self.long_decimal and not _decimals_fit(values, lambda decimal: pa.float64()):
                self.long_decimal = where(0)
        self.given_types.add(_decimals_as(given, _number))
        if len(self.given_types - {pa.null()}) > 1 and (self.long_decimal or self.huge[0]):
            self.decimals_fit &= not _has(self.type, lambda leaf: pa.types.is_decimal(leaf) and leaf.scale)
        if self.long_decimal and not _has(self.type, pa.types.is_decimal):
            raise SchemaError(
                f"Column {brief(self.name)} holds decimals from {self.long_decimal} on, but is {self.type} "
                "elsewhere, which would round them. Give the column one type."
            )

    def _add_times(self, values: pa.Array, where: Where) -> None:
        """Files with different units share the finest that holds every value."""
        if in_unit(self.type, "ns") == in_unit(self.type, "us"):
            return
        self.far |= not fits_nanoseconds(values)
        try:
            values.cast(
                in_unit(values.type, "us")
                if in_unit(values.type, "ns") == _unsized(values.type)
                else values.type
            )
        except pa.ArrowInvalid:
            self.fine = self.fine or where(0)
        if self.far and self.fine:
            raise SchemaError(
                f"Column {brief(self.name)} has nanoseconds in {self.fine}, and elsewhere times before 1677 or after "
                "2262. No timestamp holds both: round them to microseconds."
            )
        if self.far and in_unit(self.type, "ns") == self.type:
            self.type = in_unit(self.type, "us")

    def notes(self, name: str) -> list[str]:
        """How the column `name` will differ from the source."""
        if self.mixed and not self.as_text:
            return [f"Column {brief(name)} has no one type that a cache stores, and is kept as JSON text."]
        if (stored := self._without_decimals()) != self.type:
            reason = "which keeps all their digits" if self.decimals_fit else "since numbers would round some"
            return [f"Column {brief(name)} holds decimals. It is stored as {stored}, {reason}."]
        return []

    def _without_decimals(self) -> pa.DataType:
        return _decimals_as(self.type, _number if self.decimals_fit else _text)

    def _as_json(self, values: list[Any], where: Where) -> pa.Array:
        texts = []
        for row, value in enumerate(values):
            try:
                texts.append(None if value is None else json.dumps(value, ensure_ascii=False).encode())
            except UnicodeError:
                raise SchemaError(
                    f"{where(row)} has {brief(value)}, which is not valid Unicode. Correct it."
                ) from None
            except TypeError:
                raise self._differs(where(row), brief(value), "of another type") from None
        return pa.array(texts, pa.string())

    def kind(self, rows: int, axis_name: Callable[[int], str]) -> pa.DataType | Tensor:
        """The declaration for a source of `rows` rows."""
        leaf, rank = _leaf(self.type)
        numbers = self.blocks and (
            pa.types.is_integer(leaf) or pa.types.is_floating(leaf) or leaf == pa.bool_()
        )
        try:
            if self.arrays or (numbers and not self.mixed and rank <= MOST_AXES):
                dtype, rank = self.arrays or (dtype_of(leaf).name, rank)
                if not rank and dtype in SIMPLE:
                    return SIMPLE[dtype]
                sizes = [self.sizes.get(axis, (0, 0)) for axis in range(rank)]
                shape = [low if 0 < low == high else axis_name(at) for at, (low, high) in enumerate(sizes)]
                return Tensor(dtype, shape, nullable=self.present < rows, finite=False)
            return pa.string() if self.mixed else scalar_type(_storable(self._without_decimals()))
        except SchemaError as error:
            if (self.loose and not self.arrays) or _has(self.type, pa.struct([]).equals):
                self.mixed = True
                return pa.string()
            raise SchemaError(
                f"Column {brief(self.name)} of {self.first or 'the source'} cannot be stored. "
                + (
                    str(error)
                    if self.arrays or numbers
                    else f"A cache has no type like {self.type}: convert it to numbers or text, or drop it."
                )
            ) from None

    def conform(self, values: Any, kind: pa.DataType | Tensor, where: Where) -> Any:
        """`values` as the writer takes them for a column declared as `kind`."""
        if self.mixed:
            return self._as_json(values.to_pylist() if isinstance(values, pa.Array) else values, where)
        if self.arrays and isinstance(kind, Tensor):
            return values
        if isinstance(values, list):
            plain = [value[()] if isinstance(value, np.ndarray) else value for value in values]
            values = pa.array(plain, kind) if self.arrays else to_array(values, self.name)
        values = pa.array(values) if isinstance(values, np.ndarray) else values

        def place(row: int) -> str:
            return f"Column {brief(self.name)} of {where(row)}"

        if not isinstance(kind, Tensor):
            if self._without_decimals() != self.type:
                # By way of text, since Arrow's direct cast to a float is not correctly rounded.
                values = cast(values.cast(_unsized(values.type)), self.type, place)
                values = values.cast(_decimals_as(self.type, _text)).cast(self._without_decimals())
            has_map = _has(values.type, pa.types.is_map)
            return cast(values.cast(_unsized(values.type)) if has_map else values, kind, place)
        values = values if _unsized(values.type) == self.type else cast(values, self.type, place)
        if kind.shape:
            return values
        numbers: Array = values.to_numpy(zero_copy_only=False)
        return [numbers[at, ...] if valid else None for at, valid in enumerate(values.is_valid().to_pylist())]


def _leaf(type: pa.DataType) -> tuple[pa.DataType, int]:
    """What nested lists hold, and how deep."""
    rank = 0
    while is_list(type):
        type = type.value_type
        rank = rank + 1
    return type, rank


def _decimals_as(type: pa.DataType, other: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    return with_leaves(type, lambda leaf: other(leaf) if pa.types.is_decimal(leaf) else leaf)


def _number(decimal: pa.DataType) -> pa.DataType:
    return pa.float64() if decimal.scale else pa.int64()


def _text(decimal: pa.DataType) -> pa.DataType:
    return pa.string()


def _decimals_fit(values: pa.Array, stored: Callable[[pa.DataType], pa.DataType]) -> bool:
    text = _decimals_as(values.type, _text)
    number = _decimals_as(values.type, stored)
    try:
        written = values.cast(text)
        back = written.cast(number).cast(text).cast(values.type).cast(text)
    except REFUSALS:
        return False
    return bool(back.equals(written)) or str(back.to_pylist()) == str(written.to_pylist())  # NaN beside them


def _unsized(type: pa.DataType) -> pa.DataType:
    """With one kind of list, so that files can be compared."""
    return with_leaves(type, lambda leaf: leaf)


def _has(type: pa.DataType, kind: Callable[[pa.DataType], bool]) -> bool:
    return kind(type) or any(_has(type.field(at).type, kind) for at in range(type.num_fields))


def _storable(type: pa.DataType) -> pa.DataType:
    wider = {pa.null(): pa.string(), pa.float16(): pa.float32(), pa.date64(): pa.date32()}
    return with_leaves(
        type, lambda leaf: leaf if isinstance(leaf, pa.BaseExtensionType) else wider.get(leaf, leaf)
    )
