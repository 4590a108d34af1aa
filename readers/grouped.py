"""Tables that stay in their Parquet row groups until rows are asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
import pyarrow as pa

from featcache.format.lists import ListReader
from featcache.format.mapped import Mapped
from featcache.format.rows import Ints, bounds_of, places_of
from featcache.format.storage import Store
from featcache.readers.recent import Recent

HELD_BYTES = 16 << 20
VISIT_ROWS = 2_000
"""Taking rows from one more row group costs about as much as decoding this many."""


class Table(Protocol):
    """Rows by position."""

    schema: pa.Schema

    def __len__(self) -> int: ...

    def take(self, index: Ints) -> pa.Table: ...

    def scan(self) -> Iterator[pa.Table]: ...

    def mapped(self) -> object:
        """Prepare for access in any order, in a form that worker processes share."""


class GroupedTable:
    """Reads only the row groups asked for, until that has cost as much as mapping them all. Then it maps."""

    def __init__(self, store: Store, schema: pa.Schema, bounds: Ints, load: Callable[[int], pa.Table]) -> None:
        self._store, self.schema, self.bounds, self.load = store, schema, bounds, load
        self._recent: Recent[pa.Table] = Recent(HELD_BYTES)
        self._mapped: Mapped | None = None
        self._waste = 0

    @staticmethod
    def of_list(store: Store, reader: ListReader) -> GroupedTable:
        return GroupedTable(store, reader.schema, bounds_of(reader.rows), reader.read)

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def take(self, index: Ints) -> pa.Table:
        if self._mapped is not None or self._waste > len(self) + VISIT_ROWS:
            return self.mapped().take(index)
        if not len(index):
            return self.schema.empty_table()
        places = list(places_of(np.searchsorted(self.bounds, index, "right") - 1))
        self._waste += VISIT_ROWS * max(0, len(places) - 2) - len(index)

        def part(place: tuple[int, Ints]) -> pa.Table:
            group, at = place
            table = self._recent.get(group, lambda: self._read(group), lambda table: table.nbytes)
            return table.take(index[at] - self.bounds[group])

        if len(places) == 1:
            return part(places[0])
        table = pa.concat_tables(self._store.each(part, places))
        return table.take(np.argsort(np.concatenate([at for _, at in places]), kind="stable"))

    def _read(self, group: int) -> pa.Table:
        self._waste += int(self.bounds[group + 1] - self.bounds[group])
        return self.load(group)

    def scan(self) -> Iterator[pa.Table]:
        return self._store.each(self.load, range(len(self.bounds) - 1))

    def mapped(self) -> Mapped:
        if self._mapped is None:
            self._mapped, self._recent = Mapped.of(self.schema, self.scan()), Recent(HELD_BYTES)
        return self._mapped
