"""Data files in buckets, served to DuckDB through their stores: its own S3 support is a download at run time."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from featcache.format.errors import CacheError, import_extra
from featcache.format.manifests.file_list import FileList
from featcache.format.parquet.damage import as_corrupt_error
from featcache.format.parquet.file_reader import REPAIR
from featcache.format.storage.store import Store, StoredFile

if TYPE_CHECKING:
    import fsspec
else:
    fsspec = import_extra("fsspec", "cloud")


class BucketFiles(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """Only the files that were added exist. Their sizes come from manifests, so opening one costs no request."""

    protocol = "featcache"
    cachable = False

    def __init__(self) -> None:
        super().__init__()
        self._files: dict[str, tuple[Store, str, int]] = {}
        self.failures: list[CacheError] = []
        """What went wrong in reads, of which DuckDB passes on only the text."""

    def add(self, store: Store, files: FileList) -> list[str]:
        """The URLs by which DuckDB opens `files`."""
        sizes = zip(files.paths, files.table["size"].to_pylist(), strict=True)
        added = {f"{len(self._files)}/{path}": (store, path, size) for path, size in sizes}
        self._files |= added
        return [f"{self.protocol}://{name}" for name in added]

    def _find(self, url: str) -> tuple[Store, str, int]:
        if (name := self._strip_protocol(url)) not in self._files:
            raise FileNotFoundError(url)
        return self._files[name]

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return {"name": self._strip_protocol(path), "size": self._find(path)[2], "type": "file"}

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(0, UTC)

    def _open(self, path: str, mode: str = "rb", **_: Any) -> StoredFile:
        return _File(*self._find(path), self.failures)


class _File(StoredFile):
    def __init__(self, store: Store, path: str, size: int, failures: list[CacheError]) -> None:
        super().__init__(store, path, size)
        self._failures = failures

    def read(self, size: int = -1) -> bytes:
        try:
            with as_corrupt_error(self._store, self._path, REPAIR):
                return bytes(super().read(size))
        except CacheError as error:
            self._failures.append(error)
            raise
