"""The one routine that turns references into arrays, for look-ups, examples and batches alike."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import CorruptError, PlanError
from featcache.format.plan_file import Reading, reference_columns
from featcache.format.rows import Array, Flags, Ints, bounds_of, counting, ints_of, places_of, whole
from featcache.format.tensor import DTYPES
from featcache.readers.column import Access, Column, Located
from featcache.readers.ranges import InFiles, InMemory, Padding, Ranges
from featcache.readers.source import Source


def references(name: str, reading: Reading, table: pa.Table) -> tuple[Ints, tuple[Ints, Ints] | None, Ints]:
    """A plan's hidden columns, flattened: addresses (-1 for none), spans, and each example's bounds in them."""
    columns = [whole(table[column]) for column in reference_columns(name, reading)]
    bounds = np.arange(len(table) + 1)
    if reading.listed:
        bounds = bounds_of(ints_of(pc.list_value_length(columns[0])))
        columns = [column.flatten() for column in columns]
    addresses, *span = (ints_of(column, null=-1) for column in columns)
    if any(len(part) != len(addresses) for part in span):
        raise CorruptError(f"The plan's spans of {name!r} do not match its references. Make the plan again.")
    return addresses, (span[0], span[1]) if span else None, bounds


def split(reading: Reading, sources: Sequence[Source], addresses: Ints) -> list[tuple[int, Ints | slice, Ints]]:
    """For each part of `reading` that is used: its number, where in `addresses`, and its own addresses."""
    firsts = bounds_of([sources[part.source].files.rows for part in reading.parts])
    if len(addresses) and not -1 <= addresses.min() <= addresses.max() < firsts[-1]:
        raise CorruptError("The plan points outside its snapshots. Make the plan again.")
    if len(firsts) == 2 and addresses.min(initial=0) >= 0:
        return [(0, slice(None), addresses)]
    places = places_of(np.searchsorted(firsts, addresses, "right") - 1)
    return [(part, at, addresses[at] - firsts[part]) for part, at in places if part >= 0]


class Gathered:
    """One fetch for a run of examples: located once, then cut into any batches."""

    def __init__(
        self, name: str, reading: Reading, sources: Sequence[Source], table: pa.Table, access: Access
    ) -> None:
        self._name, self._reading, self._dtype = name, reading, DTYPES[reading.dtype]
        addresses, span, self._items = references(name, reading, table)
        columns = [sources[part.source].column(part.column) for part in reading.parts]
        found = []
        for part, at, own in split(reading, sources, addresses):
            spans = span and (span[0][at], span[1][at])
            found.append(
                (columns[part], at, columns[part].locate(own, spans, reading.parts[part].stride, access))
            )
        if len(found) == 1 and isinstance(found[0][1], slice):
            self._stored, self._found = DTYPES[found[0][0].tensor.dtype], found[0][2]
        else:
            stored = {column.tensor.dtype for column in columns}
            self._stored = DTYPES[stored.pop()] if len(stored) == 1 else self._dtype
            self._found = _combined(found, len(addresses), len(columns[0].tensor.shape), self._stored)
        # A batch keeps the declared size of an axis even if all its values are null.
        least = np.array([[a if isinstance(a, int) else 0 for a in c.tensor.shape] for c in columns], np.int64)
        self._least = least.min(axis=0)
        if reading.spanned or reading.concat or any(part.stride > 1 for part in reading.parts):
            self._least[0] = 0
        self._shapes, self._valid, self._bounds = self._found.shapes, self._found.valid, self._found.bounds
        self._present = whole(table[reference_columns(name, reading)[0]]).is_valid() if reading.listed else None
        if reading.concat:
            self._concatenate()
        shapes = self._shapes
        alike = len(shapes) and self._valid.all() and (shapes == shapes[0]).all()
        self._shape: list[int] | None = shapes[0].tolist() if alike else None
        self._filler = np.empty(0, self._dtype)
        self.size = int(self._found.ranges.sizes.sum()) + 32 * len(self._found.ranges.sizes)
        """About how many bytes it reads or holds."""

    def batch(self, start: int, stop: int) -> dict[str, Array]:
        """Examples `start` to `stop`, padded to the largest, with their shapes where those can vary."""
        name, reading = self._name, self._reading
        if not reading.listed:
            values = self._padded(start, stop)
            return (
                {name: values, f"{name}_shape": self._shapes[start:stop].copy()}
                if reading.ragged
                else {name: values}
            )
        first, last = self._items[start], self._items[stop]
        counts, shapes = np.diff(self._items[start : stop + 1]), self._found.shapes[first:last]
        where = np.repeat(np.arange(stop - start), counts), counting(counts)
        lengths = np.zeros((stop - start, counts.max(initial=0)), np.int64)
        lengths[where] = shapes[:, 0] if shapes.shape[1] else self._found.valid[first:last]
        if reading.concat:
            values, sizes = self._padded(start, stop), self._shapes[start:stop].copy()
        else:
            items = self._padded(first, last)
            values = np.full((*lengths.shape, *items.shape[1:]), reading.pad, self._dtype)
            values[where] = items
            sizes = np.zeros((stop - start, 1 + shapes.shape[1]), np.int64)
            sizes[:, 0] = counts
            np.maximum.at(sizes[:, 1:], where[0], shapes)
        return {name: values, f"{name}_shape": sizes, f"{name}_lengths": lengths}

    def examples(self, start: int, stop: int) -> dict[str, list[Any]]:
        """Examples `start` to `stop`, each an array, a list of arrays or None."""
        if self._present is None:
            return {self._name: self._arrays(start, stop)}
        edges = self._items[start : stop + 1].tolist()
        spans = list(zip(edges, edges[1:], self._present[start:stop].to_pylist(), strict=False))
        if self._reading.concat:
            lengths = [self._found.shapes[a:b, 0].copy() for a, b, _ in spans]
            return {self._name: self._arrays(start, stop), f"{self._name}_lengths": lengths}
        return {self._name: [self._arrays(a, b) if present else None for a, b, present in spans]}

    def flat(self) -> Array:
        """All values, end to end."""
        return self._flat(0, len(self._shapes))

    def _concatenate(self) -> None:
        """Treat each example's values as one."""
        assert self._present is not None
        found, items = self._found, self._items
        self._valid = self._present.to_numpy(zero_copy_only=False)
        owners = np.repeat(np.arange(len(self._valid)), np.diff(items))[found.valid]
        shapes = self._valid[:, None] * self._least
        shapes[owners] = found.shapes[found.valid]
        if (shapes[owners, 1:] != found.shapes[found.valid, 1:]).any():
            raise PlanError(
                f"The values of {self._name!r} in one example differ after their first axis, so they cannot be "
                "joined. Leave out concat=True to get a list."
            )
        shapes[:, 0] = np.diff(bounds_of(found.shapes[:, 0])[items])
        self._shapes, self._bounds = shapes, found.bounds[items]

    @cached_property
    def _lengths(self) -> Ints:
        lengths: Ints = self._shapes.prod(axis=1) * self._valid
        return lengths

    def _flat(self, start: int, stop: int) -> Array:
        data = self._found.ranges.read(self._bounds[start], self._bounds[stop])
        return data.view(self._stored).astype(self._dtype, copy=False)

    def _arrays(self, start: int, stop: int) -> list[Any]:
        flat, edges = self._flat(start, stop), bounds_of(self._lengths[start:stop]).tolist()
        rows = zip(edges, edges[1:], self._shapes[start:stop].tolist(), self._valid[start:stop], strict=False)
        return [flat[a:b].reshape(shape) if valid else None for a, b, shape, valid in rows]

    def _padded(self, start: int, stop: int) -> Array:
        if self._shape is not None:
            return self._flat(start, stop).reshape(stop - start, *self._shape)
        shapes, lengths = self._shapes[start:stop], self._lengths[start:stop]
        largest = np.maximum(shapes.max(axis=0, initial=0), self._least).tolist()
        shape, length = (stop - start, *largest), math.prod(largest)
        if (lengths == length).all():
            return self._flat(start, stop).reshape(shape)
        if len(largest) > 1 and (lengths != shapes[:, 0] * math.prod(largest[1:])).any():
            return padded(self._arrays(start, stop), largest, self._dtype, self._reading.pad)
        # Only the first axis varies, so each value is followed by one run of padding.
        if len(self._filler) < length:
            self._filler = np.full(length, self._reading.pad, self._dtype)
        filler, width = self._filler.view(np.uint8).data, self._dtype.itemsize
        gaps, bounds = (length - lengths) * width, self._bounds[start : stop + 1]
        ranges: Ranges = self._found.ranges
        first, last = bounds[0], bounds[-1]
        if self._stored != self._dtype or (self._reading.concat and not np.diff(bounds).all()):
            starts = bounds_of(lengths)[:-1] * width
            ranges = InMemory.of(self._flat(start, stop).view(np.uint8), starts, lengths * width)
            first, last = 0, len(gaps)
        elif last - first != len(gaps):
            gaps, ends = np.zeros(last - first, np.int64), gaps
            gaps[bounds[1:] - 1 - first] = ends
        return ranges.read(first, last, Padding(gaps, filler)).view(self._dtype).reshape(shape)


