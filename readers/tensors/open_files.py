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
from featcache.format.memory.limits import usable_memory
from featcache.format.memory.rows import Buffer, Flags, Ints, arrow_of, bounds_of, ints_of, one_array
from featcache.format.parquet.blocks import BlockSums, salt_of
from featcache.format.parquet.file_reader import FileReader
from featcache.format.storage.local import LocalStore
from featcache.readers.lru import LruCache
from featcache.readers.tensors.copier import Blame, LocalFile

OPEN_GROUPS = 2_000
"""How many row groups' footer entries are kept parsed."""
DECODED_BYTES = 256 << 20
HELD_SUMS = 32 << 20
"""So many block checksums of remote files are kept, which cover 128 GiB."""
UNKNOWN = -1


class OpenFiles:
    """Holds no file descriptor."""

    def __init__(self, header: CacheHeader, files: FileList, blame: Blame) -> None:
        self._blame = blame
        self.header = header
        self.files = files
        self.paths = files.paths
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
        self._sums: LruCache[BlockSums] = LruCache(HELD_SUMS)
        self.covered = np.full(len(files), UNKNOWN)
        """How many bytes of each file have block checksums, where that is known. It is 0 for a file with none."""

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenFiles, (self.header, self.files, self._blame)

    @cached_property
    def mappable(self) -> bool:
        return self.header.store.mappable()

    @cached_property
    def fits_memory(self) -> bool:
        """If not, look-ups do without maps, which read much around each page that is missing."""
        return self.files.size < usable_memory() // 2

    @cached_property
    def sound_rows(self) -> Flags:
        """By address, the rows that this process has compared with their digests, for lack of block checksums."""
        return np.zeros(self.files.rows, bool)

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

    def decoded(self, name: str, group: int, checked: bool) -> Buffer:
        reader, at = self.open(group)
        return self._decoded.get((name, group, checked), lambda: reader.decoded(at, name, checked), len)

    def footer_checksums(self, files: Ints) -> list[str]:
        return list(self.files.table["footer_checksum"].take(arrow_of(files)).to_pylist())

    def sums(self, file: int) -> BlockSums:
        """The block checksums of a file that is known to have some."""
        covered = int(self.covered[file])
        return self._sums.get(
            file, lambda: BlockSums(self.header.store, self.files[file], covered), lambda sums: sums.count
        )

    def set_covered(self, files: Ints, covered: Ints) -> None:
        """Note what has been found out about some files' block checksums, and tell the kernel."""
        some = files[covered > 0]
        if isinstance(self.header.store, LocalStore) and len(some):
            salts = map(salt_of, self.footer_checksums(some))
            sizes = covered[covered > 0].tolist()
            for local, size, salt in zip(self.local_files(some.tolist()), sizes, salts, strict=True):
                local.handle.cover(size, salt)
        self.covered[files] = covered

    def local_files(self, files: Sequence[int]) -> list[LocalFile]:
        """These files, for the kernel. Those that it maps stay mapped for as long as this list lives."""
        if new := [file for file in files if file not in self._local]:
            locations = self.header.store.locations([self.paths[file] for file in new])
            for file, location in zip(new, locations, strict=True):
                handle = kernel.active().File(location, int(self.sizes[file]), self.mappable)
                self._local.setdefault(file, LocalFile(self.header, self.files, file, handle, self._blame))
        return [self._local[file] for file in files]
