"""A folder on a web server or on the Hugging Face Hub, which can be neither listed nor changed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from featcache.format.errors import CacheError, StorageError, brief
from featcache.format.storage import hub
from featcache.format.storage.disk_cache import SETTINGS, disk_cache_from
from featcache.format.storage.objects import ObjectStore
from featcache.format.storage.store import Entry, Store
from featcache.format.storage.web_server import WebServer, Withheld

SCHEMES = ("http", "https", "hf")
# The Hub counts requests over five minutes, and refuses more until those are over.
RETRY_SECONDS = 360


class WebStore(ObjectStore):
    """A read-only store.

    It ignores unknown options, since a plan may share `storage_options` with caches in a bucket.
    """

    listable = False

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        url = url.rstrip("/")
        if {".", ".."} & set(url.split("/")) or not url.isprintable():
            raise CacheError(f"{brief(url)} has a relative or unprintable part. Give the plain URL.")
        if url.startswith("hf:") and "token" in options:
            raise CacheError(
                f"storage_options cannot hold a token, since it is pickled. Instead, {hub.LOG_IN}."
            )
        if url.startswith(f"{hub.ENDPOINT}/datasets/") and "/resolve/" not in url:
            raise CacheError(f"{brief(url, 200)} is a page of the Hub. Give hf://datasets/owner/name instead.")
        self._options = {name: options[name] for name in (*SETTINGS, "retry_seconds") if name in options}
        self._server = WebServer(options.get("retry_seconds", RETRY_SECONDS))
        self._serves_ranges = False
        super().__init__(url, hub.web_url(url) if url.startswith("hf:") else url, disk_cache_from(options)[0])

    def at(self, url: str) -> Store:
        return WebStore(url, self._options)

    def read(self, path: str) -> bytes:
        if path.endswith(".parquet") and not self._serves_ranges:
            # Ask for a range now, so that a server without ranges is refused when the cache is opened.
            self._range(path, 0, 1)
            self._serves_ranges = True
        return self._server.get(f"{self._origin}/{path}", self.location(path)).content

    def _range(self, path: str, start: int, stop: int) -> memoryview:
        return memoryview(
            self._server.get(f"{self._origin}/{path}", self.location(path), (start, stop)).content
        )

    def stat(self, path: str) -> Entry:
        size = self._size(path)
        return Entry(path, len(self.read(path)) if size is None else size, 0.0)

    def has(self, path: str) -> bool:
        try:
            self._size(path)
        except (FileNotFoundError, Withheld):
            return False
        return True

    def _size(self, path: str) -> int | None:
        return self._server.get(f"{self._origin}/{path}", self.location(path), probe=True).size

    def sizes(self, folder: str, paths: Iterable[str]) -> dict[str, int]:
        def found(path: str) -> Entry | None:
            with contextlib.suppress(FileNotFoundError):
                return self.stat(path)
            return None

        return {entry.path: entry.size for entry in self.each(found, paths) if entry}

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise StorageError(
            f"{self.url} is on a web server, so it is read-only and cannot be listed. Work in a folder or a bucket, "
            "and upload that when it is done. `featcache copy URL FOLDER` downloads a cache."
        )

    names = entries = create = put = upload = delete = clear = check_publishing = _refuse
