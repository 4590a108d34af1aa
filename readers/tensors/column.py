"""From the addresses of rows to the byte ranges of one tensor column."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import zstandard

from featcache.format.memory.rows import (
    SMALL_VALUE,
    Flags,
    Ints,
    Values,
    ints_of,
    places_of,
    shapes_of,
)
from featcache.format.tensor import DTYPES, fixed_bytes, is_regular, named_axes, prefix_bytes, stored_bytes
from featcache.readers.tensors.int8_steps import Int8Steps
from featcache.readers.tensors.open_files import OpenFiles
from featcache.readers.tensors.ranges import InFiles, InMemory, Ranges
from featcache.readers.tensors.row_groups import RowGroupTable
from featcache.readers.tensors.spans import Span, steps_of

UNKNOWN, INDIRECT = -1, -2
Access = Literal["once", "warm", "cold", "later"]
"""`once` is a look-up. The others are a stream, whose bytes are or are not likely to be in the page cache, or
are in a bucket and will be fetched as a step of their own."""
SMALL_RANGE = 16 << 10


@dataclass(frozen=True, slots=True)
class LocatedValues:
    """Value i has `shapes[i]` (zeros if it is null), and is ranges `bounds[i]` to `bounds[i + 1]`."""

    shapes: Ints
    valid: Flags
    bounds: Ints
    ranges: Ranges
    inside: Ints | None = None
    """With an `edge`: the first and the end of each value's steps that lie in its row."""


