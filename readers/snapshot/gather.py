"""The one routine that turns references into arrays, for look-ups, examples and batches alike."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import CorruptError
from featcache.format.manifests.plan_file import FetchSpec, reference_columns
from featcache.format.memory.rows import (
    Array,
    Flags,
    Ints,
    bounds_of,
    counting,
    ints_of,
    one_array,
    pieces_of,
    places_of,
)
from featcache.format.tensor import DTYPES
from featcache.readers.snapshot.packing import (
    PADDED,
    Packing,
    flat_entries,
    mask_of,
    packed,
    padded,
    rounded,
    varying_axes,
)
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.readers.tensors.column import Access, Column, LocatedValues
from featcache.readers.tensors.open_files import OpenFiles
from featcache.readers.tensors.ranges import InFiles, InMemory, Padding
from featcache.readers.tensors.spans import Span, row_end


def references(name: str, spec: FetchSpec, table: pa.Table) -> tuple[Ints, tuple[Ints, Ints] | None, Ints]:
    """A plan's hidden columns, flattened: addresses (-1 for none), spans, and each example's bounds in them."""
    columns = [one_array(table[column]) for column in reference_columns(name, spec)]
    bounds = np.arange(len(table) + 1)
    if spec.listed:
        bounds = bounds_of(ints_of(pc.list_value_length(columns[0])))
        columns = [column.flatten() for column in columns]
    addresses = ints_of(columns[0], null=-1)
    span = [ints_of(column, null=row_end(spec.edge)) for column in columns[1:]]
    if any(len(part) != len(addresses) for part in span):
        raise CorruptError(f"The plan's spans of {name!r} do not match its references. Make the plan again.")
    return addresses, (span[0], span[1]) if span else None, bounds


def split(
    spec: FetchSpec, sources: Sequence[SnapshotReader], addresses: Ints
) -> list[tuple[int, Ints | slice, Ints]]:
    """For each part of `spec` that is used: its number, where in `addresses`, and its own addresses."""
    firsts = bounds_of([sources[part.source].files.rows for part in spec.parts])
    if len(addresses) and not -1 <= addresses.min() <= addresses.max() < firsts[-1]:
        raise CorruptError("The plan points outside its snapshots. Make the plan again.")
    if len(firsts) == 2 and addresses.min(initial=0) >= 0:
        return [(0, slice(None), addresses)]
    places = places_of(np.searchsorted(firsts, addresses, "right") - 1)
    return [(part, at, addresses[at] - firsts[part]) for part, at in places if part >= 0]


class LocatedFetch:
    """One fetch for a run of examples: located once, then cut into any batches.

    An example has one item, or with lists several. A value is an item, or under `concat` an example's items joined.
    """

    def __init__(
        self, name: str, spec: FetchSpec, sources: Sequence[SnapshotReader], table: pa.Table, access: Access
    ) -> None:
        self._name, self._spec, self._dtype = name, spec, DTYPES[spec.dtype]
        addresses, span, self._first_items = references(name, spec, table)
        columns = [sources[part.source].column(part.column) for part in spec.parts]
        found = []
        for part, at, own in split(spec, sources, addresses):
            cut = Span(span and (span[0][at], span[1][at]), spec.parts[part].stride, spec.edge)
            found.append((columns[part], at, columns[part].locate(own, cut, access)))
        dtypes = {DTYPES[column.tensor.dtype] for column in columns}
        self._stored = dtypes.pop() if len(dtypes) == 1 else self._dtype
        self._least = _least_shape(spec, columns)
        alone = len(found) == 1 and isinstance(found[0][1], slice)
        self._items = found[0][2] if alone else _combined(found, len(addresses), len(self._least), self._stored)
        self._varying = varying_axes(spec, sources)
        if spec.single:
            self._items, self._least = _single_steps(name, self._items), self._least[1:]
        self._has_list = np.array(table[f"_row:{name}"].is_valid()) if spec.listed else np.empty(0, bool)
        self._values = self._concatenated() if spec.concat else self._items
        shapes, sizes = self._values.shapes, self._values.ranges.sizes
        alike = len(shapes) and self._values.valid.all() and (shapes == shapes[0]).all()
        self._only_shape: list[int] | None = shapes[0].tolist() if alike else None
        self._filler = np.empty(0, self._dtype)
        self.size = int(sizes.sum()) + 32 * len(sizes)
        """About how many bytes it reads or holds."""
        ranges = self._items.ranges
        self.mapped = isinstance(ranges, InMemory) and all(isinstance(one, OpenFiles) for one in ranges.owners)
        """Whether its bytes stay in mapped files until a batch takes them."""

    def fetch(self) -> None:
        """Read now what is still in files."""
        if isinstance(self._items.ranges, InFiles) and len(self._items.ranges.sizes):
            ranges = self._items.ranges.staged()
            self._items, self._values = (
                replace(self._items, ranges=ranges),
                replace(self._values, ranges=ranges),
            )

    def batch(self, start: int, stop: int, packing: Packing = PADDED) -> dict[str, Array]:
        """Examples `start` to `stop`, packed, with their shapes where those can vary."""
        name, spec = self._name, self._spec
        if spec.listed and not spec.concat:
            return self._lists(start, stop, packing)
        if not spec.ragged and not spec.listed and not spec.edge:
            return {name: self._padded(start, stop)}
        shapes = self._values.shapes[start:stop]
        # A single number has no axis by which a null could show, so it gets the count 1 or 0.
        shown = (shapes if shapes.shape[1] else self._values.valid[start:stop, None]).astype(np.int64)
        if packing.flat and self._varying == (0,):
            steps = self.flat(start, stop).reshape(shapes[:, 0].sum(), *self._least[1:])
            batch = {name: rounded(steps, [0], spec.pad, packing)} | flat_entries(name, shapes[:, 0], packing)
        elif self._varying == (0,):
            batch = packed(name, self._padded(start, stop, packing), shown, (0,), spec.pad, packing)
        else:
            batch = packed(name, self._padded(start, stop), shown, self._varying, spec.pad, packing)
        if spec.ragged or spec.listed:
            batch[f"{name}_shape"] = shown
        if spec.listed:
            batch[f"{name}_lengths"] = self._item_lengths(start, stop)
        if spec.edge and packing.flat and not spec.single:
            batch[f"{name}_valid"] = rounded(self._inside(start, stop), [0], False, packing)
        elif spec.edge:
            batch[f"{name}_valid"] = self._valid(start, stop, packing)
        return batch

    def _lists(self, start: int, stop: int, packing: Packing) -> dict[str, Array]:
        """A batch whose examples are lists: its axes are the batch, the list, and those of an item."""
        name, spec, (first, last) = self._name, self._spec, self._first_items[[start, stop]]
        counts, shapes = np.diff(self._first_items[start : stop + 1]), self._items.shapes[first:last]
        owners, slots = np.repeat(np.arange(stop - start), counts), counting(counts)

        def listed(items: Array, pad: Any) -> Array:
            values = np.full((stop - start, counts.max(initial=0), *items.shape[1:]), pad, items.dtype)
            values[owners, slots] = items
            return values

        sizes = np.zeros((stop - start, 1 + shapes.shape[1]), np.int64)
        sizes[:, 0] = counts
        np.maximum.at(sizes[:, 1:], owners, shapes)
        items = self._padded(first, last)
        batch = packed(name, listed(items, spec.pad), sizes, self._varying, spec.pad, packing)
        if packing.masks:
            # Each item has a shape of its own, and may be null.
            present = self._items.valid[first:last]
            if packing.flat:
                batch[f"{name}_mask"] = rounded(present, [0], False, packing)
            else:
                axes = [axis - 1 for axis in self._varying[1:]]
                mask = listed(mask_of(shapes, axes, items.shape) if axes else present, False)
                batch[f"{name}_mask"] = rounded(mask, range(1, mask.ndim), False, packing)
        if spec.edge:
            batch[f"{name}_valid"] = rounded(
                listed(self._valid(first, last, PADDED), False), [1, 2], False, packing
            )
        return batch | {f"{name}_shape": sizes, f"{name}_lengths": self._item_lengths(start, stop)}

    def _item_lengths(self, start: int, stop: int) -> Ints:
        first, last = self._first_items[start], self._first_items[stop]
        counts, shapes = np.diff(self._first_items[start : stop + 1]), self._items.shapes[first:last]
        lengths = np.zeros((stop - start, counts.max(initial=0)), np.int64)
        lengths[np.arange(lengths.shape[1]) < counts[:, None]] = (
            shapes[:, 0] if shapes.shape[1] else self._items.valid[first:last]
        )
        return lengths

    def _valid(self, start: int, stop: int, packing: Packing) -> Flags:
        """`_inside`, with one padded row for each value."""
        if self._spec.single:
            valid = self._values.valid[start:stop].copy()
            valid[valid] = self._inside(start, stop)
            return valid
        lengths = self._values.shapes[start:stop, 0]
        valid = np.arange(packing.rounded(int(lengths.max(initial=0)))) < lengths[:, None]
        valid[valid] = self._inside(start, stop)
        return valid

    def examples(self, start: int, stop: int) -> dict[str, list[Any]]:
        """Examples `start` to `stop`, each an array, a list of arrays or None."""
        name, spec = self._name, self._spec
        entries = {name: self.arrays} | ({f"{name}_valid": self._valid_arrays} if spec.edge else {})
        spans = list(itertools.pairwise(self._first_items[start : stop + 1].tolist())) if spec.listed else []
        if spec.listed and not spec.concat:
            present = list(zip(spans, self._has_list[start:stop], strict=True))
            return {
                entry: [arrays(*span) if there else None for span, there in present]
                for entry, arrays in entries.items()
            }
        found = {entry: arrays(start, stop) for entry, arrays in entries.items()}
        if spec.concat:
            found[f"{name}_lengths"] = [self._items.shapes[a:b, 0].copy() for a, b in spans]
        return found

    def _valid_arrays(self, start: int, stop: int) -> list[Any]:
        valid, there = self._valid(start, stop, PADDED), self._values.valid[start:stop]
        if self._spec.single:
            return [valid[at, ...] if there[at] else None for at in range(stop - start)]
        lengths = self._values.shapes[start:stop, 0]
        return [valid[at, : lengths[at]] if there[at] else None for at in range(stop - start)]

    def pieces(self, most: int) -> Iterator[tuple[int, int]]:
        """All values, in runs of at most `most` bytes or of one larger value."""
        return pieces_of(self._sizes, most, len(self._elements))

    def flat(self, start: int, stop: int) -> Array:
        """Values `start` to `stop`, end to end."""
        values = self._values
        data = values.ranges.read(values.bounds[start], values.bounds[stop])
        flat = data.view(self._stored).astype(self._dtype, copy=False)
        if self._spec.edge == "pad":
            self._pad_outside(flat, *self._items_of(start, stop))
        return flat

    def arrays(self, start: int, stop: int) -> list[Any]:
        """Values `start` to `stop`, each an array or None."""
        flat, edges = self.flat(start, stop), bounds_of(self._elements[start:stop]).tolist()
        shapes, valid = self._values.shapes[start:stop].tolist(), self._values.valid[start:stop]
        rows = zip(edges, edges[1:], shapes, valid, strict=False)
        return [flat[a:b].reshape(shape) if there else None for a, b, shape, there in rows]

    @cached_property
    def _elements(self) -> Ints:
        """How many numbers each value has."""
        elements: Ints = self._values.shapes.prod(axis=1) * self._values.valid
        return elements

    @cached_property
    def _sizes(self) -> Ints:
        return self._elements * self._dtype.itemsize

    @cached_property
    def _step(self) -> list[int] | None:
        """The shape past the first axis, if it is the declared one in every value."""
        shapes = self._values.shapes[self._values.valid]
        return (
            self._least[1:].tolist() if len(self._least) and (shapes[:, 1:] == self._least[1:]).all() else None
        )

    def _items_of(self, start: int, stop: int) -> tuple[int, int]:
        """The items that make up values `start` to `stop`."""
        return (self._first_items[start], self._first_items[stop]) if self._spec.concat else (start, stop)

    def _lengths(self, first: int, last: int) -> Ints:
        """How many steps each of these items has."""
        items = self._items
        return items.valid[first:last].astype(np.int64) if self._spec.single else items.shapes[first:last, 0]

    def _inside(self, start: int, stop: int) -> Flags:
        """For each step of values `start` to `stop`, end to end, whether it lies in its row."""
        first, last = self._items_of(start, stop)
        assert self._items.inside is not None
        lengths = self._lengths(first, last)
        (low, high), steps = np.repeat(self._items.inside[first:last], lengths, axis=0).T, counting(lengths)
        return np.asarray((low <= steps) & (steps < high))

    def _pad_outside(self, flat: Array, first: int, last: int) -> None:
        items, lengths = self._items, self._lengths(first, last)
        assert items.inside is not None
        inside, ends = (
            items.inside[first:last],
            bounds_of(items.shapes[first:last].prod(axis=1) * (lengths > 0)),
        )
        for at in np.flatnonzero(inside[:, 1] - inside[:, 0] < lengths).tolist():
            steps = flat[ends[at] : ends[at + 1]].reshape(lengths[at], (ends[at + 1] - ends[at]) // lengths[at])
            steps[: inside[at, 0]] = steps[inside[at, 1] :] = self._spec.pad

    def _concatenated(self) -> LocatedValues:
        items, firsts = self._items, self._first_items
        owners = np.repeat(np.arange(len(firsts) - 1), np.diff(firsts))[items.valid]
        shapes = self._has_list[:, None] * self._least
        shapes[owners] = items.shapes[items.valid]
        if (shapes[owners, 1:] != items.shapes[items.valid, 1:]).any():
            raise CorruptError(
                f"The plan joins tensors of {self._name!r} that do not fit. Make the plan again."
            )
        shapes[:, 0] = np.diff(bounds_of(items.shapes[:, 0])[firsts])
        return LocatedValues(shapes, self._has_list, items.bounds[firsts], items.ranges)

    def _padded(self, start: int, stop: int, packing: Packing = PADDED) -> Array:
        if self._only_shape is not None and stop > start and packing.pad_to == 1:
            return self.flat(start, stop).reshape(stop - start, *self._only_shape)
        if self._step is not None and stop > start:
            longest = packing.rounded(max(int(self._least[0]), *self._values.shapes[start:stop, 0].tolist()))
            flat = self._filled(start, stop, longest * math.prod(self._step))
            return flat.reshape(stop - start, longest, *self._step)
        shapes, elements = self._values.shapes[start:stop], self._elements[start:stop]
        largest = np.maximum(shapes.max(axis=0, initial=0), self._least).tolist()
        if (elements == math.prod(largest)).all():
            flat = self.flat(start, stop)
        elif len(largest) > 1 and (elements != shapes[:, 0] * math.prod(largest[1:])).any():
            flat = padded(self.arrays(start, stop), largest, self._dtype, self._spec.pad)
        else:
            flat = self._filled(start, stop, math.prod(largest))
        return flat.reshape(stop - start, *largest)

    def _filled(self, start: int, stop: int, length: int) -> Array:
        """Each value and then padding, up to `length` numbers. It serves when only the first axis varies."""
        if len(self._filler) < length:
            self._filler = np.full(length, self._spec.pad, self._dtype)
        sizes, bounds = self._sizes[start:stop], self._values.bounds[start : stop + 1]
        ranges, gaps = self._values.ranges, length * self._dtype.itemsize - sizes
        changed = self._stored != self._dtype or self._spec.edge == "pad"
        if changed or (self._spec.concat and not np.diff(bounds).all()):
            # Padding needs a range to follow, in its own dtype.
            ranges = InMemory.of(self.flat(start, stop).view(np.uint8), bounds_of(sizes)[:-1], sizes)
            bounds = np.arange(len(sizes) + 1)
        elif bounds[-1] - bounds[0] > len(gaps):
            # A value of several ranges is padded after its last.
            gaps, after_values = np.zeros(bounds[-1] - bounds[0], np.int64), gaps
            gaps[bounds[1:] - 1 - bounds[0]] = after_values
        padding = Padding(gaps, self._filler.view(np.uint8).data)
        return ranges.read(bounds[0], bounds[-1], padding).view(self._dtype)


def _least_shape(spec: FetchSpec, columns: Sequence[Column]) -> Ints:
    """A batch keeps the declared size of an axis even if all its values are null."""
    declared = [[axis if isinstance(axis, int) else 0 for axis in column.tensor.shape] for column in columns]
    least: Ints = np.array(declared, np.int64).min(axis=0)
    if spec.cut:
        least[0] = 0
    return least


def _single_steps(name: str, located: LocatedValues) -> LocatedValues:
    """Spans of one step each, without the axis that they were cut from."""
    if (located.shapes[:, 0] != located.valid).any():
        raise CorruptError(f"The plan's spans of {name!r} are not single steps. Make the plan again.")
    return replace(located, shapes=located.shapes[:, 1:])


def _combined(
    found: Sequence[tuple[Column, Ints | slice, LocatedValues]], length: int, axes: int, dtype: np.dtype[Any]
) -> LocatedValues:
    """Values from several columns, and null references, as one run in memory."""
    shapes, counts = np.zeros((length, axes), np.int64), np.ones(length, np.int64)
    valid: Flags = np.zeros(length, bool)
    inside = np.zeros((length, 2), np.int64)
    for _, at, located in found:
        shapes[at], valid[at], counts[at] = located.shapes, located.valid, np.diff(located.bounds)
        if located.inside is not None:
            inside[at] = located.inside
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
    return LocatedValues(shapes, valid, bounds, InMemory(pointers, sizes, owners), inside)
