"""Byte ranges of data files, and the ways in which they can be read."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from featcache.format.memory.numpy_kernel import BLOCK_BYTES
from featcache.format.memory.rows import Buffer, Ints, bounds_of, places_of, runs_of
from featcache.format.parquet.blocks import WRONG_BLOCK, Sums, blocks_in, sums_of, whole_blocks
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
    checked: bool = False
    """Whether the bytes are compared with their block checksums. `covered` must then be known for these files."""

    def part(self, start: int, stop: int) -> InFiles:
        cut = slice(start, stop)
        return replace(self, files=self.files[cut], offsets=self.offsets[cut], sizes=self.sizes[cut])

    def within(self, owners: Ints | slice, skips: Ints, sizes: Ints) -> InFiles:
        """Range i of the result is `sizes[i]` bytes of range `owners[i]`, after the first `skips[i]`."""
        return replace(self, files=self.files[owners], offsets=self.offsets[owners] + skips, sizes=sizes)

    def read(self) -> Buffer:
        """All ranges, end to end, which the store reads straight into new memory unless they are `checked`."""
        if self.checked:
            return self.staged().read()
        files = self.files
        offsets = self.offsets
        sizes = self.sizes
        places = bounds_of(self.sizes)
        data = np.empty(places[-1], np.uint8)
        out = data.data
        skipped = memoryview(bytearray(NEIGHBOURS))
        order = np.lexsort((offsets, files))
        order = order[sizes[order] > 0]
        files = files[order]
        offsets = offsets[order]
        sizes = sizes[order]
        places = places[order]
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
        """The ranges as the kernel reads them from a file system. Small neighbours are joined, and read from now on."""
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
        return Ranges(sources, which, self.offsets, self.sizes, cold, checked=self.checked)

    def fetch_sums(self) -> None:
        """Fetch the block checksums of these ranges now, so that reading the ranges need not wait for them."""
        used = np.flatnonzero((self.sizes > 0) & (self.open_files.covered[self.files] > 0))
        self._stored_sums(self.files[used], self.offsets[used] // BLOCK_BYTES)

    def staged(self) -> Ranges:
        """Have the store read them now, with few and large requests. Bytes that ranges share are read once."""
        if not self.checked:
            return self._staged()[0]
        offsets, sizes = whole_blocks(self.offsets, self.sizes, self.open_files.covered[self.files])
        blocks = InFiles(self.open_files, self.files, offsets, sizes)
        forgotten = set[int]()
        while True:
            found, joined, runs = blocks._staged()
            if not (wrong := joined._wrong_files(runs)):
                return replace(found, offsets=found.offsets + self.offsets - offsets, sizes=self.sizes)
            # Bytes can also be damaged on the way, so a file is blamed only when they are wrong twice.
            for file in wrong:
                if file in forgotten:
                    with as_corrupt_error(self.open_files.header.store, self.open_files.paths[file], REPAIR):
                        raise ValueError(WRONG_BLOCK)
                self.open_files.sums(file).forget()
            forgotten.update(wrong)

    def _staged(self) -> tuple[Ranges, InFiles, Ranges]:
        """These ranges in memory; and the runs that were read for them, in the files and in memory."""
        joined, run, within = self._joined(NEIGHBOURS)
        if self.open_files.header.store.remote and len(run) and joined.sizes.mean() >= GAP_BYTES:
            joined, run, within = self._joined(NEIGHBOURS, REQUEST_BYTES)
            runs = joined._as_received()
        else:
            runs = Ranges.end_to_end(joined.read(), joined.sizes)
        return Ranges(runs.sources, runs.which[run], runs.offsets[run] + within, self.sizes), joined, runs

    def _wrong_files(self, found: Ranges) -> list[int]:
        """The files in which these ranges of whole blocks, as `found` holds them, do not match their checksums."""
        sizes = np.where(self.open_files.covered[self.files] > 0, self.sizes, 0)
        runs, within = blocks_in(sizes)
        stored = self._stored_sums(self.files[runs], (self.offsets[runs] + within) // BLOCK_BYTES)
        wrong = sums_of(found.sources, found.which, found.offsets, sizes) != stored
        return sorted(set(self.files[runs[wrong]].tolist()))

    def _stored_sums(self, files: Ints, blocks: Ints) -> Sums:
        store = self.open_files.header.store
        stored = np.empty(len(blocks), np.uint32)

        def fetch(place: tuple[int, Ints]) -> None:
            file, at = place
            with as_corrupt_error(store, self.open_files.paths[file], REPAIR):
                stored[at] = self.open_files.sums(file).of(blocks[at])

        for _ in store.each(fetch, places_of(files)):
            pass
        return stored

    def _as_received(self) -> Ranges:
        """Each range stays where its reply was received, which saves a copy and the memory for it."""
        store = self.open_files.header.store
        used = np.flatnonzero(self.sizes)

        def read_file(edges: tuple[int, int]) -> list[memoryview]:
            at = used[slice(*edges)]
            path = self.open_files.paths[self.files[at[0]]]
            with as_corrupt_error(store, path, REPAIR):
                return store.read_ranges(path, np.stack([self.offsets[at], self.sizes[at]], 1).tolist())

        views = (view for found in store.each(read_file, runs_of(self.files[used])) for view in found)
        replies = [np.frombuffer(view, np.uint8) for view in views]
        return Ranges(replies, np.cumsum(self.sizes > 0) - 1, np.zeros_like(self.sizes), self.sizes)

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
        joined = replace(
            self, files=self.files[order[firsts]], offsets=self.offsets[order[firsts]], sizes=sizes
        )
        return joined, run, line - starts[firsts][run]
