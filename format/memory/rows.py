"""Rows in memory: scalars as an Arrow table, tensors as ranges of a byte buffer."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from featcache.format.tensor import Tensor

Ints = npt.NDArray[np.int64]
Flags = npt.NDArray[np.bool_]
Buffer = npt.NDArray[np.uint8]
Array = npt.NDArray[Any]
SMALL_VALUE = 4096
INT64 = pa.int64()
NUMBER_DTYPES = {pa.from_numpy_dtype(dtype): dtype for dtype in map(np.dtype, "bhilBHILfd")}


def bounds_of(sizes: Array | Sequence[int]) -> Ints:
    """0, then the running totals of `sizes`."""
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, dtype=np.int64, out=bounds[1:])
    return bounds


def counting(counts: Ints) -> Ints:
    """0 to count - 1 for each count, end to end."""
    bounds = bounds_of(counts)
    return np.arange(bounds[-1]) - np.repeat(bounds[:-1], counts)


def runs_of(values: Array) -> list[tuple[int, int]]:
    """The start and stop of each run of equal values."""
    edges = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)]
    return list(itertools.pairwise(edges)) if len(values) else []


def places_of(values: Ints) -> Iterator[tuple[int, Ints]]:
    """Each distinct value, in order, with the indexes that hold it."""
    order = np.argsort(values, kind="stable")
    return ((int(values[order[start]]), order[start:stop]) for start, stop in runs_of(values[order]))


def pieces_of(weights: Ints, most: int, most_rows: int) -> Iterator[tuple[int, int]]:
    """Consecutive ranges of rows that weigh at most `most` each, or are one heavier row."""
    bounds = bounds_of(weights)
    start = 0
    while start < len(weights):
        stop = int(np.searchsorted(bounds, bounds[start] + most, "right")) - 1
        stop = min(max(stop, start + 1), start + most_rows)
        yield start, stop
        start = stop


def codes_of(table: pa.Table) -> Ints:
    """A number for each row, counted from 0 and equal where the rows are equal. Null equals null."""
    codes = np.zeros(len(table), np.int64)
    for at, column in enumerate(table.columns):
        encoded = one_array(column).dictionary_encode(null_encoding="encode")
        if at:
            encoded = pa.array(codes * len(encoded.dictionary) + ints_of(encoded.indices)).dictionary_encode()
        codes = ints_of(encoded.indices)
    return codes


def ints_of(column: pa.Array | pa.ChunkedArray, null: int = 0) -> Ints:
    filled = column.fill_null(null) if column.null_count else column
    return np.asarray(numpy_of(one_array(filled)), np.int64)


# pyarrow's own ways to do the next three import pandas, which takes longer than all else before a first batch.


def numpy_of(array: pa.Array) -> Array:
    """An array that has no nulls. Integers and floats are not copied, and must not be written to."""
    if pa.types.is_boolean(array.type):
        return numpy_of(array.cast(pa.uint8())).view(bool)
    if (dtype := NUMBER_DTYPES.get(array.type)) is None:
        return np.asarray(array.to_numpy(zero_copy_only=False))
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def arrow_of(ints: Array | Sequence[int]) -> pa.Array:
    """Whole numbers as an array of int64, which may share their memory."""
    values = np.ascontiguousarray(ints, np.int64)
    return pa.Array.from_buffers(INT64, len(values), [None, pa.py_buffer(values)], 0)


def empty_table(schema: pa.Schema) -> pa.Table:
    return pa.Table.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)


def one_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """The column as one array, without a copy where it is one already."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    if column.num_chunks == 1:
        return column.chunk(0)
    return column.combine_chunks() if column.num_chunks else pa.nulls(0, column.type)


def shapes_of(tensor: Tensor, scalars: pa.Table) -> Ints:
    """Each row's shape, from the axis columns."""
    shapes = np.empty((len(scalars), len(tensor.shape)), np.int64)
    for at, axis in enumerate(tensor.shape):
        shapes[:, at] = ints_of(scalars[axis]) if isinstance(axis, str) else axis
    return shapes


def _allocated(size: int) -> Buffer:
    """Arrow's allocator uses freed pages again. With malloc's fresh ones, the faults cost more than filling them."""
    return np.frombuffer(pa.allocate_buffer(size), np.uint8)


