"""The kernel without a compiler. Its classes and their arguments are those of kernel/module.c.

It maps no file, because only compiled code can survive a mapped file that shrinks.
"""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from featcache.format.memory.numpy_int8 import decode
from featcache.format.memory.rows import Buffer, Ints, bounds_of
from featcache.format.storage.local import move_all
from featcache.format.tensor import DTYPES, line_bytes

DECODED_DTYPES = ("float32", "float16", "bfloat16")
"""By the number that a `Copier` is given."""
CUT_SHORT = -1
"""In place of an errno: the file has fewer bytes than it should."""
DAMAGED = -2
"""A block does not match its checksum."""
CHANGED = -3
"""The file has been written to since it was first opened. Only a new `File` can read it."""
BLOCK_BYTES = 4096
SUM_BYTES = 4
CHECKED_BYTES = 1 << 20
"""A longer range is checked in pieces, since its blocks are read into memory of their own."""
KEPT_DESCRIPTORS = 32
MOST_ROWS = 128
ADVICE_BYTES = 128 << 10
"""Linux cuts each piece of advice down to the device's read-ahead size."""
CopyFailure = tuple[int, int]
"""The number of a source, and an errno or what stands in for one."""


class File:
    """A data file of this many bytes. If it is `mappable`, the compiled kernel maps it when it is first used."""

    def __init__(self, path: str, size: int, mappable: bool) -> None:
        self.path = path
        self.size = size
        self.covered = 0
        self._modified: int | None = None
        self._changed = False

    def cover(self, covered: int, salt: int) -> None:
        """Say that the first `covered` bytes are followed by their checksums, before anything checks the file."""
        blocks = -(-covered // BLOCK_BYTES)
        if not 0 < covered <= self.size - blocks * SUM_BYTES:
            raise ValueError("the checksums lie outside the file")
        if not self.covered:
            self._sound = bytearray(blocks)
            self._salt = salt
            self.covered = covered

    def open(self) -> int:
        descriptor = os.open(self.path, os.O_RDONLY)
        if self._modified is None:
            self._modified = os.fstat(descriptor).st_mtime_ns
        return descriptor

    def compare(self, descriptor: int) -> int:
        """0 if the file still has its size and its time, or else why not."""
        status = os.fstat(descriptor)
        self._changed |= status.st_mtime_ns != self._modified
        if status.st_size < self.size:
            return CUT_SHORT
        return CHANGED if self._changed else 0

    def is_known(self, offset: int, size: int) -> bool:
        """Whether a range needs no check, since its blocks have been found right or have no checksums."""
        return (
            not self.covered
            or self._sound.find(0, offset // BLOCK_BYTES, -(-(offset + size) // BLOCK_BYTES)) < 0
        )

    def read_checked(self, descriptor: int, offset: int, to: memoryview) -> bool:
        """Read the blocks around a range, and tell whether they are right."""
        blocks = range(offset // BLOCK_BYTES, -(-(offset + len(to)) // BLOCK_BYTES))
        start = blocks.start * BLOCK_BYTES
        data = memoryview(bytearray(min(blocks.stop * BLOCK_BYTES, self.covered) - start))
        stored = np.empty(len(blocks), "<u4")
        move_all(os.preadv, descriptor, [data], start)
        move_all(os.preadv, descriptor, [stored.data.cast("B")], self.covered + blocks.start * SUM_BYTES)
        hashes = (xxh3_128_digest(data[at : at + BLOCK_BYTES]) for at in range(0, len(data), BLOCK_BYTES))
        if b"".join(one[:SUM_BYTES] for one in hashes) != (stored ^ np.uint32(self._salt)).tobytes():
            return False
        self._sound[blocks.start : blocks.stop] = b"\1" * len(blocks)
        to[:] = data[offset - start :][: len(to)]
        return True


class Job:
    """Work that has begun. Its output may be used once `wait` has returned None."""

    def __init__(self, work: Callable[[], CopyFailure | None]) -> None:
        self.wait = functools.cache(work)


class Copier:
    """Range i is `sizes[i]` bytes at `offsets[i]` of `sources[which[i]]`, which is a buffer or a `File`.

    Value i is ranges `bounds[i]` to `bounds[i + 1]`. Padding repeats the bytes of `fill`. `cold` is 1 if the
    files are probably not in the page cache, and 2 if reads may also go past it. `ring` allows io_uring for both.
    With `checks`, bytes are compared with their file's block checksums the first time that they are read.
    With a `width`, ranges are int8 lines of that many values, which are decoded to the `dtype`-th of `DECODED_DTYPES`.
    """

    def __init__(
        self,
        sources: Sequence[Any],
        which: Ints,
        offsets: Ints,
        sizes: Ints,
        bounds: Ints,
        fill: bytes,
        cold: int,
        ring: bool,
        checks: bool,
        width: int,
        dtype: int,
        threads: int,
    ) -> None:
        self._sources = [one if isinstance(one, File) else np.frombuffer(one, np.uint8).data for one in sources]
        used = sizes != 0
        self._ranges = np.stack([which * used, offsets * used, sizes], axis=1)
        self._bounds = bounds
        self._checks = checks
        limits = np.array([*map(self._end_of, self._sources), 0])
        if (
            self._ranges.min(initial=0) < 0
            or (self._ranges[:, 1] > limits[np.minimum(self._ranges[:, 0], len(sources))] - sizes).any()
        ):
            raise ValueError("a range lies outside its source")
        self._fill = fill
        self._cold = cold
        self._width = width
        self._dtype = DECODED_DTYPES[dtype]
        decoded = sizes // line_bytes(width) * width * DTYPES[self._dtype].itemsize if width else sizes
        self._ends = bounds_of(decoded)
        self._descriptors: dict[int, int] = {}
        weakref.finalize(self, _close, self._descriptors)

    def _end_of(self, source: File | memoryview) -> int:
        if not isinstance(source, File):
            return len(source)
        return source.covered if self._checks and source.covered else source.size

    def start(self, out: Any, first: int, last: int, slot: int) -> Job:
        """Fill `out` with values `first` to `last`, each padded to `slot` bytes unless that is 0, and then padding."""
        target = np.frombuffer(out, np.uint8)
        bounds = self._bounds[first : last + 1]
        ranges = self._ranges[bounds[0] : bounds[-1]]
        ends = self._ends[bounds[0] : bounds[-1] + 1]
        starts = self._ends[bounds] - ends[0]
        places = ends[:-1] - ends[0]
        if (slot * (last - first) or starts[-1]) > len(target) or 0 < slot < np.diff(starts).max(initial=0):
            raise ValueError("the values do not fit the output")
        if slot:
            places = places + np.repeat(np.arange(last - first) * slot - starts[:-1], np.diff(bounds))
        if self._cold:
            self._advise(ranges)

        def work() -> CopyFailure | None:
            if starts[-1] < len(target):
                target.view(f"u{len(self._fill)}")[:] = int.from_bytes(self._fill, "little")
            if not self._width:
                return self._copy(ranges, target, places)
            stored = np.empty(ranges[:, 2].sum(), np.uint8)
            failure = self._copy(ranges, stored, bounds_of(ranges[:, 2])[:-1])
            counts = np.array([len(stored) // line_bytes(self._width) * self._width])
            data = decode(stored, np.array([self._width]), counts, DTYPES[self._dtype]).view(np.uint8)
            for place, start, stop in zip(places, ends[:-1] - ends[0], ends[1:] - ends[0], strict=True):
                target[place : place + stop - start] = data[start:stop]
            return failure

        return Job(work)

    def hash(self, out: Any) -> Job:
        """Fill `out` with the XXH3-128 of each range's stored bytes."""

        def work() -> CopyFailure | None:
            found = []
            for source, offset, size in self._ranges.tolist():
                if size and isinstance(memory := self._sources[source], memoryview):
                    view = memory[offset : offset + size]
                else:
                    view = np.empty(size, np.uint8).data
                    if size and (failure := self._read(source, offset, view)):
                        return failure
                found.append(xxh3_128_digest(view))
            np.frombuffer(out, np.uint8).data[:] = b"".join(found)
            return self._confirm(self._ranges)

        return Job(work)

    def _copy(self, ranges: Ints, target: Buffer, places: Ints) -> CopyFailure | None:
        sizes = ranges[:, 2]
        view = target.data
        if len(self._sources) == 1 and isinstance(memory := self._sources[0], memoryview) and sizes.any():
            size = int(sizes[0])
            if (sizes == size).all() and len(target) == size * len(sizes) and size < 1 << 16:
                rows = np.ndarray(len(memory) - size + 1, f"V{size}", memory, strides=(1,))
                target.view(rows.dtype)[:] = rows[ranges[:, 1]]
                return None
        for (source, offset, size), place in zip(ranges.tolist(), places.tolist(), strict=True):
            if size and (failure := self._read(source, offset, view[place : place + size])):
                return failure
        return self._confirm(ranges)

    def _confirm(self, ranges: Ints) -> CopyFailure | None:
        for source in set(ranges[ranges[:, 2] > 0, 0].tolist()):
            if isinstance(file := self._sources[source], File):
                try:
                    with self._opened(source) as descriptor:
                        if problem := file.compare(descriptor):
                            return source, problem
                except (EOFError, OSError) as error:
                    return _failure(source, error)
        return None

    def _read(self, source: int, offset: int, to: memoryview) -> CopyFailure | None:
        if isinstance(memory := self._sources[source], memoryview):
            to[:] = memory[offset : offset + len(to)]
            return None
        try:
            if self._checks and not memory.is_known(offset, len(to)):
                with self._opened(source) as descriptor:
                    for at in range(0, len(to), CHECKED_BYTES):
                        if not memory.read_checked(descriptor, offset + at, to[at : at + CHECKED_BYTES]):
                            return source, DAMAGED
                return None
            if source not in self._descriptors or os.preadv(self._descriptors[source], [to], offset) < len(to):
                with self._opened(source) as descriptor:
                    move_all(os.preadv, descriptor, [to], offset)
        except (EOFError, OSError) as error:
            return _failure(source, error)
        return None

    def _advise(self, ranges: Ints) -> None:
        """Have the operating system start reading. A failure is left for the read to report."""
        for source, offset, size in ranges.tolist() if hasattr(os, "posix_fadvise") else ():
            if size and isinstance(self._sources[source], File):
                with contextlib.suppress(OSError), self._opened(source) as descriptor:
                    for at in range(0, size, ADVICE_BYTES):
                        os.posix_fadvise(
                            descriptor, offset + at, min(ADVICE_BYTES, size - at), os.POSIX_FADV_WILLNEED
                        )

    @contextlib.contextmanager
    def _opened(self, source: int) -> Iterator[int]:
        file = self._sources[source]
        kept = self._descriptors
        assert isinstance(file, File)
        descriptor = kept[source] if source in kept else file.open()
        if len(kept) < KEPT_DESCRIPTORS:
            kept.setdefault(source, descriptor)
        try:
            yield descriptor
        finally:
            if kept.get(source) != descriptor:
                os.close(descriptor)


def read_rows(
    out: Any, files: list[File], offsets: list[int], size: int, cold: int, checks: bool, width: int, dtype: int
) -> int:
    """Fill `out` with up to `MOST_ROWS` ranges of one size, as a `Copier` would. Return 0 or a failure's errno."""
    bounds = np.arange(len(files) + 1)
    ranges = bounds[:-1], np.array(offsets), np.full(len(files), size)
    copier = Copier(files, *ranges, bounds, b"\0", 0, False, checks, width, dtype, 0)
    failure = copier.start(out, 0, len(files), 0).wait()
    return failure[1] if failure else 0


def _failure(source: int, error: EOFError | OSError) -> CopyFailure:
    return source, getattr(error, "errno", None) or CUT_SHORT


def _close(descriptors: dict[int, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)
