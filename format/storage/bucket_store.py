"""Storage in a bucket: S3 and its likes, Google Cloud Storage, Azure Blob Storage."""

from __future__ import annotations

import contextlib
import os
import secrets
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from featcache.format.errors import CacheError, StorageError, brief
from featcache.format.storage.bucket import Bucket, Verb
from featcache.format.storage.disk_cache import disk_cache_from
from featcache.format.storage.fork_safety import process
from featcache.format.storage.objects import ObjectStore
from featcache.format.storage.scratch import Scratch, no_room
from featcache.format.storage.store import Bytes, Entry, R, Store, Upload

PART_BYTES = 8 << 20
PARTS_AT_ONCE = 8
MOST_PARTS = 10_000

_spools: weakref.WeakValueDictionary[int, Scratch] = weakref.WeakValueDictionary()


class BucketStore(ObjectStore):
    """Publishes with a conditional PUT."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        scheme, _, rest = url.partition("://")
        bucket, _, prefix = rest.rstrip("/").partition("/")
        if prefix and ({"", ".", ".."} & set(prefix.split("/")) or not prefix.isprintable()):
            raise CacheError(f"{brief(url)} has an empty, relative or unprintable part. Give the plain URL.")
        self._prefix = prefix and prefix + "/"
        self._options = dict(options)
        disk, others = disk_cache_from(options)
        self._bucket = Bucket(scheme, bucket, others)
        super().__init__(url.rstrip("/"), f"{self._bucket.endpoint()} {url.rstrip('/')}", disk)

    def at(self, url: str) -> Store:
        return BucketStore(url, self._options)

    def read(self, path: str) -> bytes:
        return bytes(self._send("read", path, lambda library, client, key: library.get(client, key).bytes()))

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
        """The prefix of the keys in `folder`. It excludes the empty object by which a web console shows a folder."""
        return self._prefix + (folder and folder + "/")

    def _entry(self, item: Mapping[str, Any]) -> Entry:
        return Entry(item["path"].removeprefix(self._prefix), item["size"], item["last_modified"].timestamp())

    def create(self, path: str, content: bytes, *, durable: bool = True) -> bool:
        try:
            self._write("create", path, content, mode="create", use_multipart=False)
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
        self._write("write", path, content, use_multipart=False)

    def upload(self, path: str) -> Upload:
        return _SpooledUpload(self, path)

    def _write(self, verb: Verb, path: str, content: bytes | Path, **how: Any) -> None:
        try:
            self._send(verb, path, lambda library, client, key: library.put(client, key, content, **how))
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

    def _send(self, verb: Verb, path: str, send: Callable[[ModuleType, Any, str], R]) -> R:
        key = self._prefix + path
        return self._bucket.request(
            verb, self.location(path), lambda library, client: send(library, client, key)
        )


class _SpooledUpload(Upload):
    """Gathers the file on local disk, so that it takes no memory while open and can be sent more than once."""

    def __init__(self, store: BucketStore, path: str) -> None:
        self._store = store
        self._path = path
        self._size = 0
        self._folder = _spools.get(os.getpid()) or _spools.setdefault(os.getpid(), Scratch())
        self._file = Path(self._folder.path, secrets.token_hex(8))

    def write(self, parts: Sequence[Bytes]) -> None:
        try:
            with self._file.open("ab") as file:
                file.writelines(parts)
                self._size = file.tell()
        except OSError as error:
            raise no_room(error) from error

    def finish(self) -> None:
        self.write([])
        size = self._size
        part = max(PART_BYTES, -(-size // MOST_PARTS))
        with process().large_uploads if size > part else contextlib.nullcontext():
            self._store._write("upload", self._path, self._file, chunk_size=part, max_concurrency=PARTS_AT_ONCE)
        self.abort()

    def abort(self) -> None:
        with contextlib.suppress(OSError):
            self._file.unlink()