@dataclass(frozen=True, slots=True)
class Values:
    """One tensor column: row i is `data[starts[i]:][:sizes[i]]`. A null has size 0 and is not `valid`."""

    data: Buffer
    starts: Ints
    sizes: Ints
    valid: Flags
    borrowed: bool = False
    """Whether `data` is someone else's, or more than these rows, so that it must be copied to be kept."""

    @staticmethod
    def packed(data: Buffer, sizes: Ints, valid: Flags, *, borrowed: bool = False) -> Values:
        return Values(data, bounds_of(sizes)[:-1], sizes, valid, borrowed)

    @staticmethod
    def joined(parts: Sequence[Values]) -> Values:
        """A copy that shares no memory with `parts`."""
        sizes = np.concatenate([part.sizes for part in parts])
        data = _allocated(int(sizes.sum()))
        np.concatenate([run for part in parts for run in part.runs()], out=data)
        return Values.packed(data, sizes, np.concatenate([part.valid for part in parts]))

    def kept(self) -> Values:
        """These values, in memory of their own."""
        if not self.borrowed:
            return self
        if len(self.data) > self.sizes.sum():
            return Values.joined([self])
        data = _allocated(len(self.data))
        data[:] = self.data
        return Values(data, self.starts, self.sizes, self.valid)

    def take(self, index: Ints | slice) -> Values:
        return Values(self.data, self.starts[index], self.sizes[index], self.valid[index], borrowed=True)

    def views(self) -> list[memoryview]:
        data = self.data.data
        ranges = zip(self.starts.tolist(), (self.starts + self.sizes).tolist(), strict=True)
        return [data[start:stop] for start, stop in ranges]

    def matrix(self) -> Buffer | None:
        """One row of bytes for each value, if they are small, of one size and end to end: a view each costs more."""
        size = int(self.sizes.max(initial=0))
        if not 0 < size <= SMALL_VALUE or self.sizes.min() < size or (np.diff(self.starts) != size).any():
            return None
        return self.data[self.starts[0] : self.starts[-1] + size].reshape(-1, size)

    def runs(self) -> list[Buffer]:
        """All rows' bytes in order, as few views as possible."""
        if not len(self.starts):
            return [self.data[:0]]
        stops = self.starts + self.sizes
        (breaks,) = (self.starts[1:] != stops[:-1]).nonzero()
        if not len(breaks):
            return [self.data[self.starts[0] : stops[-1]]]
        starts = [int(self.starts[0]), *self.starts[breaks + 1].tolist()]
        return [self.data[a:b] for a, b in zip(starts, [*stops[breaks].tolist(), int(stops[-1])], strict=True)]


@dataclass(frozen=True, slots=True)
class Rows:
    """`scalars` holds the declared scalars and the axes, and may hold the origin columns and `_digest`."""

    scalars: pa.Table
    tensors: dict[str, Values]

    def __len__(self) -> int:
        return len(self.scalars)

    @staticmethod
    def joined(parts: Sequence[Rows]) -> Rows:
        """One batch whose tensors share no memory with `parts`."""
        scalars = pa.concat_tables([part.scalars for part in parts]).combine_chunks()
        return Rows(
            scalars, {name: Values.joined([p.tensors[name] for p in parts]) for name in parts[0].tensors}
        )

    def kept(self) -> Rows:
        """The same rows, with whatever was borrowed copied."""
        return Rows(self.scalars, {name: values.kept() for name, values in self.tensors.items()})

    def take(self, index: Ints) -> Rows:
        return Rows(
            self.scalars.take(index), {name: values.take(index) for name, values in self.tensors.items()}
        )

    def slice(self, start: int, stop: int) -> Rows:
        tensors = {name: values.take(slice(start, stop)) for name, values in self.tensors.items()}
        return Rows(self.scalars.slice(start, stop - start), tensors)

    def size(self) -> int:
        """About how many bytes they take."""
        tensors = sum(int(values.sizes.sum()) for values in self.tensors.values())
        # This counts too much of a slice, but is many times quicker than `nbytes`.
        scalars: int = self.scalars.get_total_buffer_size()
        return tensors + (scalars if scalars < tensors // 16 else self.scalars.nbytes + len(self))

    def weights(self) -> Ints:
        """About how many bytes each row takes."""
        share = self.scalars.nbytes // max(1, len(self)) + 1
        return sum((values.sizes for values in self.tensors.values()), np.full(len(self), share, np.int64))
