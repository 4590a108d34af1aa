"""Checksums of a data file's blocks, by which a reader checks any range of the file without decoding it.

They lie between the last column chunk and the footer, where Parquet's own readers do not look. Each is mixed with
the footer's checksum, which the manifest records, so the blocks of another file fail although they are sound.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from featcache.format.memory import kernel
from featcache.format.memory.numpy_kernel import BLOCK_BYTES, SUM_BYTES
from featcache.format.memory.rows import Buffer, Ints, counting, places_of
from featcache.format.parquet.data_file import DataFile
from featcache.format.storage.store import Bytes, Store

Sums = npt.NDArray[np.uint32]
MARK = b"FCBLOCK1"
RECORD = np.dtype([("covered", "<i8"), ("mark", "S8")])
"""This record lies between the checksums and the footer. The checksums cover the file's first `covered` bytes."""
WRONG_BLOCK = "a block of it does not match its checksum"
PAGE_BLOCKS = 16_384
"""The checksums of this many blocks, or 64 MiB of a file, are fetched together."""
GATHERED_BYTES = 16 << 10
"""Smaller pieces of a file that is being written are joined before they are hashed."""


def salt_of(footer_checksum: str) -> int:
    return int.from_bytes(bytes.fromhex(footer_checksum[: 2 * SUM_BYTES]), "little")


def covered_by(records: Buffer, footer_starts: Ints) -> Ints:
    """How many bytes of each file have checksums, from the bytes before the footers. It is 0 for a file with none."""
    found = records.view(RECORD)
    covered = np.clip(found["covered"], 0, footer_starts)
    end = covered + -(-covered // BLOCK_BYTES) * SUM_BYTES + RECORD.itemsize
    return np.where((found["mark"] == MARK) & (end == footer_starts), covered, 0)


def whole_blocks(offsets: Ints, sizes: Ints, covered: Ints) -> tuple[Ints, Ints]:
    """The offsets and sizes of the blocks around some ranges. A range in a file with no checksums stays as it is."""
    starts = offsets // BLOCK_BYTES * BLOCK_BYTES
    stops = np.minimum(-(-(offsets + sizes) // BLOCK_BYTES) * BLOCK_BYTES, covered)
    widened = np.where(sizes > 0, np.maximum(stops, offsets + sizes) - starts, 0)
    return np.where(covered > 0, starts, offsets), np.where(covered > 0, widened, sizes)


def blocks_in(sizes: Ints) -> tuple[Ints, Ints]:
    """For each block of some runs of whole blocks: its run, and its offset in that run."""
    counts = -(-sizes // BLOCK_BYTES)
    return np.repeat(np.arange(len(sizes)), counts), counting(counts) * BLOCK_BYTES


def sums_of(sources: Sequence[Any], which: Ints, offsets: Ints, sizes: Ints) -> Sums:
    """The checksums, not yet salted, of the blocks of some runs in memory. Only a run's last block may be short."""
    runs, within = blocks_in(sizes)
    lengths = np.minimum(sizes[runs] - within, BLOCK_BYTES)
    return kernel.hashes(sources, which[runs], offsets[runs] + within, lengths).view("<u4")[:, 0].copy()


def _sums_of_one(data: Bytes) -> Sums:
    zero = np.zeros(1, np.int64)
    return sums_of([data], zero, zero, np.array([len(data)]))


class BlockWriter:
    """Works out the checksums of a file as its bytes go by."""

    def __init__(self) -> None:
        self._sums: list[Sums] = []
        self._waiting = bytearray()
        self._size = 0

    def add(self, *parts: Bytes) -> None:
        """All parts are hashed with one call, since a writer's thread must wait for the GIL after each."""
        pieces: list[Bytes] = []
        for part in parts:
            rest = memoryview(part)
            self._size += len(rest)
            if len(self._waiting) + len(rest) >= GATHERED_BYTES:
                lacking = -len(self._waiting) % BLOCK_BYTES
                whole = lacking + (len(rest) - lacking) // BLOCK_BYTES * BLOCK_BYTES
                self._waiting += rest[:lacking]
                pieces += [self._waiting, rest[lacking:whole]]
                self._waiting = bytearray()
                rest = rest[whole:]
            self._waiting += rest
        if pieces:
            sizes = np.array([len(piece) for piece in pieces])
            self._sums.append(sums_of(pieces, np.arange(len(sizes)), np.zeros_like(sizes), sizes))

    def sums(self) -> Sums:
        """The checksums of all the bytes so far, not yet salted."""
        return np.concatenate([*self._sums, _sums_of_one(self._waiting)])

    def table(self, footer_checksum: str) -> bytes:
        """The salted checksums and the record, which go before the footer."""
        salted = self.sums() ^ np.uint32(salt_of(footer_checksum))
        return salted.tobytes() + np.array((self._size, MARK), RECORD).tobytes()


class BlockSums:
    """The stored checksums of one file, fetched a page at a time. Failures are those of the store."""

    def __init__(self, store: Store, file: DataFile, covered: int) -> None:
        assert file.footer_checksum is not None
        self._store = store
        self._file = file
        self.salt = salt_of(file.footer_checksum)
        self._pages: dict[int, Sums] = {}
        self.covered = covered
        self.count = -(-covered // BLOCK_BYTES)

    def of(self, blocks: Ints) -> Sums:
        """The checksums of these blocks, without the salt."""
        found = np.empty(len(blocks), np.uint32)
        if len(blocks) and blocks.max() >= self.count:
            raise ValueError("its checksums do not cover its columns")
        for page, at in places_of(blocks // PAGE_BLOCKS):
            found[at] = self._page(page)[blocks[at] % PAGE_BLOCKS]
        return found

    def _page(self, page: int) -> Sums:
        if (known := self._pages.get(page)) is None:
            first = page * PAGE_BLOCKS
            size = min(PAGE_BLOCKS, self.count - first) * SUM_BYTES
            stored = self._store.read_range(self._file.path, self.covered + first * SUM_BYTES, size)
            known = self._pages[page] = np.frombuffer(stored, "<u4") ^ np.uint32(self.salt)
        return known

    def read(self, offset: int, size: int) -> memoryview:
        """Bytes of the file. `ValueError` if they are wrong twice, since once they may have been damaged on the way."""
        stop = max(offset + size, min(-(-(offset + size) // BLOCK_BYTES) * BLOCK_BYTES, self.covered))
        start = offset // BLOCK_BYTES * BLOCK_BYTES
        for _ in range(2):
            data = memoryview(self._store.read_range(self._file.path, start, stop - start))
            found = _sums_of_one(data[: max(0, self.covered - start)])
            if (found == self.of(start // BLOCK_BYTES + np.arange(len(found)))).all():
                return data[offset - start :][:size]
            self.forget()
        raise ValueError(WRONG_BLOCK)

    def forget(self) -> None:
        """Drop every copy of the file's bytes, so that the next read goes to its origin."""
        self._pages = {}
        self._store.forget(self._file.path, self._file.size)
