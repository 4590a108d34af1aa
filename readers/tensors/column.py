"""From the addresses of rows to the byte ranges of one tensor column."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Literal

import numpy as np
import pyarrow as pa
import zstandard

from featcache.format.memory.kernel import intervals_of
from featcache.format.memory.rows import (
    SMALL_VALUE,
    Buffer,
    Flags,
    Ints,
    Values,
    ints_of,
    places_of,
    shapes_of,
)
from featcache.format.storage.local import LocalStore
from featcache.format.tensor import (
    DTYPES,
    Tensor,
    fixed_bytes,
    is_regular,
    named_axes,
    prefix_bytes,
    stored_bytes,
)
from featcache.readers.tensors import many_groups
from featcache.readers.tensors.copier import Jobs, Lines, RangeCopier, Ranges
from featcache.readers.tensors.located_values import LocatedValues
from featcache.readers.tensors.open_files import OpenFiles
from featcache.readers.tensors.ranges import InFiles
from featcache.readers.tensors.row_groups import RowGroupTable
from featcache.readers.tensors.spans import Int8Steps, Span, steps_of

UNKNOWN = -1
INDIRECT = -2
Access = Literal["once", "warm", "cold", "direct", "later"]
"""`once` is a look-up. The others are a stream, whose bytes are likely to be in the page cache, are not, would not
stay there either, or are to be read by the store as a step of their own."""
STREAMS = ("warm", "cold", "direct")
LARGE_VALUE = 8 << 20
"""A look-up reads such a value, which costs less than mapping its pages for one use."""


class Column:
    def __init__(self, open_files: OpenFiles, name: str) -> None:
        self.open_files = open_files
        self.name = name
        self.tensor = open_files.header.schema.tensors[name]
        self.ends = np.full(len(open_files.file_of), UNKNOWN)
        """Where each row group's chunk ends in its file, or else `UNKNOWN` or `INDIRECT`."""
        self.layout = None
        if not is_regular(self.tensor):
            fields = pa.schema([(n, pa.int64()) for n in ("_offset", "_size", *named_axes(self.tensor))])
            load = functools.partial(open_files.layout, name)
            load_many = functools.partial(many_groups.layouts, open_files, name, self.ends)
            self.layout = RowGroupTable(open_files.header.store, fields, open_files.bounds, load, load_many)

    def prepare(self, groups: Flags) -> None:
        """Do now, and once for all workers, what reading these row groups in any order would need."""
        if self.layout is not None:
            self.layout.mapped(groups)
        self._chunk_ends(np.flatnonzero(groups))

    def shapes(self, addresses: Ints) -> tuple[Ints, Flags]:
        """The shapes of whole values, and which are not null. No tensor is read."""
        _, sizes, shapes = self._lay_out(addresses, None)
        return shapes, sizes >= 0

    def values(self, addresses: Ints, *, checked: bool = False) -> Values:
        """Whole values, which the store reads now. Those of an int8 tensor stay as they are stored."""
        found = self.locate(addresses, Span(), "later", checked=checked, as_stored=True)
        ranges = found.ranges
        if isinstance(ranges, InFiles) and len(addresses) and ranges.sizes.mean() < SMALL_VALUE:
            ranges = ranges.staged()
        return Values.packed(ranges.read(), ranges.sizes, found.valid)

    def hashes(self, addresses: Ints, access: Access, jobs: Jobs) -> tuple[Buffer, Flags]:
        """The hashes of whole values, once `jobs` have finished, and which values are not null."""
        found = self.locate(addresses, Span(), access, checked=False, as_stored=True)
        return RangeCopier(found.ready(), found.bounds[:1]).hashes(jobs), found.valid

    def locate(
        self, addresses: Ints, span: Span, access: Access, *, checked: bool, as_stored: bool = False
    ) -> LocatedValues:
        """Where the steps of `span` lie, for the value at each address.

        If they are `checked`, they are compared with their block checksums when they are read, in files that have any.
        """
        groups = intervals_of(self.open_files.bounds, addresses)
        offsets, stored, shapes = self._lay_out(addresses, groups)
        valid = stored >= 0
        sizes = stored if self.layout is None else stored_bytes(self.tensor, shapes) * valid
        whole = self._whole_values(groups, offsets, stored, sizes, access, checked)
        cut = span.edges is not None or span.stride > 1
        decoding = self.tensor.encoding == "int8" and not as_stored
        lines = lines_of(self.tensor, cut) if decoding else None
        found = LocatedValues(shapes, valid, np.arange(len(stored) + 1), whole, None, lines)
        if cut or (decoding and not lines):
            return self._steps(found, span, access, decoding)
        return replace(found, ranges=_readied(whole, access))

    def _steps(self, whole: LocatedValues, span: Span, access: Access, decoding: bool) -> LocatedValues:
        """A span of whole values. When `decoding` int8 lines that the kernel cannot, it decodes them now."""
        shapes = whole.shapes.copy()
        frame = shapes[:, 1:].prod(axis=1) * DTYPES[self.tensor.dtype].itemsize
        what = f"{self.name!r} in {self.open_files.header.url}"
        steps = steps_of(span, whole.shapes[:, 0], whole.valid, frame, what)
        shapes[:, 0] = steps.lengths
        owners = steps.owners
        int8 = Int8Steps.of(self.tensor, shapes[owners], steps.firsts, steps.counts) if decoding else None
        skips = int8.skips if int8 else steps.firsts * frame[owners]
        sizes = int8.sizes if int8 else steps.counts * frame[owners]
        # A row of no steps has none that could stand in for those outside it, so zeros do.
        held = sizes if steps.inside is None else np.minimum(sizes, whole.ranges.sizes[owners])
        ranges = _readied(whole.ranges.within(owners, skips, held), access)
        found = LocatedValues(shapes, whole.valid, steps.bounds, ranges, steps.inside, whole.lines)
        if held is not sizes and (held != sizes).any():
            found = replace(found, ranges=_with_zeros(found.ready(), sizes))
        if int8 and not whole.lines:
            found = replace(found, ranges=Ranges.of(*int8.decoded(found.ready().read())))
        return found

    def _whole_values(
        self, groups: Ints, offsets: Ints, stored: Ints, sizes: Ints, access: Access, checked: bool
    ) -> Ranges | InFiles:
        """A range for each value: in its file, or else in memory if it is compressed or only pyarrow can decode it."""
        ends = self._chunk_ends(groups)
        files = self.open_files.file_of[groups]
        if checked:
            many_groups.learn_covered(self.open_files, files)
        direct = ends != INDIRECT
        if self.tensor.encoding != "zstd" and direct.all():
            return InFiles(self.open_files, files, ends + offsets, sizes, checked)
        stored = np.maximum(stored, 0)
        ranges = InFiles(self.open_files, files, (ends + offsets) * direct, stored * direct, checked)
        views = Values.packed(_readied(ranges, access).read(), ranges.sizes, direct).views()
        indirect = np.flatnonzero(~direct)
        for group, places in places_of(groups[indirect]):
            tail = self.open_files.decoded(self.name, group, checked)
            for at in indirect[places].tolist():
                views[at] = tail[len(tail) + offsets[at] :][: stored[at]].copy().data
        return Ranges.end_to_end(self._unpacked(groups, views, sizes), sizes)

    def _lay_out(self, addresses: Ints, groups: Ints | None) -> tuple[Ints, Ints, Ints]:
        """Each value's offset from the end of its chunk, stored size (-1 if null) and shape."""
        if self.layout is not None:
            table = self.layout.take(addresses)
            sizes = ints_of(table["_size"])
            shapes = shapes_of(self.tensor, table)
            shapes[sizes < 0] = 0
            return ints_of(table["_offset"]), sizes, shapes
        size = fixed_bytes(self.tensor)
        prefix = prefix_bytes(self.tensor)
        following = addresses if groups is None else self.open_files.bounds[1:][groups] - addresses
        shapes = np.broadcast_to(
            np.array(self.tensor.shape, np.int64), (len(addresses), len(self.tensor.shape))
        )
        return prefix - following * (size + prefix), np.full(len(addresses), size), shapes

    def _chunk_ends(self, groups: Ints) -> Ints:
        open_files = self.open_files
        ends: Ints = self.ends[groups]
        if not (ends == UNKNOWN).any():
            return ends

        def unknown_files() -> Ints:
            return np.flatnonzero(np.bincount(open_files.file_of[groups[self.ends[groups] == UNKNOWN]]))

        def learn(file: int) -> None:
            reader = open_files.reader(file)
            first = open_files.first_group[file]
            found = [reader.chunk_end(at, self.name) for at in range(len(reader.file.groups))]
            self.ends[first : first + len(found)] = [INDIRECT if end is None else end for end in found]

        if self.layout is None:
            many_groups.learn_ends(open_files, self.name, self.ends, unknown_files())
        for _ in open_files.header.store.each(learn, unknown_files().tolist()):
            pass
        return self.ends[groups]

    def _unpacked(self, groups: Ints, views: list[memoryview], sizes: Ints) -> Buffer:
        """Stored values end to end, decompressed if they are compressed."""
        values = Values.packed(np.empty(sizes.sum(), np.uint8), sizes, sizes > 0)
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
        return values.data