class Column:
    def __init__(self, open_files: OpenFiles, name: str) -> None:
        self.open_files, self.name, self.tensor = open_files, name, open_files.header.schema.tensors[name]
        self._ends = np.full(len(open_files.file_of), UNKNOWN)
        self._layout = None
        if not is_regular(self.tensor):
            fields = pa.schema([(n, pa.int64()) for n in ("_offset", "_size", *named_axes(self.tensor))])
            load = functools.partial(open_files.layout, name)
            self._layout = RowGroupTable(open_files.header.store, fields, open_files.bounds, load)

    def prepare(self, groups: Flags) -> None:
        """Do now, and once for all workers, what reading these row groups in any order would need."""
        if self._layout is not None:
            self._layout.mapped(groups)
        self._chunk_ends(np.flatnonzero(groups))

    def shapes(self, addresses: Ints) -> tuple[Ints, Flags]:
        """The shapes of whole values, and which are not null. No tensor is read."""
        _, sizes, shapes = self._lay_out(addresses, None)
        return shapes, sizes >= 0

    def values(self, addresses: Ints) -> Values:
        """Whole values, read now. Those of an int8 tensor stay as they are stored."""
        found = self.locate(addresses, Span(), "once", as_stored=True)
        ranges = found.ranges
        if isinstance(ranges, InFiles) and len(addresses) and ranges.sizes.mean() < SMALL_VALUE:
            ranges = ranges.staged()
        return Values.packed(ranges.read(0, len(addresses)), ranges.sizes, found.valid)

    def locate(self, addresses: Ints, span: Span, access: Access, *, as_stored: bool = False) -> LocatedValues:
        """Where the steps of `span` lie, for the value at each address."""
        groups = np.searchsorted(self.open_files.bounds, addresses, "right") - 1
        offsets, stored, shapes = self._lay_out(addresses, groups)
        valid, itemsize = stored >= 0, DTYPES[self.tensor.dtype].itemsize
        whole_sizes = stored if self._layout is None else stored_bytes(self.tensor, shapes) * valid
        skips, sizes, bounds = np.zeros_like(stored), whole_sizes, np.arange(len(stored) + 1)
        owners: Ints | slice = slice(None)
        inside, int8, decoding = None, None, self.tensor.encoding == "int8" and not as_stored
        if span.edges is not None or span.stride > 1 or decoding:
            frame = shapes[:, 1:].prod(axis=1) * itemsize
            steps = steps_of(span, shapes[:, 0], valid, frame, f"{self.name!r} in {self.open_files.header.url}")
            shapes = shapes.copy()
            shapes[:, 0], bounds, owners, inside = steps.lengths, steps.bounds, steps.owners, steps.inside
            skips, sizes = steps.firsts * frame[owners], steps.counts * frame[owners]
            if decoding:
                int8 = Int8Steps.of(self.tensor, shapes[owners], steps.firsts, steps.counts)
                skips, sizes = int8.skips, int8.sizes
        # A row of no steps has none that could stand in for those outside it.
        held = sizes if inside is None else np.minimum(sizes, whole_sizes[owners])
        ends = self._chunk_ends(groups)
        ranges: Ranges
        if self.tensor.encoding == "zstd" or (ends == INDIRECT).any():
            values = self._unpacked(groups, ends, offsets, np.maximum(stored, 0), whole_sizes)
            ranges = InMemory.of(values.data, values.starts[owners] + skips, held)
        else:
            files = self.open_files.file_of[groups][owners]
            ranges = _readied(InFiles(self.open_files, files, (ends + offsets)[owners] + skips, held), access)
        if held is not sizes and (held != sizes).any():
            ranges, zeros = (
                ranges.staged() if isinstance(ranges, InFiles) else ranges,
                np.zeros(sizes.max(), "u1"),
            )
            pointers = np.where(held == sizes, ranges.pointers, zeros.ctypes.data)
            ranges = InMemory(pointers, sizes, [*ranges.owners, zeros])
        if int8:
            ranges = ranges.staged() if isinstance(ranges, InFiles) and len(sizes) else ranges
            ranges = InMemory.of(*int8.decoded(ranges.read(0, len(sizes))))
        return LocatedValues(shapes, valid, bounds, ranges, inside)

    def _lay_out(self, addresses: Ints, groups: Ints | None) -> tuple[Ints, Ints, Ints]:
        """Each value's offset from the end of its chunk, stored size (-1 if null) and shape."""
        if self._layout is not None:
            table = self._layout.take(addresses)
            sizes, shapes = ints_of(table["_size"]), shapes_of(self.tensor, table)
            shapes[sizes < 0] = 0
            return ints_of(table["_offset"]), sizes, shapes
        size, prefix = fixed_bytes(self.tensor), prefix_bytes(self.tensor)
        following = addresses if groups is None else self.open_files.bounds[1:][groups] - addresses
        shapes = np.broadcast_to(
            np.array(self.tensor.shape, np.int64), (len(addresses), len(self.tensor.shape))
        )
        return prefix - following * (size + prefix), np.full(len(addresses), size), shapes

    def _chunk_ends(self, groups: Ints) -> Ints:
        ends: Ints = self._ends[groups]
        if (unknown := ends == UNKNOWN).any():
            open_files = self.open_files

            def learn(file: int) -> None:
                reader, first = open_files.reader(file), open_files.first_group[file]
                found = [reader.chunk_end(at, self.name) for at in range(len(reader.file.groups))]
                self._ends[first : first + len(found)] = [INDIRECT if end is None else end for end in found]

            for _ in open_files.header.store.each(
                learn, np.unique(open_files.file_of[groups[unknown]]).tolist()
            ):
                pass
            ends = self._ends[groups]
        return ends

    def _unpacked(self, groups: Ints, ends: Ints, offsets: Ints, stored: Ints, sizes: Ints) -> Values:
        """Whole values that are compressed, or in chunks that only pyarrow can decode."""
        direct = ends != INDIRECT
        ranges = InFiles(
            self.open_files, self.open_files.file_of[groups], (ends + offsets) * direct, stored * direct
        )
        views = Values.packed(ranges.read(0, len(groups)), ranges.sizes, direct).views()
        indirect = np.flatnonzero(~direct)
        for group, places in places_of(groups[indirect]):
            tail = self.open_files.decoded(self.name, group)
            for at in indirect[places].tolist():
                views[at] = tail[len(tail) + offsets[at] :][: stored[at]].copy().data
        values = Values.packed(np.empty(sizes.sum(), np.uint8), sizes, stored > 0)
        decompressor = zstandard.ZstdDecompressor()
        for group, view, out in zip(groups.tolist(), views, values.views(), strict=True):
            if self.tensor.encoding != "zstd":
                out[:] = view
            elif len(out):
                try:
                    _decompress(decompressor, view, out)
                except zstandard.ZstdError as error:
                    with self.open_files.open(group)[0].as_corrupt_error():
                        raise ValueError(f"a value of {self.name!r} does not decompress ({error})") from None
        return values


def _decompress(decompressor: zstandard.ZstdDecompressor, frame: memoryview, out: memoryview) -> None:
    """Fill `out` exactly, whatever size the frame claims."""
    with decompressor.stream_reader(frame) as reader:
        if reader.readinto(out) != len(out) or reader.read(1):
            raise zstandard.ZstdError("its size is not that of its shape")


def _readied(ranges: InFiles, access: Access) -> Ranges:
    """Choose how the bytes will travel. Look-ups use no map, since a mapped file that shrinks is fatal."""
    store = ranges.open_files.header.store
    if access in ("once", "later") or not len(ranges.sizes):
        return ranges
    if store.remote:
        return ranges.staged()
    mapped = ranges.mapped() if ranges.open_files.mappable else None
    if access == "cold":
        ranges.advise()
    return mapped or (ranges.staged() if ranges.sizes.mean() < SMALL_RANGE else ranges)
