"""Rows into data files, one partition a file, in memory that does not grow with rows or partitions."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from featcache.format.manifests.header import CacheHeader
from featcache.format.memory.rows import Rows, codes_of, pieces_of, places_of
from featcache.format.parquet.data_file import DataFile
from featcache.format.parquet.file_writer import FileWriter
from featcache.format.storage.behind import in_background

GROUP_BYTES = 8 << 20
"""A partition's rows are written once they come to this."""
MOST_GROUP_BYTES = 32 << 20
MOST_GROUP_ROWS = 131_072
MOST_HELD_BYTES = 32 << 20
FILE_BYTES = 512 << 20
MOST_FILE_GROUPS = 1024
MOST_LOOSE_PARTS = 128
LEAST_BEHIND_BYTES = 1 << 20
"""A smaller row group is written sooner than a thread is started."""
MOST_GROUPS_BEHIND = 2
"""While the caller adds rows, one thread encodes a row group and another appends the group before."""


@dataclass(slots=True)
class _Partition:
    values: dict[str, Any]
    file: FileWriter | None = None
    parts: list[Rows] = field(default_factory=list)
    loose: int = 0
    """How many of the last parts are small enough to be worth joining."""
    size: int = 0
    rows: int = 0


class PartitionWriter:
    """After any error, call `abort`: rows may have been lost."""

    def __init__(self, header: CacheHeader, partition: dict[str, Any] | None = None) -> None:
        """With `partition`, all rows are taken to be in it, and the files hold them in the order given."""
        self._header = header
        self._only = partition
        self._partitions: dict[tuple[Any, ...], _Partition] = {}
        self._files: list[DataFile] = []
        self._held = 0
        self._behind: deque[tuple[Future[object], int]] = deque()
        """The row groups that threads are writing, oldest first, each with its size."""
        self.size = 0
        """About how many bytes have been added."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()

    def add(self, rows: Rows, known_size: int | None = None) -> None:
        """`rows` need their origin columns. What is borrowed is written or copied before this returns."""
        for partition, part in self._split(rows):
            size = known_size if known_size and part is rows else part.size()
            self.size += size
            if partition.size + size >= GROUP_BYTES or partition.rows + len(part) >= MOST_GROUP_ROWS:
                self._write(partition, part.kept() if size < GROUP_BYTES else part)
            else:
                self._hold(partition, part, size)
            while self._held > MOST_HELD_BYTES:
                self._write(max(self._partitions.values(), key=lambda partition: partition.size))

    def finish(self) -> list[DataFile]:
        """Make everything durable, and start afresh."""
        for partition in self._partitions.values():
            self._write(partition)
            self._close(partition)
        files = self._files
        self._reset()
        return files

    def abort(self) -> None:
        """Drop all that `finish` has not returned. What cannot be removed now is left to gc."""
        wait([writing for writing, _ in self._behind])
        for partition in self._partitions.values():
            if partition.file:
                partition.file.abort()
        self._reset()

    def _reset(self) -> None:
        self._files = []
        self._partitions = {}
        self._behind.clear()
        self._held = self.size = 0

    def _split(self, rows: Rows) -> Iterator[tuple[_Partition, Rows]]:
        if self._only is not None:
            yield self._partitions.setdefault((), _Partition(self._only)), rows
            return
        names = self._header.schema.partition_by
        places = list(places_of(codes_of(rows.scalars.select(names)))) if names and len(rows) > 1 else []
        for part in (rows.take(index) for _, index in places) if len(places) > 1 else [rows]:
            values = tuple(part.scalars[name][0].as_py() for name in names)
            if values not in self._partitions:
                self._partitions[values] = _Partition(dict(zip(names, values, strict=True)))
            yield self._partitions[values], part

    def _hold(self, partition: _Partition, part: Rows, size: int) -> None:
        partition.parts.append(part.kept())
        partition.size += size
        partition.rows += len(part)
        self._held += size
        # A batch of one small row takes far more memory than its values.
        partition.loose = partition.loose + 1 if size < GROUP_BYTES // MOST_LOOSE_PARTS else 0
        if partition.loose >= max(2, MOST_LOOSE_PARTS * 16 // max(16, len(self._partitions))):
            partition.parts[-partition.loose :] = [Rows.joined(partition.parts[-partition.loose :])]
            partition.loose = 0

    def _write(self, partition: _Partition, more: Rows | None = None) -> None:
        """Write what is held, and then `more`, in as few row groups as the limits allow."""
        held = partition.parts
        weights = more.weights() if more else np.empty(0, np.int64)
        size = partition.size
        self._held -= size
        partition.parts = []
        partition.loose = partition.size = partition.rows = 0
        if held and (not more or size + weights.sum() > MOST_GROUP_BYTES):
            self._write_group(partition, held, size)
            held = []
            size = 0
        if not more:
            return
        borrowed = any(values.borrowed for values in more.tensors.values())
        for start, stop in pieces_of(weights, MOST_GROUP_BYTES, MOST_GROUP_ROWS):
            size += int(weights[start:stop].sum())
            self._write_group(partition, [*held, more.slice(start, stop)], size, borrowed=borrowed)
            held = []
            size = 0

    def _write_group(
        self, partition: _Partition, parts: list[Rows], size: int, *, borrowed: bool = False
    ) -> None:
        file = partition.file or FileWriter(self._header.store, self._header.schema, partition.values)
        partition.file = file
        self._await_all_but(MOST_GROUPS_BEHIND - 1)
        before = self._behind[-1][0] if self._behind else None

        def write() -> None:
            group = file.encode_group(parts)
            if before:
                before.result()
            file.append(group)

        if not borrowed and LEAST_BEHIND_BYTES <= size <= MOST_GROUP_BYTES:
            self._behind.append((in_background(write), size))
        else:
            write()
            self._await_all_but(0)
        # A file's size is only known once its groups are written. It must end at the same row however quick they are.
        most_size = file.size + 2 * sum(size for _, size in self._behind)
        if most_size >= FILE_BYTES or len(file.groups) + len(self._behind) >= MOST_FILE_GROUPS:
            self._await_all_but(0)
            if file.size >= FILE_BYTES or len(file.groups) >= MOST_FILE_GROUPS:
                self._close(partition)

    def _await_all_but(self, groups: int) -> None:
        while len(self._behind) > groups:
            self._behind[0][0].result()
            self._behind.popleft()

    def _close(self, partition: _Partition) -> None:
        if partition.file:
            self._await_all_but(0)
            self._files.append(partition.file.finish())
            partition.file = None
