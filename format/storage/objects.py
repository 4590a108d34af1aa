"""Storage that is reached by requests: ranges are joined, asked for at once, and kept in the disk cache."""

from __future__ import annotations

import copy
import functools
import itertools
import os
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from featcache.format.storage.disk_cache import BLOCK_BYTES, DiskCache
from featcache.format.storage.fork_safety import process
from featcache.format.storage.store import R, Read, Store, T

JOBS = 16
GAP_BYTES = 256 << 10
REQUEST_BYTES = 8 << 20
Piece = tuple[int, memoryview]


class ObjectStore(Store):
    """What buckets and web servers have in common."""

    remote = True

    def __init__(self, url: str, origin: str, disk: DiskCache | None) -> None:
        """`origin` tells this folder from those with the same URL on other servers."""
        self.url = url
        self._origin = origin
        self._disk = disk

    @abstractmethod
    def _range(self, path: str, start: int, stop: int) -> memoryview:
        """One request. The result is shorter if the file ends before `stop`."""

    def uncached(self) -> Store:
        direct = copy.copy(self)
        direct._disk = None
        return direct

    def forget(self, path: str, size: int) -> None:
        if self._disk is not None:
            for start in range(0, size, BLOCK_BYTES):
                self._disk.forget(self._block_key(path, start))

    def _block_key(self, path: str, start: int) -> str:
        return f"{self._origin}/{path} {start}"

    def read_into(self, path: str, reads: Sequence[Read]) -> None:
        # Parquet files are the only ones that never change, and their names are never used again.
        cached = self._disk is not None and path.endswith(".parquet")
        spans = _spans(reads, BLOCK_BYTES if cached else None)
        fill = functools.partial(self._fill_from_disk if cached else self._fill, path)
        _at_once(fill, spans)

    def read_ranges(self, path: str, ranges: Sequence[tuple[int, int]]) -> list[memoryview]:
        if self._disk is not None or not all(0 < size <= 2 * REQUEST_BYTES for _, size in ranges):
            return super().read_ranges(path, ranges)

        def read(wanted: tuple[int, int]) -> memoryview:
            start, size = wanted
            return _cut(self._range(path, start, start + size), start, start, size)

        return _at_once(read, ranges)

    def _fill(self, path: str, span: list[Piece]) -> None:
        start, stop = span[0][0], max(offset + len(view) for offset, view in span)
        _scatter(self._range(path, start, stop), start, span)

    def _fill_from_disk(self, path: str, span: list[Piece]) -> None:
        assert self._disk is not None
        start = span[0][0] // BLOCK_BYTES * BLOCK_BYTES
        fetched = self._disk.read_or_fetch(
            self._block_key(path, start),
            [(offset - start, view) for offset, view in span],
            lambda: self._range(path, start, start + BLOCK_BYTES),
        )
        if fetched is not None:
            _scatter(fetched, start, span)

    def each(self, job: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        waiting = iter(items)
        first = list(itertools.islice(waiting, JOBS))
        if len(first) < 2:
            yield from map(job, first)
            return
        # Each call has its own threads, so that a job can call `each` without waiting for a thread that its caller
        # holds.
        threads = ThreadPoolExecutor(JOBS, "featcache-job")
        owner = os.getpid()
        try:
            running = deque(threads.submit(job, item) for item in first)
            while running:
                result = running.popleft().result()
                running.extend(threads.submit(job, item) for item in itertools.islice(waiting, 1))
                yield result
        finally:
            if os.getpid() == owner:
                threads.shutdown(wait=False, cancel_futures=True)


def _spans(reads: Sequence[Read], block: int | None) -> list[list[Piece]]:
    """The buffers in file order, cut and grouped so that one request fills each group.

    With `block`, each group lies within one aligned block of that size.
    """
    pieces: list[Piece] = []
    for offset, views in reads:
        for view in views:
            pieces.append((offset, view))
            offset += len(view)
    spans: list[list[Piece]] = []
    start = stop = limit = 0
    for offset, view in sorted(pieces, key=lambda piece: piece[0]):
        while len(view):
            if not start <= offset < limit or (block is None and offset > stop + GAP_BYTES):
                start = stop = offset
                limit = offset + REQUEST_BYTES if block is None else (offset // block + 1) * block
                spans.append([])
            head = view[: limit - offset]
            view = view[limit - offset :]
            spans[-1].append((offset, head))
            offset += len(head)
            stop = max(stop, offset)
    return spans


def _at_once(request: Callable[[T], R], items: Sequence[T]) -> list[R]:
    if len(items) == 1:
        return [request(items[0])]
    futures = [process().requests.submit(request, item) for item in items]
    try:
        return [future.result() for future in futures]
    finally:
        # No request may still be writing to the caller's buffers once this returns.
        wait([future for future in futures if not future.cancel()])


def _scatter(data: memoryview, start: int, span: list[Piece]) -> None:
    for offset, view in span:
        view[:] = _cut(data, start, offset, len(view))


def _cut(data: memoryview, start: int, offset: int, size: int) -> memoryview:
    """The `size` bytes at the file's `offset`, out of `data`, which holds the file from `start` on."""
    if offset + size > start + len(data):
        raise EOFError(f"it ends before byte {start + len(data) + 1:,}")
    return data[offset - start : offset - start + size]
