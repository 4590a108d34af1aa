"""The one routine that turns references into arrays, for look-ups, examples and batches alike."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import CorruptError
from featcache.format.manifests.plan_file import FetchSpec, PlanHeader, reference_columns
from featcache.format.memory import kernel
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
from featcache.format.storage.local import LocalStore
from featcache.format.tensor import DTYPES
from featcache.readers.snapshot.packing import padded, varying_axes
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.readers.tensors.column import Access, Column, lines_of
from featcache.readers.tensors.copier import Jobs, LocalFile, RangeCopier, Ranges
from featcache.readers.tensors.located_values import LocatedValues, combined
from featcache.readers.tensors.ranges import InFiles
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
    """One fetch for a run of examples: located once, then read in any pieces.

    An example has one item, or with lists several. A value is an item, or under `concat` an example's items joined.
    Where a method takes `jobs`, it may only start its copy and add it there. The array is whole once they finish.
    """

    def __init__(
        self,
        name: str,
        spec: FetchSpec,
        sources: Sequence[SnapshotReader],
        table: pa.Table,
        access: Access,
        checksums: bool = True,
    ) -> None:
        self.name = name
        self.spec = spec
        self._dtype = DTYPES[spec.dtype]
        addresses, span, self.first_items = references(name, spec, table)
        columns = [sources[part.source].column(part.column) for part in spec.parts]
        dtypes = [DTYPES[column.tensor.dtype] for column in columns]
        self._stored = dtypes[0] if len(set(dtypes)) == 1 else self._dtype
        self._least = _least_shape(spec, columns)
        self.varying = varying_axes(spec, sources)
        found = []
        for part, at, own in split(spec, sources, addresses):
            cut = Span(span and (span[0][at], span[1][at]), spec.parts[part].stride, spec.edge)
            found.append((dtypes[part], at, columns[part].locate(own, cut, access, checked=checksums)))
            if checksums:
                sources[spec.parts[part].source].check_unless_covered(own, access)
        if len(found) == 1 and isinstance(found[0][1], slice):
            self.items = found[0][2]
        else:
            parts = [(at, located.plain(dtype, self._stored)) for dtype, at, located in found]
            self.items = combined(parts, len(addresses), len(self._least))
        if spec.single:
            self.items, self._least = _single_steps(name, self.items), self._least[1:]
        self.has_list = np.array(table[f"_row:{name}"].is_valid()) if spec.listed else np.empty(0, bool)
        self.values = self._concatenated() if spec.concat else self.items
        shapes = self.values.shapes
        ranges = self.values.ranges
        alike = (
            len(shapes) and self.values.valid.all() and (not shapes.strides[0] or (shapes == shapes[0]).all())
        )
        self._only_shape: list[int] | None = shapes[0].tolist() if alike else None
        self.alike = bool(alike) and not spec.listed
        """Whether all values have one shape, so that a slice of a batch is the batch of those examples."""
        self._as_stored = self._stored == self._dtype and spec.edge != "pad"
        self.size = int(ranges.sizes.sum()) + 32 * len(ranges.sizes)
        """About how many bytes it reads or holds."""
        self.mapped = isinstance(ranges, Ranges) and all(isinstance(one, LocalFile) for one in ranges.sources)
        """Whether its bytes stay in their files until a batch takes them."""

    def fetch(self) -> None:
        """Read now what only a store can read."""
        ranges = self.values.ready()
        self.items, self.values = replace(self.items, ranges=ranges), replace(self.values, ranges=ranges)

    def pieces(self, most: int) -> Iterator[tuple[int, int]]:
        """All values, in runs of at most `most` bytes or of one larger value."""
        return pieces_of(self._elements * self._dtype.itemsize, most, len(self._elements))

    def flat(self, start: int, stop: int, jobs: Jobs | None = None) -> Array:
        """Values `start` to `stop`, end to end."""
        ranges = self.values.ranges
        lines = self.values.lines
        if isinstance(ranges, InFiles):
            ranges = ranges.part(self.values.bounds[start], self.values.bounds[stop])
            data = ranges.staged().read(lines) if lines else ranges.read()
        else:
            size = int(self._elements[start:stop].sum()) * self._stored.itemsize
            data = self._copier.copy(start, stop, size, 0, jobs if self._as_stored else None)
        flat = np.frombuffer(data, self._stored).astype(self._dtype, copy=False)
        if self.spec.edge == "pad":
            self._pad_outside(flat, start, stop)
        return flat

    def arrays(self, start: int, stop: int, jobs: Jobs | None = None) -> list[Any]:
        """Values `start` to `stop`, each an array or None."""
        flat = self.flat(start, stop, jobs)
        shapes = self.values.shapes[start:stop]
        if self._only_shape:
            return list(flat.reshape(stop - start, *self._only_shape))
        edges = bounds_of(self._elements[start:stop]).tolist()
        valid = self.values.valid[start:stop].tolist()
        rows = zip(edges, edges[1:], shapes.tolist(), valid, strict=False)
        return [flat[a:b].reshape(shape) if there else None for a, b, shape, there in rows]

    def padded(self, start: int, stop: int, pad_to: int, jobs: Jobs | None) -> Array:
        """Values `start` to `stop`, padded to the largest, and in their first axis to a multiple of `pad_to`."""
        if self._only_shape is not None and stop > start and pad_to == 1:
            return self._copied(start, stop, (stop - start, *self._only_shape), 0, jobs)
        shapes = self.values.shapes[start:stop]
        if self._step is not None:
            largest = [max([int(self._least[0]), *shapes[:, 0].tolist()]), *self._step]
        else:
            largest = np.maximum(shapes.max(axis=0, initial=0), self._least).tolist()
            if len(largest) > 1 and (self._elements[start:stop] != shapes[:, 0] * math.prod(largest[1:])).any():
                return padded(self.arrays(start, stop), largest, self._dtype, self.spec.pad)
        largest[:1] = [-(-length // pad_to) * pad_to for length in largest[:1]]
        return self._copied(start, stop, (stop - start, *largest), math.prod(largest), jobs)

    def joined(self, start: int, stop: int, steps: int, jobs: Jobs | None) -> Array:
        """Values `start` to `stop`, of which only the first axis varies, end to end and then padded to `steps`."""
        return self._copied(start, stop, (steps, *self._least[1:].tolist()), 0, jobs)

    def inside(self, start: int, stop: int) -> Flags:
        """For each step of values `start` to `stop`, end to end, whether it lies in its row."""
        shapes, inside = self._edges(start, stop)
        low, high = np.repeat(inside, shapes[:, 0], axis=0).T
        steps = counting(shapes[:, 0])
        return np.asarray((low <= steps) & (steps < high))

    def _copied(self, start: int, stop: int, shape: tuple[int, ...], slot: int, jobs: Jobs | None) -> Array:
        """An array of `shape`: the values, each padded to `slot` numbers unless that is 0, and then padding."""
        count = math.prod(shape)
        width = self._dtype.itemsize
        if self._as_stored and isinstance(self.values.ranges, Ranges):
            copier = self._copier
        elif len(flat := self.flat(start, stop)) == count:
            return flat.reshape(shape)
        else:
            ranges = Ranges.end_to_end(flat.view(np.uint8), self._elements[start:stop] * width)
            copier, start, stop = RangeCopier(ranges, np.arange(stop - start + 1), self._fill), 0, stop - start
        return np.ndarray(shape, self._dtype, copier.copy(start, stop, count * width, slot * width, jobs))

    @cached_property
    def _copier(self) -> RangeCopier:
        return RangeCopier(self.values.ready(), self.values.bounds, self._fill, self.values.lines)

    @cached_property
    def _fill(self) -> bytes:
        return np.full(1, self.spec.pad, self._dtype).tobytes()

    @cached_property
    def _elements(self) -> Ints:
        """How many numbers each value has."""
        elements: Ints = self.values.shapes.prod(axis=1) * self.values.valid
        return elements

    @cached_property
    def _step(self) -> list[int] | None:
        """The shape past the first axis, if it is the declared one in every value."""
        shapes = self.values.shapes[self.values.valid]
        return (
            self._least[1:].tolist() if len(self._least) and (shapes[:, 1:] == self._least[1:]).all() else None
        )

    def _edges(self, start: int, stop: int) -> tuple[Ints, Ints]:
        """The `shapes` and `inside` of the items that make up values `start` to `stop`."""
        assert self.items.inside is not None
        items = slice(*self.first_items[[start, stop]]) if self.spec.concat else slice(start, stop)
        return self.items.shapes[items], self.items.inside[items]

    def _pad_outside(self, flat: Array, start: int, stop: int) -> None:
        shapes, inside = self._edges(start, stop)
        ends = bounds_of(shapes.prod(axis=1))
        for at in np.flatnonzero(inside[:, 1] - inside[:, 0] < shapes[:, 0]).tolist():
            steps = flat[ends[at] : ends[at + 1]].reshape(shapes[at])
            steps[: inside[at, 0]] = steps[inside[at, 1] :] = self.spec.pad

    def _concatenated(self) -> LocatedValues:
        items = self.items
        firsts = self.first_items
        owners = np.repeat(np.arange(len(firsts) - 1), np.diff(firsts))[items.valid]
        shapes = self.has_list[:, None] * self._least
        shapes[owners] = items.shapes[items.valid]
        if (shapes[owners, 1:] != items.shapes[items.valid, 1:]).any():
            raise CorruptError(f"The plan joins tensors of {self.name!r} that do not fit. Make the plan again.")
        shapes[:, 0] = np.diff(bounds_of(items.shapes[:, 0])[firsts])
        return LocatedValues(shapes, self.has_list, items.bounds[firsts], items.ranges, lines=items.lines)


def needs_no_thread(header: PlanHeader, sources: Sequence[SnapshotReader]) -> bool:
    """Whether the kernel does all the work on these tensors, so that a Python thread would only be in the way."""
    for spec in header.fetches.values():
        if (
            (spec.listed and not spec.concat)
            or spec.edge == "pad"
            or varying_axes(spec, sources) not in ((), (0,))
        ):
            return False
        for part in spec.parts:
            tensor = sources[part.source].header.schema.tensors[part.column]
            decoded = tensor.encoding == "int8" and len(spec.parts) == 1 and lines_of(tensor, spec.cut)
            if tensor.dtype != spec.dtype or not (tensor.encoding in ("list", "bytes") or decoded):
                return False
    return kernel.compiled is not None and all(
        isinstance(source.header.store, LocalStore) for source in sources
    )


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
