"""Ranges of memory and of local files, and the kernel's jobs that copy them into batches."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa

from featcache.format.errors import StorageError
from featcache.format.memory import kernel
from featcache.format.memory.numpy_kernel import CUT_SHORT, DECODED_DTYPES
from featcache.format.memory.rows import Buffer, Ints, bounds_of
from featcache.format.parquet.damage import as_corrupt_error
from featcache.format.parquet.file_reader import REPAIR
from featcache.format.storage.store import Store
from featcache.format.tensor import DTYPES, line_bytes


class LocalFile:
    """A data file that the kernel reads by itself. Its map lasts as long as this object."""

    def __init__(self, store: Store, path: str, size: int, handle: Any) -> None:
        self._store, self._path, self._size, self.handle = store, path, size, handle

    def fail(self, error: int) -> NoReturn:
        if error not in (CUT_SHORT, errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
            raise StorageError(
                f"Cannot read {self._store.url}/{self._path}: {os.strerror(error)}. Check the storage, then try again."
            ) from OSError(error, os.strerror(error))
        with as_corrupt_error(self._store, self._path, REPAIR):
            raise EOFError(f"it ends before byte {self._size:,}") if error == CUT_SHORT else FileNotFoundError()


Source = Buffer | LocalFile
Jobs = list[tuple[Any, Sequence[Source]]]
"""The kernel's jobs that have been started, each with its sources."""


def finish(jobs: Jobs) -> None:
    """Wait for the jobs, and help with them. Only then may their outputs be used."""
    for job, sources in jobs:
        if failure := job.wait():
            source, error = sources[failure[0]], failure[1]
            if error == errno.ENOMEM:
                raise MemoryError
            if isinstance(source, LocalFile):
                source.fail(error)
            raise OSError(error, os.strerror(error))


@dataclass(frozen=True, slots=True)
class Lines:
    """How int8 ranges are decoded: they hold whole lines of `width` values, which become `dtype`."""

    width: int
    dtype: str

    def decoded_sizes(self, stored: Ints) -> Ints:
        sizes: Ints = stored // line_bytes(self.width) * (self.width * DTYPES[self.dtype].itemsize)
        return sizes


@dataclass(frozen=True, slots=True)
class Ranges:
    """Range i is `sizes[i]` bytes at `offsets[i]` of `sources[which[i]]`."""

    sources: Sequence[Source]
    which: Ints
    offsets: Ints
    sizes: Ints
    cold: int = 0
    """1 if the files are probably not in the page cache, so that many reads at once beat a map. 2 to bypass it."""
    filling: Jobs = field(default_factory=list)
    """The jobs that still write to the sources."""

    @staticmethod
    def of(data: Buffer, starts: Ints, sizes: Ints) -> Ranges:
        return Ranges([data], np.zeros_like(sizes), starts, sizes)

    @staticmethod
    def end_to_end(data: Buffer, sizes: Ints) -> Ranges:
        return Ranges.of(data, bounds_of(sizes)[:-1], sizes)

    def read(self, lines: Lines | None = None, jobs: Jobs | None = None) -> Buffer:
        """All ranges, end to end, in new memory."""
        size = int((lines.decoded_sizes(self.sizes) if lines else self.sizes).sum())
        copier = Copier(self, np.array([0, len(self.sizes)]), lines=lines)
        return np.frombuffer(copier.copy(0, 1, size, 0, jobs), np.uint8)


class Copier:
    """Value i is ranges `bounds[i]` to `bounds[i + 1]`. Padding repeats `fill`."""

    def __init__(self, ranges: Ranges, bounds: Ints, fill: bytes = b"\0", lines: Lines | None = None) -> None:
        self._sources, self._filling, self._count = ranges.sources, ranges.filling, len(ranges.sizes)
        self._copier = kernel.active().Copier(
            tuple(one.handle if isinstance(one, LocalFile) else one for one in ranges.sources),
            *(
                np.ascontiguousarray(one, np.int64)
                for one in (ranges.which, ranges.offsets, ranges.sizes, bounds)
            ),
            fill,
            ranges.cold,
            True,
            *((lines.width, DECODED_DTYPES.index(lines.dtype)) if lines else (0, 0)),
            kernel.threads(),
        )

    def copy(self, first: int, last: int, size: int, slot: int, jobs: Jobs | None) -> pa.Buffer:
        """`size` new bytes: values `first` to `last`, each padded to `slot` bytes unless that is 0, then padding.

        If `jobs` is given, the copy is only started, and its job is added there.
        """
        if self._filling:
            finish(self._filling)
        # Arrow's allocator uses freed pages again. Faulting fresh ones in would take longer than filling them.
        out = pa.allocate_buffer(size)
        job = self._copier.start(out, first, last, slot), self._sources
        finish([job]) if jobs is None else jobs.append(job)
        return out

    def hashes(self, jobs: Jobs) -> Buffer:
        """The XXH3-128 of each range, as a row of 16 bytes, once the job that is added to `jobs` has finished."""
        finish(self._filling)
        out = np.empty(16 * self._count, np.uint8)
        jobs.append((self._copier.hash(out), self._sources))
        return out.reshape(-1, 16)


@contextlib.contextmanager
def kept_open(files: Sequence[LocalFile]) -> Iterator[None]:
    """The compiled kernel closes a file when its last `Copier` has gone. This one does nothing but last."""
    nothing = np.zeros(0, np.int64)
    idle = Copier(Ranges(files, nothing, nothing, nothing), np.zeros(1, np.int64))
    yield
    del idle
