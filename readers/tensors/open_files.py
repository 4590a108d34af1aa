"""A list of data files, opened as they are needed. Row groups are numbered through the whole list."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.manifests.file_list import FileList
from featcache.format.manifests.header import CacheHeader
from featcache.format.memory import kernel
from featcache.format.memory.rows import Buffer, bounds_of, ints_of, one_array
from featcache.format.parquet.file_reader import FileReader
from featcache.readers.lru import LruCache
from featcache.readers.tensors.copier import LocalFile

OPEN_GROUPS = 2_000
"""How many row groups' footer entries are kept parsed."""
DECODED_BYTES = 256 << 20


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
        self.sizes = ints_of(files.table["size"])
        self._local: dict[int, LocalFile] = {}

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

    def local_files(self, files: Sequence[int]) -> list[LocalFile]:
        """These files, for the kernel. Those that it maps stay mapped for as long as this list lives."""
        store, new = self.header.store, [file for file in files if file not in self._local]
        for file, location in zip(new, store.locations([self.paths[file] for file in new]), strict=True):
            handle = kernel.active().File(location, size := int(self.sizes[file]), self.mappable)
            self._local.setdefault(file, LocalFile(store, self.paths[file], size, handle))
        return [self._local[file] for file in files]
