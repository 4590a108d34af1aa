"""The columns that `bucket_by` and `budget` name, read a piece at a time into the smallest integers that hold them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from featcache.format.errors import PlanError, count
from featcache.format.memory.mapped_table import CHUNK_ROWS, MappedTable
from featcache.format.memory.rows import Array, Ints, bounds_of, codes_of, ints_of, one_array
from featcache.format.scalars import is_list
from featcache.readers.plans.examples import PlanExamples

MOST_IN_A_STEP = 1 << 60
COUNTED_BITS = 16
"""NumPy sorts keys of up to this width by radix."""
COUNTED_ROWS = 65_536
"""So many keys are counted or sorted at once. Their arrays stay in the CPU's cache."""
FLOAT_BITS = 31
"""Lengths that are floats are rounded up to this many binary digits of the budget, and then counted as integers."""


class Budget(NamedTuple):
    """On each of `ranks` ranks, a batch's rows times its greatest value of `column` stay within `total`.

    With `flat`, the sum of its values does. Either way that holds after rounding up to `pad_to`.
    """

    column: str
    total: float
    ranks: int
    flat: bool = False
    pad_to: int = 1


class Lengths(NamedTuple):
    """Each example's length and the budget's total, as whole numbers of `unit`."""

    values: Array
    room: int
    unit: float


def lengths_of(examples: PlanExamples, budget: Budget) -> Lengths:
    """A null, and anything below one unit, counts as one unit."""
    pieces = [_numbers(budget.column, piece) for piece in examples.pieces(budget.column) if len(piece)]
    whole = all(piece.dtype.kind == "u" for piece in pieces)
    multiple = budget.pad_to if whole else 1
    limit = int(budget.total) // multiple * multiple if whole else budget.total
    longest = max(piece.max().item() for piece in pieces)
    if longest > limit:
        over = sum(int((piece > np.float64(limit)).sum()) for piece in pieces)
        raise PlanError(
            f"The budget of {budget.total:,} cannot hold {count(over, 'example')}: {budget.column!r} goes up to "
            f"{longest:,}{f', before pad_to={multiple}' * (multiple > 1)}. Raise the budget, or leave those "
            "examples out of the plan."
        )
    unit = 1 if whole else 2.0 ** max(math.frexp(limit)[1] - FLOAT_BITS, -1000)
    room = int(min(limit // unit, MOST_IN_A_STEP // budget.ranks))
    for at, piece in enumerate(pieces):
        if not whole:
            pieces[at] = compact(np.clip(np.ceil(piece / unit), 1, room).astype(np.int64))
        elif multiple > 1 and not budget.flat:
            pieces[at] = compact(-(-piece.astype(np.int64) // multiple) * multiple)
    return Lengths(np.concatenate(pieces), room, unit)


def _numbers(name: str, piece: pa.ChunkedArray) -> Array:
    if pa.types.is_integer(piece.type):
        return compact(np.maximum(ints_of(piece), 1))
    if not pa.types.is_floating(piece.type):
        raise PlanError(
            f"budget names {name!r}, which is {piece.type}. Name a column of whole numbers or floats."
        )
    values: Array = np.maximum(piece.cast(pa.float64()).fill_null(0).to_numpy(), 0)
    if np.isnan(values).any():
        raise PlanError(f"budget names {name!r}, which holds NaN. Leave those examples out of the plan.")
    return values


def groups_of(examples: PlanExamples, bucket_by: Sequence[str]) -> Array:
    """A number for each example, equal within a stage where the columns are, and rising with first appearance."""
    rows = [stage.rows for stage in examples.header.stages]
    stages = np.repeat(compact(np.arange(len(rows))), rows)
    if not bucket_by:
        return stages
    codes = []
    distinct = []
    start = 0
    for columns in zip(*map(examples.pieces, bucket_by), strict=True):
        for name, column in zip(bucket_by, columns, strict=True):
            if is_list(column.type) or pa.types.is_struct(column.type):
                raise PlanError(
                    f"bucket_by names {name!r}, which is {column.type}. Name columns of single values."
                )
        stage = stages[start : (start := start + len(columns[0]))]
        keys = [stage, *columns] if len(rows) > 1 else list(columns)
        piece = pa.table(keys, list(map(str, range(len(keys)))))
        codes.append(compact(codes_of(piece)))
        highest = np.maximum.accumulate(codes[-1])
        distinct.append(piece.filter(np.append(True, highest[1:] > highest[:-1])[: len(piece)]))
    numbers = compact(codes_of(pa.concat_tables(distinct, promote_options="permissive")))
    firsts = bounds_of([len(table) for table in distinct])
    return np.concatenate([numbers[first:][own] for first, own in zip(firsts, codes, strict=False)])


def compact(values: Array) -> Array:
    """Numbers from 0 up, in the smallest dtype."""
    return values.astype(np.min_scalar_type(int(values.max(initial=0))), copy=False)


def sorted_indexes(*keys: Array) -> Array:
    """The indexes, by the first key, then the next, and at last by index. No key is negative.

    Where they fit, keys and index are sorted as one word in place, which needs a third of the memory of an argsort.
    """
    length = len(keys[0])
    widths = [int(key.max(initial=0)).bit_length() for key in keys]
    if sum(widths) <= COUNTED_BITS:
        joined: Array = np.zeros(length, np.uint8 if sum(widths) < 8 else np.uint16)
        for key, width in zip(keys, widths, strict=True):
            joined <<= width
            joined |= key.astype(joined.dtype, copy=False)
        return counted_indexes(joined)
    if sum(widths) + length.bit_length() > 63:
        return np.lexsort(keys[::-1])
    words = np.arange(length, dtype=np.int64)
    for piece in pieces_of_range(length):
        shift = length.bit_length()
        for key, width in zip(keys[::-1], widths[::-1], strict=True):
            words[piece] |= key[piece].astype(np.int64) << shift
            shift += width
    words.sort()
    words &= (1 << length.bit_length()) - 1
    return words


def counted_indexes(key: Array, given: Array | None = None) -> Array:
    """The `given` indexes, or 0, 1, 2 and so on in the smallest integers, in a stable order by `key`.

    It works a piece at a time, and is fast for narrow or nearly sorted keys.
    """
    indexes = np.empty(len(key), np.min_scalar_type(len(key)) if given is None else given.dtype)
    free = bounds_of(sizes_of(key))[:-1]
    for piece in pieces_of_range(len(key), max(COUNTED_ROWS, len(free))):
        sizes = np.bincount(key[piece], minlength=len(free))
        places = np.repeat(free - bounds_of(sizes)[:-1], sizes) + np.arange(piece.stop - piece.start)
        order = np.argsort(key[piece], kind="stable")
        indexes[places] = order + piece.start if given is None else given[piece][order]
        free += sizes
    return indexes


def viewed(table: MappedTable) -> Array:
    """The values of a table's only column."""
    values: Array = one_array(table.table[0]).to_numpy()
    return values


def sizes_of(groups: Array) -> Ints:
    """How often each number occurs. `np.bincount` alone would first widen them all."""
    sizes = np.zeros(int(groups.max(initial=0)) + 1, np.int64)
    for piece in pieces_of_range(len(groups), max(COUNTED_ROWS, len(sizes))):
        sizes += np.bincount(groups[piece].astype(np.int64), minlength=len(sizes))
    return sizes


def pieces_of_range(length: int, rows: int = CHUNK_ROWS) -> Iterable[slice]:
    return (slice(at, min(at + rows, length)) for at in range(0, length, rows))
