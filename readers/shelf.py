"""A list of data files, opened as they are needed. Row groups are numbered through the whole list."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.file_reader import FileReader
from featcache.format.files import FileList
from featcache.format.header import Home
from featcache.format.mapped import map_file
from featcache.format.rows import Buffer, Ints, bounds_of, ints_of, whole
from featcache.readers.recent import Recent

OPEN_GROUPS = 2_000
"""How many row groups' footer entries are kept parsed."""
DECODED_BYTES = 256 << 20
MOST_MAPS = 30_000
"""For the whole process. Linux allows 65,530 by default, and libraries need their share."""

_shelves: weakref.WeakSet[Shelf] = weakref.WeakSet()


class Shelf:
    """Holds no file descriptor."""

    def __init__(self, home: Home, files: FileList) -> None:
        self.home, self.files, self.paths = home, files, files.paths
        groups = whole(files.table["groups"])
        counts = ints_of(groups.value_lengths())
        self.bounds = bounds_of(ints_of(groups.flatten()))
        """The address at which each row group starts, and the end."""
        self.first_group = bounds_of(counts)
        self.file_of = np.repeat(np.arange(len(files)), counts)
        self._readers: Recent[FileReader] = Recent(OPEN_GROUPS)
        self._decoded: Recent[Buffer] = Recent(DECODED_BYTES)
        self._maps: dict[int, pa.Buffer] = {}
        self._pointers = np.zeros(len(files), np.int64)

    def __reduce__(self) -> tuple[Any, ...]:
        return Shelf, (self.home, self.files)

    @cached_property
    def mappable(self) -> bool:
        return self.home.store.mappable()

    def reader(self, file: int) -> FileReader:
        return self._readers.get(
            file, lambda: FileReader(self.home, self.files[file]), lambda reader: len(reader.file.groups)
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
        _shelves.add(self)
        if len(fresh) + sum(len(shelf._maps) for shelf in list(_shelves)) > MOST_MAPS:
            return None
        for file in fresh:
            reader = self.reader(file)
            try:
                memory = map_file(self.home.store.location(reader.file.path))
            except OSError:
                return None
            with reader.reading():
                if memory.size != reader.file.size:
                    raise ValueError(f"it has {memory.size:,} bytes, not {reader.file.size:,}")
            self._pointers[file] = self._maps.setdefault(file, memory).address
        return self._pointers[files]
