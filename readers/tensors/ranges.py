"""Byte ranges of data files, and the ways in which they can be read."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from featcache.format.memory.rows import Buffer, Ints, bounds_of, runs_of
from featcache.format.parquet.damage import as_corrupt_error
from featcache.format.parquet.file_reader import REPAIR
from featcache.format.storage.objects import GAP_BYTES, REQUEST_BYTES
from featcache.format.storage.store import Read
from featcache.readers.tensors.copier import Jobs, Ranges
from featcache.readers.tensors.open_files import OpenFiles

NEIGHBOURS = 8
"""Ranges this close are read as one. It spans the length that Parquet puts before a value."""
SMALL_RANGE = 64 << 10
WORTH_JOINING = 4
"""Small ranges are read in runs, and then copied again, if that takes this many times fewer reads."""


@dataclass(frozen=True, slots=True)
class InFiles:
    """Range i is `sizes[i]` bytes at `offsets[i]` of data file `files[i]`."""

    open_files: OpenFiles
    files: Ints
    offsets: Ints
    sizes: Ints

    def part(self, start: int, stop: int) -> InFiles:
        return InFiles(
            self.open_files, self.files[start:stop], self.offsets[start:stop], self.sizes[start:stop]
        )

    def read(self) -> Buffer:
        """All ranges, end to end, which the store reads straight into new memory."""
        files, offsets, sizes, places = self.files, self.offsets, self.sizes, bounds_of(self.sizes)
        data = np.empty(places[-1], np.uint8)
        out, skipped = data.data, memoryview(bytearray(NEIGHBOURS))
        order = np.lexsort((offsets, files))
        order = order[sizes[order] > 0]
        files, offsets, sizes, places = files[order], offsets[order], sizes[order], places[order]
        # Ranges that follow each other both in the file and in the batch need one buffer.
        apart = np.ones(len(order), bool)
        apart[1:] = (np.diff(files) != 0) | (np.diff(offsets) != sizes[:-1]) | (np.diff(places) != sizes[:-1])
        firsts = np.flatnonzero(apart)
        runs = np.stack([offsets[firsts], np.diff(bounds_of(sizes)[[*firsts, -1]]), places[firsts]], axis=1)

        def read_file(run: tuple[int, int]) -> None:
            reads: list[Read] = []
            buffers: list[memoryview] = []
            end = -NEIGHBOURS - 1
            for offset, size, place in runs[run[0] : run[1]].tolist():
                if not 0 <= offset - end <= NEIGHBOURS:
                    reads.append((offset, buffers := []))
                elif offset > end:
                    buffers.append(skipped[: offset - end])
                buffers.append(out[place : place + size])
                end = offset + size
            path = self.open_files.paths[files[firsts[run[0]]]]
            with as_corrupt_error(store, path, REPAIR):
                store.read_into(path, reads)

        store = self.open_files.header.store
        for _ in store.each(read_file, runs_of(files[firsts])):
            pass
        return data

    def local(self, *, cold: int) -> Ranges:
        """For the kernel to read from a file system, as batches are cut or, in runs, from now on."""
        if (cold or not self.open_files.mappable) and self.sizes.mean() < SMALL_RANGE:
            joined, run, within = self._joined(NEIGHBOURS)
            if len(joined.sizes) * WORTH_JOINING <= len(run):
                jobs: Jobs = []
                data = joined._for_kernel(cold).read(jobs=jobs)
                return replace(Ranges.of(data, bounds_of(joined.sizes)[run] + within, self.sizes), filling=jobs)
        return self._for_kernel(cold)

    def _for_kernel(self, cold: int) -> Ranges:
        used = np.zeros(len(self.open_files.files), bool)
        used[self.files] = True
        sources = self.open_files.local_files(np.flatnonzero(used).tolist())
        which = self.files if len(sources) == len(used) else (np.cumsum(used) - 1)[self.files]
        return Ranges(sources, which, self.offsets, self.sizes, cold)

    def staged(self) -> Ranges:
        """Have the store read them now, with few and large requests. Bytes that ranges share are read once."""
        joined, run, within = self._joined(NEIGHBOURS)
        if self.open_files.header.store.remote and len(run) and joined.sizes.mean() >= GAP_BYTES:
            return self._as_received()
        return Ranges.of(joined.read(), bounds_of(joined.sizes)[run] + within, self.sizes)

    def _as_received(self) -> Ranges:
        """Each run stays where its reply was received, which saves a copy and the memory for it."""
        (joined, run, within), store = self._joined(NEIGHBOURS, REQUEST_BYTES), self.open_files.header.store
        used = np.flatnonzero(joined.sizes)

        def read_file(edges: tuple[int, int]) -> list[memoryview]:
            at = used[slice(*edges)]
            path, ranges = (
                self.open_files.paths[joined.files[at[0]]],
                np.stack([joined.offsets[at], joined.sizes[at]], 1),
            )
            with as_corrupt_error(store, path, REPAIR):
                return store.read_ranges(path, ranges.tolist())

        views = (view for found in store.each(read_file, runs_of(joined.files[used])) for view in found)
        replies = [np.frombuffer(view, np.uint8) for view in views]
        return Ranges(replies, (np.cumsum(joined.sizes > 0) - 1)[run], within, self.sizes)

    def _joined(self, gap: int, longest: int | None = None) -> tuple[InFiles, Ints, Ints]:
        """The runs, of about `longest` bytes at most, that cover these ranges; for each, its run and offset there."""
        # Files are laid on one line, far enough apart never to join.
        pitch = int((self.offsets + self.sizes).max(initial=0)) + gap + 1
        line = self.files * pitch + self.offsets
        order = np.argsort(line)
        starts = line[order]
        ends = np.maximum.accumulate(starts + self.sizes[order])
        apart = np.ones(len(order), bool)
        apart[1:] = starts[1:] > ends[:-1] + gap
        if longest:
            apart[1:] |= np.diff((starts - np.maximum.accumulate(starts * apart)) // longest) > 0
        firsts = np.flatnonzero(apart)
        sizes = ends[np.roll(apart, -1)] - starts[firsts]
        run = np.empty(len(order), np.int64)
        run[order] = np.cumsum(apart) - 1
        joined = InFiles(self.open_files, self.files[order[firsts]], self.offsets[order[firsts]], sizes)
        return joined, run, line - starts[firsts][run]
