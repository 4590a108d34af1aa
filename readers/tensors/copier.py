"""Ranges of memory and of local files, and the kernel's jobs that copy them into batches."""

from __future__ import annotations

import contextlib
import errno
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.errors import StorageError
from featcache.format.manifests.file_list import FileList
from featcache.format.manifests.header import CacheHeader
from featcache.format.memory import kernel
from featcache.format.memory.numpy_kernel import CHANGED, CUT_SHORT, DAMAGED, DECODED_DTYPES
from featcache.format.memory.rows import Buffer, Ints, bounds_of
from featcache.format.parquet.blocks import WRONG_BLOCK
from featcache.format.parquet.damage import as_corrupt_error
from featcache.format.parquet.data_file import DataFile
from featcache.format.parquet.file_reader import REPAIR, FileReader
from featcache.format.tensor import DTYPES, line_bytes

Blame = Callable[[CacheHeader, DataFile], None]
"""Given a file with a wrong block, it raises the error that names the damaged rows, if there are any."""
ATTEMPTS = {DAMAGED: 2, CHANGED: 4}
PROBLEMS = {DAMAGED: WRONG_BLOCK, CUT_SHORT: "it ends before byte {size:,}"}


class LocalFile:
    """A data file that the kernel reads by itself. Its map lasts as long as this object."""

    def __init__(self, header: CacheHeader, files: FileList, number: int, handle: Any, blame: Blame) -> None:
        self._header = header
        self._files = files
        self._number = number
        self._blame = blame
        self.handle = handle

    def recover(self, error: int, attempts: int) -> None:
        """After so many failed `attempts` to read it: open the file afresh, or else raise the error that names it.

        The file may only have been touched, or it may have been restored. Its bytes are then checked again.
        """
        store = self._header.store
        file = self._files[self._number]
        if attempts < ATTEMPTS.get(error, 0):
            handle = kernel.active().File(store.location(file.path), file.size, store.mappable())
            reader = FileReader(store, self._header.schema, file)
            if reader.blocks:
                handle.cover(reader.blocks.covered, reader.blocks.salt)
            else:
                reader.check_whole()
            self.handle = handle
        elif error in PROBLEMS:
            if error == DAMAGED:
                self._blame(self._header, file)
            with as_corrupt_error(store, file.path, REPAIR):
                raise ValueError(PROBLEMS[error].format(size=file.size))
        elif error in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
            with as_corrupt_error(store, file.path, REPAIR):
                raise FileNotFoundError
        elif error == errno.ENOMEM:
            raise MemoryError
        else:
            cause = "it keeps changing" if error == CHANGED else os.strerror(error)
            raise StorageError(
                f"Cannot read {store.url}/{file.path}: {cause}. Check the storage, then try again."
            ) from OSError(error, cause)


ByteSource = Buffer | LocalFile
Jobs = list[tuple[Any, "RangeCopier", str, tuple[Any, ...]]]
"""The kernel's jobs that have been started, each with the `RangeCopier`, method and arguments that start it again."""


def finish(jobs: Jobs) -> None:
    """Wait for the jobs, and help with them. Only then may their outputs be used."""
    for at, (job, copier, method, arguments) in enumerate(jobs):
        if job.wait():
            jobs[at] = copier.repeated(job, method, arguments), copier, method, arguments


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

    sources: Sequence[ByteSource]
    which: Ints
    offsets: Ints
    sizes: Ints
    cold: int = 0
    """1 if the files are probably not in the page cache, so that many reads at once beat a map. 2 to bypass it."""
    filling: Jobs = field(default_factory=list)
    """The jobs that still write to the sources."""
    checked: bool = False
    """Whether the kernel compares what it first takes from a file with that file's block checksums."""

    @staticmethod
    def of(data: Buffer, starts: Ints, sizes: Ints) -> Ranges:
        return Ranges([data], np.zeros_like(sizes), starts, sizes)

    @staticmethod
    def end_to_end(data: Buffer, sizes: Ints) -> Ranges:
        return Ranges.of(data, bounds_of(sizes)[:-1], sizes)

    def within(self, owners: Ints | slice, skips: Ints, sizes: Ints) -> Ranges:
        """Range i of the result is `sizes[i]` bytes of range `owners[i]`, after the first `skips[i]`."""
        return replace(self, which=self.which[owners], offsets=self.offsets[owners] + skips, sizes=sizes)

    def read(self, lines: Lines | None = None, jobs: Jobs | None = None) -> Buffer:
        """All ranges, end to end, in new memory."""
        size = int((lines.decoded_sizes(self.sizes) if lines else self.sizes).sum())
        copier = RangeCopier(self, np.array([0, len(self.sizes)]), lines=lines)
        return np.frombuffer(copier.copy(0, 1, size, 0, jobs), np.uint8)


