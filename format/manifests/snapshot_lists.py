"""A snapshot's file list and key index, which are read from its heir's lists once its own are trimmed.

A snapshot *extends* the one before it if it only adds files. Its two lists then hold all that the earlier lists do.
The *heir* of a snapshot is the last snapshot that extends it.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import pyarrow as pa
import xxhash

from featcache.format.errors import CorruptError
from featcache.format.manifests.file_list import FileList
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.lists import GROUP_ROWS, ListReader
from featcache.format.manifests.versions import SnapshotRecord, head_number, index_fields, read_version
from featcache.format.memory.digest import record_bytes
from featcache.format.memory.mapped_table import MappedTable
from featcache.format.memory.rows import ints_of, one_array

REINDEX = "Run `featcache repair` on the cache, which rebuilds the index from the data files."


class IndexHashes:
    """Computes a snapshot's `content` and `order` from its key index, as that streams through `passing`."""

    def __init__(self, header: CacheHeader, files: FileList) -> None:
        self._key = header.schema.key
        self._starts = files.starts
        self._content = xxhash.xxh3_128()
        self._order = xxhash.xxh3_128()

    def passing(self, index: Iterable[pa.Table]) -> Iterator[pa.Table]:
        for table in filter(len, index):
            self._content.update(record_bytes([one_array(table[name]) for name in (*self._key, "_digest")]))
            self._order.update((self._starts[ints_of(table["_file"])] + ints_of(table["_row"])).data)
            yield table

    def hashes(self) -> tuple[str, str]:
        return self._content.hexdigest(), self._order.hexdigest()


def heir_of(header: CacheHeader, snapshot: SnapshotRecord) -> SnapshotRecord:
    """The snapshot's heir, or the snapshot itself if none extends it. A binary search reads few versions."""

    def is_beyond(number: int) -> bool:
        later = read_version(header, number).snapshot
        return later is None or not later.includes(snapshot)

    numbers = range(snapshot.version + 1, head_number(header) + 1)
    last = snapshot.version + bisect.bisect_left(numbers, True, key=is_beyond)
    heir = read_version(header, last).snapshot if last > snapshot.version else None
    # A program that does not know `extends` drops that field, so the heir may have an heir of its own.
    return heir_of(header, heir) if heir and heir.version > snapshot.version else snapshot


def read_files(header: CacheHeader, snapshot: SnapshotRecord | None) -> FileList:
    try:
        return FileList.read(header.store, snapshot.files if snapshot else None)
    except CorruptError:
        if snapshot is None or (heir := heir_of(header, snapshot)).files == snapshot.files:
            raise
        files = FileList(read_files(header, heir).table[: snapshot.files.rows])
        if files.rows != snapshot.index.rows:
            raise
        return files


class IndexReader(ListReader):
    """A snapshot's key index. If the index is trimmed, even between two reads, the heir's index takes its place."""

    def __init__(self, header: CacheHeader, snapshot: SnapshotRecord) -> None:
        self._header = header
        self._snapshot = snapshot
        self._trimmed = False
        try:
            super().__init__(header.store, snapshot.index, index_fields(header.schema), REINDEX)
        except CorruptError as error:
            self._turn_to_heir(error)
            total = snapshot.index.rows
            self.rows = [min(GROUP_ROWS, total - start) for start in range(0, total, GROUP_ROWS)]

    def __reduce__(self) -> tuple[Any, ...]:
        return IndexReader, (self._header, self._snapshot)

    def read(self, group: int) -> pa.Table:
        if not self._trimmed:
            try:
                return super().read(group)
            except CorruptError as error:
                self._turn_to_heir(error)
        return self._inherited.table.slice(sum(self.rows[:group]), self.rows[group])

    def _turn_to_heir(self, error: CorruptError) -> None:
        if heir_of(self._header, self._snapshot).index == self._snapshot.index:
            raise error
        self._trimmed = True

    @cached_property
    def _inherited(self) -> MappedTable:
        header = self._header
        snapshot = self._snapshot
        hashes = IndexHashes(header, read_files(header, snapshot))
        whole = heir_of(header, snapshot)
        ours = (
            rows.filter(ints_of(rows["_file"]) < snapshot.files.rows) for rows in IndexReader(header, whole)
        )
        index = MappedTable.of(self.schema, hashes.passing(ours))
        if hashes.hashes() != (snapshot.content, snapshot.order):
            raise CorruptError(
                f"The key index of version {snapshot.version} of {header.url} is gone, and that of version "
                f"{whole.version} does not hold its rows. Open the newest version, or restore a copy."
            )
        return index
