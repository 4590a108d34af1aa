"""Tables that stay in their Parquet row groups until rows are asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa

from featcache.format.manifests.lists import ListReader
from featcache.format.memory.kernel import intervals_of
from featcache.format.memory.mapped_table import MappedTable, pickling_for_workers
from featcache.format.memory.rows import Flags, Ints, bounds_of, places_of
from featcache.format.storage.store import Store
from featcache.readers.lru import LruCache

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


@dataclass(frozen=True, slots=True)
class _Held:
    """Some row groups, mapped end to end. A row of group g lies `shifts[g]` before its position."""

    table: MappedTable
    groups: Flags
    shifts: Ints


class RowGroupTable:
    """Reads only the row groups asked for. Once coming back to them has cost as much as mapping them, it does."""

    def __init__(self, store: Store, schema: pa.Schema, bounds: Ints, load: Callable[[int], pa.Table]) -> None:
        self._store, self.schema, self.bounds, self.load = store, schema, bounds, load
        self._recent: LruCache[pa.Table] = LruCache(HELD_BYTES)
        self._held: _Held | None = None
        self._visited = np.zeros(len(bounds) - 1, bool)
        self._waste = self._visited_rows = 0

    def __getstate__(self) -> dict[str, object]:
        """Workers share what is mapped. Anyone else can map it again, and needs no copy."""
        return vars(self) if pickling_for_workers() else vars(self) | {"_held": None}

    @staticmethod
    def of_list(store: Store, reader: ListReader) -> RowGroupTable:
        return RowGroupTable(store, reader.schema, bounds_of(reader.rows), reader.read)

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def take(self, index: Ints) -> pa.Table:
        if self._waste > self._visited_rows + VISIT_ROWS:
            self.mapped(self._visited)
        held = self._held
        if held is not None and len(held.table) == len(self):
            return held.table.take(index)
        if not len(index):
            return self.schema.empty_table()
        groups = intervals_of(self.bounds, index)
        if held is not None and held.groups[groups].all():
            return held.table.take(index - held.shifts[groups])
        places = list(places_of(groups if held is None else np.where(held.groups[groups], -1, groups)))
        self._waste += VISIT_ROWS * max(0, sum(self._visited[g] for g, _ in places if g >= 0) - 2)

        def part(place: tuple[int, Ints]) -> pa.Table:
            group, at = place
            if held is not None and group < 0:
                return held.table.take(index[at] - held.shifts[groups[at]]).cast(self.schema)
            table = self._recent.get(group, lambda: self._read(group), lambda table: table.nbytes)
            return table.take(index[at] - self.bounds[group])

        if len(places) == 1:
            return part(places[0])
        table = pa.concat_tables(self._store.each(part, places))
        return table.take(np.argsort(np.concatenate([at for _, at in places]), kind="stable"))

    def _read(self, group: int) -> pa.Table:
        rows = int(self.bounds[group + 1] - self.bounds[group])
        if self._visited[group]:
            self._waste += rows
        else:
            self._visited[group], self._visited_rows = True, self._visited_rows + rows
        return self.load(group)

    def scan(self) -> Iterator[pa.Table]:
        return self._store.each(self.load, range(len(self.bounds) - 1))

    def mapped(self, groups: Flags | None = None) -> None:
        """Map these row groups, by default all, and those that are mapped already."""
        wanted, held = np.ones_like(self._visited) if groups is None else groups.copy(), self._held
        self._waste = 0
        if held is not None:
            if not (wanted & ~held.groups).any():
                return
            wanted |= held.groups

        def load(group: int) -> pa.Table:
            if held is not None and held.groups[group]:
                start, stop = self.bounds[group : group + 2] - held.shifts[group]
                return held.table.table.slice(start, stop - start)
            return self._recent.peek(group) or self.load(group)

        table = MappedTable.of(self.schema, self._store.each(load, np.flatnonzero(wanted).tolist()))
        skipped = bounds_of(np.diff(self.bounds) * ~wanted)
        self._held, self._recent = _Held(table, wanted, skipped[:-1]), LruCache(HELD_BYTES)
        self._visited |= wanted
        self._visited_rows = int(np.diff(self.bounds)[self._visited].sum())