class RangeCopier:
    """Value i is ranges `bounds[i]` to `bounds[i + 1]`. Padding repeats `fill`."""

    def __init__(self, ranges: Ranges, bounds: Ints, fill: bytes = b"\0", lines: Lines | None = None) -> None:
        self._ranges = ranges
        self._settings = bounds, fill, lines
        self._copier = self._for_kernel()

    def _for_kernel(self) -> Any:
        ranges = self._ranges
        bounds, fill, lines = self._settings
        return kernel.active().Copier(
            tuple([one.handle if isinstance(one, LocalFile) else one for one in ranges.sources]),
            np.ascontiguousarray(ranges.which, np.int64),
            np.ascontiguousarray(ranges.offsets, np.int64),
            np.ascontiguousarray(ranges.sizes, np.int64),
            np.ascontiguousarray(bounds, np.int64),
            fill,
            ranges.cold,
            True,
            ranges.checked,
            *((lines.width, DECODED_DTYPES.index(lines.dtype)) if lines else (0, 0)),
            kernel.threads(),
        )

    def repeated(self, job: Any, method: str, arguments: tuple[Any, ...]) -> Any:
        """A job that has done what `job` failed to do, if its files can be read after all."""
        attempts = Counter[int]()
        while failure := job.wait():
            number, error = failure
            if not isinstance(source := self._ranges.sources[number], LocalFile):
                raise MemoryError if error == errno.ENOMEM else OSError(error, os.strerror(error))
            # Another job may have opened the file afresh since this one began.
            if attempts[number]:
                source.recover(error, attempts[number])
            attempts[number] += 1
            self._copier = self._for_kernel()
            job = getattr(self._copier, method)(*arguments)
        return job

    def copy(self, first: int, last: int, size: int, slot: int, jobs: Jobs | None) -> pa.Buffer:
        """`size` new bytes: values `first` to `last`, each padded to `slot` bytes unless that is 0, then padding.

        If `jobs` is given, the copy is only started, and its job is added there.
        """
        if self._ranges.filling:
            finish(self._ranges.filling)
        # Arrow's allocator uses freed pages again. Faulting fresh ones in would take longer than filling them.
        out = pa.allocate_buffer(size)
        job = self._copier.start(out, first, last, slot), self, "start", (out, first, last, slot)
        if jobs is None:
            finish([job])
        else:
            jobs.append(job)
        return out

    def hashes(self, jobs: Jobs) -> Buffer:
        """The XXH3-128 of each range, as a row of 16 bytes, once the job that is added to `jobs` has finished."""
        finish(self._ranges.filling)
        out = np.empty(16 * len(self._ranges.sizes), np.uint8)
        jobs.append((self._copier.hash(out), self, "hash", (out,)))
        return out.reshape(-1, 16)


@contextlib.contextmanager
def kept_open(files: Sequence[LocalFile]) -> Iterator[None]:
    """Keep the files open with an idle `RangeCopier`. The kernel closes a file when its last copier has gone."""
    nothing = np.zeros(0, np.int64)
    idle = RangeCopier(Ranges(files, nothing, nothing, nothing), np.zeros(1, np.int64))
    yield
    del idle
