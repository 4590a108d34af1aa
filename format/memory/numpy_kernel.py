"""The kernel without a compiler. Its classes and their arguments are those of kernel/module.c.

It maps no file, because only compiled code can survive a mapped file that shrinks.
"""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from featcache.format.memory.numpy_int8 import decode
from featcache.format.memory.rows import Buffer, Ints, bounds_of
from featcache.format.storage.local import confirm_reads, move_all
from featcache.format.tensor import DTYPES, line_bytes

DECODED_DTYPES = ("float32", "float16", "bfloat16")
"""By the number that a `Copier` is given."""
CUT_SHORT = -1
"""In place of an errno: the file has fewer bytes than it should."""
KEPT_DESCRIPTORS = 32
ADVICE_BYTES = 128 << 10
"""Linux cuts each piece of advice down to the device's read-ahead size."""
Failure = tuple[int, int]
"""The number of a source, and an errno or `CUT_SHORT`."""


@dataclass(frozen=True, slots=True)
class File:
    """A data file of this many bytes. If it is `mappable`, it is mapped when first used."""

    path: str
    size: int
    mappable: bool


class Job:
    """Work that has begun. Its output may be used once `wait` has returned None."""

    def __init__(self, work: Callable[[], Failure | None]) -> None:
        self.wait = functools.cache(work)


class Copier:
    """Range i is `sizes[i]` bytes at `offsets[i]` of `sources[which[i]]`, which is a buffer or a `File`.

    Value i is ranges `bounds[i]` to `bounds[i + 1]`. Padding repeats the bytes of `fill`. `cold` is 1 if the
    files are probably not in the page cache, and 2 if reads may also go past it. `ring` allows io_uring for both.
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
        width: int,
        dtype: int,
        threads: int,
    ) -> None:
        self._sources = [one if isinstance(one, File) else np.frombuffer(one, np.uint8).data for one in sources]
        used = sizes != 0
        self._ranges, self._bounds = np.stack([which * used, offsets * used, sizes], axis=1), bounds
        limits = np.array([one.size if isinstance(one, File) else len(one) for one in self._sources] + [0])
        if (
            self._ranges.min(initial=0) < 0
            or (self._ranges[:, 1] > limits[np.minimum(self._ranges[:, 0], len(sources))] - sizes).any()
        ):
            raise ValueError("a range lies outside its source")
        self._fill, self._cold, self._width, self._dtype = fill, cold, width, DECODED_DTYPES[dtype]
        decoded = sizes // line_bytes(width) * width * DTYPES[self._dtype].itemsize if width else sizes
        self._ends = bounds_of(decoded)
        self._descriptors: dict[int, int] = {}
        weakref.finalize(self, _close, self._descriptors)

    def start(self, out: Any, first: int, last: int, slot: int) -> Job:
        """Fill `out` with values `first` to `last`, each padded to `slot` bytes unless that is 0, and then padding."""
        target, bounds = np.frombuffer(out, np.uint8), self._bounds[first : last + 1]
        ranges, ends = self._ranges[bounds[0] : bounds[-1]], self._ends[bounds[0] : bounds[-1] + 1]
        starts, places = self._ends[bounds] - ends[0], ends[:-1] - ends[0]
        if (slot * (last - first) or starts[-1]) > len(target) or 0 < slot < np.diff(starts).max(initial=0):
            raise ValueError("the values do not fit the output")
        if slot:
            places = places + np.repeat(np.arange(last - first) * slot - starts[:-1], np.diff(bounds))
        if self._cold:
            self._advise(ranges)

        def work() -> Failure | None:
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

        def work() -> Failure | None:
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

    def _copy(self, ranges: Ints, target: Buffer, places: Ints) -> Failure | None:
        sizes, view = ranges[:, 2], target.data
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

    def _confirm(self, ranges: Ints) -> Failure | None:
        for source in set(ranges[ranges[:, 2] > 0, 0].tolist()):
            if isinstance(file := self._sources[source], File):
                try:
                    with self._opened(source) as descriptor:
                        confirm_reads(descriptor, file.size)
                except (EOFError, OSError) as error:
                    return _failure(source, error)
        return None

    def _read(self, source: int, offset: int, to: memoryview) -> Failure | None:
        if isinstance(memory := self._sources[source], memoryview):
            to[:] = memory[offset : offset + len(to)]
            return None
        try:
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
        file, kept = self._sources[source], self._descriptors
        assert isinstance(file, File)
        descriptor = kept[source] if source in kept else os.open(file.path, os.O_RDONLY)
        if len(kept) < KEPT_DESCRIPTORS:
            kept.setdefault(source, descriptor)
        try:
            yield descriptor
        finally:
            if kept.get(source) != descriptor:
                os.close(descriptor)


def _failure(source: int, error: EOFError | OSError) -> Failure:
    return source, getattr(error, "errno", None) or CUT_SHORT


def _close(descriptors: dict[int, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)
