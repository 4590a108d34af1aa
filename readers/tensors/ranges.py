"""Byte ranges, in memory or in files, and the one copy that takes them into a batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.memory.rows import Buffer, Ints, bounds_of, places_of, runs_of
from featcache.format.parquet.damage import as_corrupt_error
from featcache.format.parquet.file_reader import REPAIR
from featcache.format.storage.objects import GAP_BYTES, REQUEST_BYTES
from featcache.format.storage.store import Read
from featcache.readers.tensors.open_files import OpenFiles

NEIGHBOURS = 8
"""Ranges this close are read as one. It spans the length that Parquet puts before a value."""
PAGE = 4096


@dataclass(frozen=True, slots=True)
class Padding:
    """After range i come `gaps[i]` bytes from the start of `filler`."""

    gaps: Ints
    filler: memoryview


class InMemory:
    """Ranges by absolute address, so that one NumPy call gathers from any number of mapped files.

    Every range must lie inside a buffer that one of `owners` keeps alive.
    """

    def __init__(self, pointers: Ints, sizes: Ints, owners: Sequence[Any]) -> None:
        self.pointers, self.sizes, self.owners = pointers, sizes, owners
        size = int(sizes.max(initial=0))
        even = size > 0 and size == sizes.min()
        used = slice(None) if even else sizes > 0
        low = int(pointers[used].min()) if size else 0
        self._starts = pointers - low if even else np.where(sizes > 0, pointers - low, 0)
        span = int((self._starts + sizes).max(initial=0))
        self._memory = memoryview(pa.foreign_buffer(low, span) if size else b"").cast("B")
        # NumPy counts overlapping rows in full, and refuses 2^63 bytes. Rows that large gain nothing from it.
        as_rows = even and span * size < 1 << 62
        self._rows = np.ndarray(span - size + 1, f"V{size}", self._memory, strides=(1,)) if as_rows else None

    @staticmethod
    def of(data: Buffer, starts: Ints, sizes: Ints) -> InMemory:
        return InMemory(starts + data.ctypes.data, sizes, [data])

    def read(self, start: int, stop: int, padding: Padding | None = None) -> Buffer:
        """Ranges `start` to `stop`, end to end, in new memory."""
        starts, memory = self._starts[start:stop], self._memory
        if self._rows is not None and padding is None:
            return self._rows[starts].view(np.uint8)
        ends = (starts + self.sizes[start:stop]).tolist()
        parts = [memory[a:b] for a, b in zip(starts.tolist(), ends, strict=True)]
        if padding is not None:
            filler, values = padding.filler, parts
            parts = values * 2
            parts[::2], parts[1::2] = values, [filler[:gap] for gap in padding.gaps.tolist()]
        return np.frombuffer(bytearray().join(parts), np.uint8)


@dataclass(frozen=True, slots=True)
class InFiles:
    open_files: OpenFiles
    files: Ints
    offsets: Ints
    sizes: Ints

    def read(self, start: int, stop: int, padding: Padding | None = None) -> Buffer:
        """Ranges `start` to `stop`, end to end, read straight into new memory."""
        files, offsets, sizes = self.files[start:stop], self.offsets[start:stop], self.sizes[start:stop]
        places = bounds_of(sizes if padding is None else sizes + padding.gaps)
        data = np.empty(places[-1], np.uint8)
        out, skipped = data.data, memoryview(bytearray(NEIGHBOURS))
        if padding is not None:
            for end, gap in zip(places[1:].tolist(), padding.gaps.tolist(), strict=True):
                out[end - gap : end] = padding.filler[:gap]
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

    def mapped(self) -> InMemory | None:
        pointers = self.open_files.pointers(self.files)
        return None if pointers is None else InMemory(pointers + self.offsets, self.sizes, [self.open_files])

    def staged(self) -> InMemory:
        """Read now, with few and large requests. Bytes that several ranges share are read once."""
        joined, run, within = self._joined(NEIGHBOURS)
        if self.open_files.header.store.remote and len(run) and joined.sizes.mean() >= GAP_BYTES:
            return self._as_received()
        starts = bounds_of(joined.sizes)[run] + within
        return InMemory.of(joined.read(0, len(joined.sizes)), starts, self.sizes)

    def _as_received(self) -> InMemory:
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
        replies, pointers = [np.frombuffer(view, np.uint8) for view in views], np.zeros_like(joined.sizes)
        pointers[used] = [reply.ctypes.data for reply in replies]
        return InMemory(pointers[run] + within, self.sizes, replies)

    def advise(self) -> None:
        """Have the operating system start reading."""
        joined = self._joined(PAGE)[0]
        for file, at in places_of(joined.files):
            ranges = zip(joined.offsets[at].tolist(), joined.sizes[at].tolist(), strict=True)
            self.open_files.header.store.advise(self.open_files.paths[file], ranges)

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


Ranges = InMemory | InFiles