def _decompress(decompressor: zstandard.ZstdDecompressor, frame: memoryview, out: memoryview) -> None:
    """Fill `out` exactly, whatever size the frame claims."""
    with decompressor.stream_reader(frame) as reader:
        if reader.readinto(out) != len(out) or reader.read(1):
            raise zstandard.ZstdError("its size is not that of its shape")


def lines_of(tensor: Tensor, cut: bool) -> Lines | None:
    """For an int8 tensor whose ranges are whole lines of one width, which the kernel decodes as it copies."""
    width = tensor.shape[-1]
    return Lines(width, tensor.dtype) if isinstance(width, int) and (len(tensor.shape) > 1 or not cut) else None


def _with_zeros(ranges: Ranges, sizes: Ints) -> Ranges:
    """Ranges that do not have their size are replaced with as many zeros."""
    whole = ranges.sizes == sizes
    sources = [*ranges.sources, np.zeros(sizes.max(), np.uint8)]
    which = np.where(whole, ranges.which, len(ranges.sources))
    return replace(ranges, sources=sources, which=which, offsets=ranges.offsets * whole, sizes=sizes)


def _readied(ranges: Ranges | InFiles, access: Access) -> Ranges | InFiles:
    """Choose how the bytes will travel: by the store's reads, or from a file system by the kernel's."""
    if isinstance(ranges, Ranges) or not len(ranges.sizes):
        return ranges
    store = ranges.open_files.header.store
    if access == "later":
        if ranges.checked and store.remote:
            ranges.fetch_sums()
        return ranges
    if not isinstance(store, LocalStore):
        return ranges if access == "once" else ranges.staged()
    if access == "once":
        mapped = ranges.open_files.fits_memory and ranges.sizes.max() < LARGE_VALUE
        access = "warm" if mapped else "cold"
    return ranges.local(cold=STREAMS.index(access))
