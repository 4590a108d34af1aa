"""Storage in a bucket: S3 and its likes, Google Cloud Storage, Azure Blob Storage."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import os
import secrets
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from types import ModuleType
from typing import Any

from featcache.format.errors import CacheError, StorageError, brief
from featcache.format.storage.bucket import Bucket
from featcache.format.storage.disk_cache import BLOCK_BYTES, disk_cache_from
from featcache.format.storage.fork_safety import process
from featcache.format.storage.scratch import Scratch, no_room
from featcache.format.storage.store import Bytes, Entry, R, Read, Store, T, Upload

JOBS = 16
GAP_BYTES = 256 << 10
REQUEST_BYTES = 8 << 20
PART_BYTES = 8 << 20
PARTS_AT_ONCE = 8
MOST_PARTS = 10_000
Piece = tuple[int, memoryview]

_spools: weakref.WeakValueDictionary[int, Scratch] = weakref.WeakValueDictionary()


class ObjectStore(Store):
    """Publishes with a conditional PUT."""

    remote = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        scheme, _, rest = url.partition("://")
        bucket, _, prefix = rest.rstrip("/").partition("/")
        if prefix and ({"", ".", ".."} & set(prefix.split("/")) or not prefix.isprintable()):
            raise CacheError(f"{brief(url)} has an empty, relative or unprintable part. Give the plain URL.")
        self.url, self._prefix, self._options = url.rstrip("/"), prefix and prefix + "/", dict(options)
        self._disk, others = disk_cache_from(options)
        self._bucket = Bucket(scheme, bucket, others)
        self._origin = f"{self._bucket.endpoint()} {self.url}"

    def at(self, url: str) -> Store:
        return ObjectStore(url, self._options)

    def uncached(self) -> Store:
        direct = copy.copy(self)
        direct._disk = None
        return direct

    def read(self, path: str) -> bytes:
        return bytes(self._send("read", path, lambda library, client, key: library.get(client, key).bytes()))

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
            f"{self._origin}/{path} {start}",
            [(offset - start, view) for offset, view in span],
            lambda: self._range(path, start, start + BLOCK_BYTES),
        )
        if fetched is not None:
            _scatter(fetched, start, span)

    def _range(self, path: str, start: int, stop: int) -> memoryview:
        def get(library: ModuleType, client: Any, key: str) -> Any:
            return library.get_range(client, key, start=start, end=stop)

        return memoryview(self._send("read", path, get))

    def stat(self, path: str) -> Entry:
        return self._entry(self._send("read", path, lambda library, client, key: library.head(client, key)))

    def entries(self, folder: str) -> list[Entry]:
        found = self._send("list", folder, lambda library, client, key: library.list(client, key).collect())
        inside = self._inside(folder)
        return [self._entry(item) for item in found if item["path"].startswith(inside)]

    def folders(self, folder: str) -> list[str]:
        return self.names(folder, files=False)

    def names(self, folder: str, *, files: bool = True) -> list[str]:
        found = self._send(
            "list", folder, lambda library, client, key: library.list_with_delimiter(client, key)
        )
        keys = {*found["common_prefixes"], *(item["path"] for item in found["objects"] if files)}
        inside = self._inside(folder)
        return [key.removeprefix(inside) for key in keys if key.startswith(inside)]

    def _inside(self, folder: str) -> str:
        """What keys in `folder` begin with. The empty object that consoles make to show a folder does not."""
        return self._prefix + (folder and folder + "/")

    def _entry(self, item: Mapping[str, Any]) -> Entry:
        return Entry(item["path"].removeprefix(self._prefix), item["size"], item["last_modified"].timestamp())

    def create(self, path: str, content: bytes, *, durable: bool = True) -> bool:
        try:
            self._write(path, content, mode="create", use_multipart=False)
        except FileExistsError:
            return False
        return True

    def check_publishing(self) -> None:
        probe = f".{secrets.token_hex(8)}.tmp"
        try:
            self.create(probe, b"first")
            honoured = not self.create(probe, b"second") and self.read(probe) == b"first"
        finally:
            with contextlib.suppress(StorageError):
                self.delete(probe)
        if not honoured:
            raise StorageError(
                f"The store that holds {self.url} ignores create-if-absent (If-None-Match), so writers could "
                "overwrite each other. Upgrade it, or build elsewhere and copy the cache here to be read."
            )

    def put(self, path: str, content: bytes) -> None:
        self._write(path, content, use_multipart=False)

    def upload(self, path: str) -> Upload:
        return _SpooledUpload(self, path)

    def _write(self, path: str, content: bytes | Path, **how: Any) -> None:
        try:
            self._send("write", path, lambda library, client, key: library.put(client, key, content, **how))
        except FileNotFoundError:
            raise StorageError(
                f"Cannot write {self.location(path)}: not found. Check the bucket's name."
            ) from None

    def delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._send("delete", path, lambda library, client, key: library.delete(client, key))

    def clear(self, folder: str) -> None:
        with contextlib.suppress(StorageError, FileNotFoundError):
            keys = [self._prefix + entry.path for entry in self.entries(folder)]
            self._send("delete", folder, lambda library, client, _: library.delete(client, keys))

    def each(self, job: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        waiting = iter(items)
        first = list(itertools.islice(waiting, JOBS))
        if len(first) < 2:
            yield from map(job, first)
            return
        # Threads of its own, so that a job can call `each` without waiting for a thread that its caller holds.
        threads, owner = ThreadPoolExecutor(JOBS, "featcache-job"), os.getpid()
        try:
            running = deque(threads.submit(job, item) for item in first)
            while running:
                result = running.popleft().result()
                running.extend(threads.submit(job, item) for item in itertools.islice(waiting, 1))
                yield result
        finally:
            if os.getpid() == owner:
                threads.shutdown(wait=False, cancel_futures=True)

    def _send(self, verb: str, path: str, send: Callable[[ModuleType, Any, str], R]) -> R:
        key = self._prefix + path
        return self._bucket.request(
            verb, self.location(path), lambda library, client: send(library, client, key)
        )


class _SpooledUpload(Upload):
    """Gathers the file on local disk, so that it takes no memory while open and can be sent more than once."""

    def __init__(self, store: ObjectStore, path: str) -> None:
        self._store, self._path = store, path
        self._folder = _spools.get(os.getpid()) or _spools.setdefault(os.getpid(), Scratch())
        self._file = Path(self._folder.path, secrets.token_hex(8))

    def write(self, parts: Sequence[Bytes]) -> None:
        try:
            with self._file.open("ab") as file:
                file.writelines(parts)
        except OSError as error:
            raise no_room(error) from error

    def finish(self) -> None:
        self.write([])
        size = self._file.stat().st_size
        part = max(PART_BYTES, -(-size // MOST_PARTS))
        with process().large_uploads if size > part else contextlib.nullcontext():
            self._store._write(self._path, self._file, chunk_size=part, max_concurrency=PARTS_AT_ONCE)
        self.abort()

    def abort(self) -> None:
        with contextlib.suppress(OSError):
            self._file.unlink()


def _spans(reads: Sequence[Read], block: int | None) -> list[list[Piece]]:
    """The buffers in file order, cut and grouped so that one request, or one aligned block, fills a group."""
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
            head, view = view[: limit - offset], view[limit - offset :]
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
        # The buffers are the caller's again once this returns.
        wait([future for future in futures if not future.cancel()])


def _scatter(data: memoryview, start: int, span: list[Piece]) -> None:
    for offset, view in span:
        view[:] = _cut(data, start, offset, len(view))


def _cut(data: memoryview, start: int, offset: int, size: int) -> memoryview:
    """`data` is the file from `start` on."""
    if offset + size > start + len(data):
        raise EOFError(f"it ends before byte {start + len(data) + 1:,}")
    return data[offset - start : offset - start + size]
