"""Data files, served to DuckDB through their stores and checked on the way.

DuckDB checks no checksums, and its own support for buckets is a download at run time.
"""

from __future__ import annotations

import functools
import io
import threading
from datetime import UTC, datetime
from typing import Any

import fsspec

from featcache.format.errors import CacheError
from featcache.format.manifests.file_list import FileList
from featcache.format.manifests.header import CacheHeader
from featcache.format.parquet.data_file import DataFile
from featcache.format.parquet.file_reader import FileReader
from featcache.format.parquet.footer import trailer

GAP_BYTES = 256 << 10
"""The zeros that DuckDB sees before a footer. DuckDB reads more than the footer at first, which would otherwise
fetch and check columns that the query does not use."""
MOST_OPEN_FILES = 256


class CheckedFiles(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """Only the files that were added exist. Their sizes come from manifests, so naming one costs no request."""

    protocol = "featcache"
    cachable = False

    def __init__(self) -> None:
        super().__init__()
        self._files: dict[str, tuple[CacheHeader, DataFile]] = {}
        self._contents = functools.lru_cache(MOST_OPEN_FILES)(lambda name: _Content(*self._files[name]))
        self.failures: list[CacheError | MemoryError] = []
        """The errors that reads have raised. DuckDB passes on only their text."""

    def add(self, header: CacheHeader, files: FileList) -> list[str]:
        """The URLs by which DuckDB opens `files`."""
        added = {f"{len(self._files)}/{file.path}": (header, file) for file in files}
        self._files |= added
        return [f"{self.protocol}://{name}" for name in added]

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        if (name := self._strip_protocol(path)) not in self._files:
            raise FileNotFoundError(path)
        return {"name": name, "size": self._files[name][1].size + GAP_BYTES, "type": "file"}

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(0, UTC)

    def _open(self, path: str, mode: str = "rb", **_: Any) -> _OpenFile:
        found = self.info(path)
        return _OpenFile(self, found["name"], found["size"])

    def checked_range(self, name: str, start: int, stop: int) -> bytes:
        try:
            content: _Content = self._contents(name)
            return content.read(start, stop)
        except (CacheError, MemoryError) as error:
            self.failures.append(error)
            raise


class _Content:
    """What DuckDB sees of a file: its column chunks, zeros, and its footer."""

    def __init__(self, header: CacheHeader, file: DataFile) -> None:
        self._reader = reader = FileReader(header.store, header.schema, file)
        self._trailer = trailer(reader.footer_bytes)
        self._trailer_start = file.size + GAP_BYTES - len(self._trailer)
        chunks = {
            (group, name): span
            for group in range(len(file.groups))
            for name, span in reader.chunks(group).items()
        }
        self._chunks_stop = max(stop for _, stop in chunks.values())
        # A file of an earlier release has no block checksums, so a chunk is checked before any of it is served.
        self._unchecked = {} if reader.blocks else chunks
        self._checking = threading.Lock()

    def read(self, start: int, stop: int) -> bytes:
        parts: list[bytes | memoryview] = []
        if start < (end := min(stop, self._chunks_stop)):
            self._check_chunks(start, end)
            parts.append(self._reader.read(start, end - start))
        parts.append(bytes(max(0, min(stop, self._trailer_start) - max(start, self._chunks_stop))))
        parts.append(self._trailer[max(0, start - self._trailer_start) : max(0, stop - self._trailer_start)])
        return b"".join(parts)

    def _check_chunks(self, start: int, stop: int) -> None:
        with self._checking:
            for chunk, (chunk_start, chunk_stop) in list(self._unchecked.items()):
                if chunk_start < stop and start < chunk_stop:
                    self._reader.check(*chunk)
                    del self._unchecked[chunk]


class _OpenFile(io.RawIOBase):
    """An open file. Several of DuckDB's threads seek and read in it at once, so each thread has its own offset."""

    def __init__(self, files: CheckedFiles, name: str, size: int) -> None:
        self._files = files
        self._name = name
        self._size = size
        self._places: dict[int, int] = {}

    def tell(self) -> int:
        return self._places.get(threading.get_ident(), 0)

    def seek(self, offset: int, whence: int = 0) -> int:
        place = self._places[threading.get_ident()] = offset + (0, self.tell(), self._size)[whence]
        return place

    def read(self, size: int = -1) -> bytes:
        start = min(self.tell(), self._size)
        stop = self.seek(self._size if size < 0 else min(start + size, self._size))
        return self._files.checked_range(self._name, start, stop)
