"""A list of data files, opened as they are needed. Row groups are numbered through the whole list."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.manifests.file_list import FileList
from featcache.format.manifests.header import CacheHeader
from featcache.format.memory.mapped_table import map_file
from featcache.format.memory.rows import Buffer, Ints, bounds_of, ints_of, one_array
from featcache.format.parquet.file_reader import FileReader
from featcache.readers.lru import LruCache

OPEN_GROUPS = 2_000
"""How many row groups' footer entries are kept parsed."""
DECODED_BYTES = 256 << 20
MOST_MAPS = 30_000
"""For the whole process. Linux allows 65,530 by default, and libraries need their share."""

_mapping: weakref.WeakSet[OpenFiles] = weakref.WeakSet()


class OpenFiles:
    """Holds no file descriptor."""

    def __init__(self, header: CacheHeader, files: FileList) -> None:
        self.header, self.files, self.paths = header, files, files.paths
        groups = one_array(files.table["groups"])
        counts = ints_of(groups.value_lengths())
        self.bounds = bounds_of(ints_of(groups.flatten()))
        """The address at which each row group starts, and the end."""
        self.first_group = bounds_of(counts)
        self.file_of = np.repeat(np.arange(len(files)), counts)
        self._readers: LruCache[FileReader] = LruCache(OPEN_GROUPS)
        self._decoded: LruCache[Buffer] = LruCache(DECODED_BYTES)
        self._maps: dict[int, pa.Buffer] = {}
        self._pointers = np.zeros(len(files), np.int64)

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenFiles, (self.header, self.files)

    @cached_property
    def mappable(self) -> bool:
        return self.header.store.mappable()

    def reader(self, file: int) -> FileReader:
        return self._readers.get(
            file,
            lambda: FileReader(self.header.store, self.header.schema, self.files[file]),
            lambda reader: len(reader.file.groups),
        )

    def open(self, group: int) -> tuple[FileReader, int]:
        """The group's file, and its number there."""
        file = int(self.file_of[group])
        return self.reader(file), group - int(self.first_group[file])

    def scalars(self, names: Sequence[str], group: int) -> pa.Table:
        reader, at = self.open(group)
        return reader.scalars(at, names)

    def layout(self, name: str, group: int) -> pa.Table:
        reader, at = self.open(group)
        return reader.layout(at, name)

    def decoded(self, name: str, group: int) -> Buffer:
        reader, at = self.open(group)
        return self._decoded.get((name, group), lambda: reader.decoded(at, name), len)

    def pointers(self, files: Ints) -> Ints | None:
        """Where these files are mapped, for as long as this shelf lives. None if they cannot all be."""
        found: Ints = self._pointers[files]
        if found.all():
            return found
        fresh = np.unique(files[found == 0]).tolist()
        _mapping.add(self)
        if len(fresh) + sum(len(open_files._maps) for open_files in list(_mapping)) > MOST_MAPS:
            return None
        for file in fresh:
            reader = self.reader(file)
            try:
                memory = map_file(self.header.store.location(reader.file.path))
            except OSError:
                return None
            with reader.as_corrupt_error():
                if memory.size != reader.file.size:
                    raise ValueError(f"it has {memory.size:,} bytes, not {reader.file.size:,}")
            self._pointers[file] = self._maps.setdefault(file, memory).address
        return self._pointers[files]