def padded(arrays: Sequence[Array | None], shape: Sequence[int], dtype: np.dtype[Any], pad: Any) -> Array:
    """Arrays of any shapes, each in the corner of its own slot."""
    out = np.full((len(arrays), *shape), pad, dtype)
    for at, array in enumerate(arrays):
        if array is not None:
            out[at, ...][tuple(map(slice, array.shape))] = array
    return out


def _combined(
    found: Sequence[tuple[Column, Ints | slice, Located]], length: int, axes: int, dtype: np.dtype[Any]
) -> Located:
    """Values from several columns, and null references, as one run in memory."""
    shapes, counts = np.zeros((length, axes), np.int64), np.ones(length, np.int64)
    valid: Flags = np.zeros(length, bool)
    for _, at, located in found:
        shapes[at], valid[at], counts[at] = located.shapes, located.valid, np.diff(located.bounds)
    bounds = bounds_of(counts)
    pointers, sizes, owners = np.zeros(bounds[-1], np.int64), np.zeros(bounds[-1], np.int64), list[Any]()
    for column, at, located in found:
        ranges = located.ranges.staged() if isinstance(located.ranges, InFiles) else located.ranges
        if (stored := DTYPES[column.tensor.dtype]) != dtype:
            data = ranges.read(0, len(ranges.sizes)).view(stored).astype(dtype).view(np.uint8)
            widened = ranges.sizes // stored.itemsize * dtype.itemsize
            ranges = InMemory.of(data, bounds_of(widened)[:-1], widened)
        places = np.repeat(bounds[:-1][at], counts[at]) + counting(counts[at])
        pointers[places], sizes[places] = ranges.pointers, ranges.sizes
        owners += ranges.owners
    return Located(shapes, valid, bounds, InMemory(pointers, sizes, owners))
