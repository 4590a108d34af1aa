"""Copying checked rows to new data files, and taking rows out of a file by writing it again without them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from featcache.format.errors import StorageError, count, log
from featcache.format.manifests.file_list import FileList
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.state import State
from featcache.format.memory.mapped_table import MappedTable
from featcache.format.memory.rows import Flags, Ints, Rows, bounds_of, ints_of
from featcache.format.parquet.data_file import DataFile
from featcache.format.parquet.file_writer import FileWriter
from featcache.format.parquet.raw_groups import RawGroups
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.sql.ledger.ledger import ADDRESSES, KeyedEngine
from featcache.writers.intake.output import MOST_GROUP_BYTES, PartitionWriter
from featcache.writers.progress import Progress

LOUD_BYTES = 32 << 20
"""A copy of this size or more is announced as a warning, and a smaller copy at the level INFO."""
ThinnedFiles = dict[tuple[str, bytes], list[DataFile]]
"""The new files for each file's path and hash of its dropped rows. A merge that lost a race reuses them."""


def copy_rows(
    source: SnapshotReader,
    pieces: Iterable[Ints],
    dest: CacheHeader,
    *,
    partition: dict[str, Any] | None = None,
    change: Callable[[Rows, int], Rows] | None = None,
    advance: Callable[[int], None] | None = None,
) -> list[DataFile]:
    """Write the rows at the addresses in `pieces` to new, uncommitted data files of `dest`.

    Each row is checked against its digest first, so that damage never gets a new checksum.

    Args:
        partition: The partition of all the rows, if they have only one. The files then keep the rows' order.
        change: Takes some rows and the count of those before them, and returns the rows to write in their place.
        advance: Is told how many more rows have been read.
    """
    done = 0
    with PartitionWriter(dest, partition) as output:
        for addresses in pieces:
            for rows in source.verified_rows(addresses):
                if len(changed := change(rows, done) if change else rows):
                    output.add(changed)
                done += len(rows)
                if advance:
                    advance(len(rows))
        return output.finish()


class Thinning:
    """Drops rows from a list of files. Each file keeps all, some or none of its rows, in their order."""

    def __init__(self, engine: KeyedEngine, files: FileList, kept: Ints) -> None:
        """`kept` has, for each file, the number of its rows in the engine's table `chosen`."""
        self._files = files
        self._kept = kept
        rows = np.diff(files.starts)
        self._thinned: list[int] = np.flatnonzero((kept > 0) & (kept < rows)).tolist()
        dropped = engine.stream("dropped", thinned=self._thinned) if self._thinned else []
        self._dropped = MappedTable.of(ADDRESSES, dropped).ints("_address")
        self._bounds = np.searchsorted(self._dropped, files.starts)

    def files_left(self, state: State, copies: ThinnedFiles) -> FileList:
        """The files that keep all their rows, and a copy in the place of each file that keeps only some."""
        header = state.header
        files = self._files
        kept = self._kept
        dropped = {
            at: self._dropped[self._bounds[at] : self._bounds[at + 1]] - files.starts[at]
            for at in self._thinned
        }
        names = {at: (files[at].path, xxhash.xxh3_128_digest(rows.data)) for at, rows in dropped.items()}
        due = [at for at, name in names.items() if name not in copies or state.lost(FileList.of(copies[name]))]
        if due:
            task = f"drop {count(sum(len(dropped[at]) for at in due), 'row')} from {count(len(due), 'file')}"
            announce(header, task, sum(files[at].size * int(kept[at]) // files[at].rows for at in due))
            with Progress(f"Rewriting {header.url}", int(kept[due].sum())) as progress:
                for at in due:
                    copies[names[at]] = without_rows(header, files[at], dropped[at])
                    progress.advance(int(kept[at]))
        whole = np.flatnonzero(kept == np.diff(files.starts))
        pieces = [(at, piece) for at, name in names.items() for piece in copies[name]]
        left = FileList(files.table.take(whole)) + FileList.of(piece for _, piece in pieces)
        old_places = np.array([*whole, *(at for at, _ in pieces)], np.int64)
        return FileList(left.table.take(np.argsort(old_places, kind="stable")))

    def moved(self, index: Iterable[pa.Table], left: FileList) -> Iterator[pa.Table]:
        """The key index of the kept rows, with `_file` and `_row` changed to point into the files `left`."""
        starts = bounds_of(self._kept)
        for table in index:
            files = ints_of(table["_file"])
            rows = ints_of(table["_row"])
            addresses = starts[files] + rows
            if len(self._dropped):
                addresses -= (
                    np.searchsorted(self._dropped, self._files.starts[files] + rows) - self._bounds[files]
                )
            files = np.searchsorted(left.starts, addresses, "right") - 1
            yield pa.table([*table.columns[:-2], files, addresses - left.starts[files]], schema=table.schema)


def announce(header: CacheHeader, task: str, size: int) -> None:
    """Log that about `size` bytes will be copied, or raise `StorageError` if the disk has no room for them."""
    free = header.store.free_bytes()
    if free is not None and size > free:
        raise StorageError(
            f"{header.url} must copy {size:,} bytes to {task}, but only {free:,} are free. Free some space, with "
            "`featcache gc` for example, and try again. What was committed is intact."
        )
    level = logging.WARNING if size >= LOUD_BYTES else logging.INFO
    log.log(level, "%s: copying %s bytes to %s.", header.url, f"{size:,}", task)


def without_rows(header: CacheHeader, file: DataFile, dropped: Ints) -> list[DataFile]:
    """New files with the other rows of `file`, in order. Damage in any of those rows raises `CorruptError`."""
    kept = np.ones(file.rows, bool)
    kept[dropped] = False
    source = SnapshotReader(header, FileList.of([file]))
    pieces = _by_groups(source, kept)
    if pieces is None:
        pieces = copy_rows(source, [np.flatnonzero(kept)], header, partition=file.partition)
    return [replace(piece, commit=file.commit, kind=file.kind, writer=file.writer) for piece in pieces]


def _by_groups(source: SnapshotReader, kept: Flags) -> list[DataFile] | None:
    """Copy the file's unchanged row groups as bytes, and write only the other row groups anew.

    Returns None if no row group can be copied that way, or if the file's checksum is wrong. The caller then copies
    the rows, which checks each against its digest.
    """
    header = source.header
    file = source.files[0]
    starts = bounds_of(np.array(file.groups))
    whole = np.logical_and.reduceat(kept, starts[:-1])
    if not whole.any():
        return None
    raw = RawGroups(header.store, source.open_files.reader(0))
    output = FileWriter(header.store, header.schema, file.partition)
    # Another program's row group may be too large to hold in memory.
    large = [raw.size(group) > 2 * MOST_GROUP_BYTES and rows > 1 for group, rows in enumerate(file.groups)]
    if not output.can_copy(raw) or (large & ~whole).any():
        return None
    try:
        for group, start in enumerate(starts[:-1]):
            if whole[group]:
                output.copy_group(raw, group)
            elif len(rows := start + np.flatnonzero(kept[start : starts[group + 1]])):
                output.append(output.encode_group([some.kept() for some in source.verified_rows(rows)]))
        return [output.finish()] if raw.is_sound() else None
    finally:
        output.abort()
