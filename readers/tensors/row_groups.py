"""Tables that stay in their Parquet row groups until rows are asked for."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa

from featcache.format.manifests.lists import ListReader
from featcache.format.memory.kernel import intervals_of
from featcache.format.memory.mapped_table import CHUNK_ROWS, MappedTable, pickling_for_workers
from featcache.format.memory.rows import Flags, Ints, arrow_of, bounds_of, places_of
from featcache.format.storage.store import Store
from featcache.readers.lru import LruCache

HELD_BYTES = 16 << 20
VISIT_ROWS = 2_000
"""Taking rows from one more row group costs about as much as decoding this many."""
JOINING_ROWS = 4 * VISIT_ROWS
"""The fixed cost of reading several row groups in one call."""


class Table(Protocol):
    """Rows by index."""

    schema: pa.Schema

    def __len__(self) -> int: ...

    def take(self, index: Ints) -> pa.Table: ...

    def scan(self) -> Iterator[pa.Table]: ...

    def mapped(self) -> object:
        """Prepare for access in any order, in a form that worker processes share."""


@dataclass(frozen=True, slots=True)
class _Held:
    """Some row groups, mapped end to end in any order. A row of group g lies `shifts[g]` before its index."""

    table: MappedTable
    groups: Flags
    shifts: Ints
    whole: bool
    """Whether it has every row, at its own index."""


class RowGroupTable:
    """Reads only the row groups asked for. Once visiting them costs as much as mapping them, it maps them.

    `load_many` gives the rows of some ascending groups, in pieces, more cheaply than `load` would. Rows that are
    read once, as in stored order, never go to a temporary file.
    """

    def __init__(
        self,
        store: Store,
        schema: pa.Schema,
        bounds: Ints,
        load: Callable[[int], pa.Table],
        load_many: Callable[[Ints], Iterator[pa.Table]] | None = None,
    ) -> None:
        self._store = store
        self.schema = schema
        self.bounds = bounds
        self.load = load
        self._load_many = load_many
        self._rows = np.diff(bounds)
        self._recent: LruCache[pa.Table] = LruCache(HELD_BYTES)
        self._held = self._nothing()
        self._visited = np.zeros(len(bounds) - 1, bool)
        self._waste = self._visited_rows = 0
        self._may_fit = True

    def __getstate__(self) -> dict[str, object]:
        """Workers share what is mapped. Anyone else can map it again, and needs no copy."""
        return vars(self) if pickling_for_workers() else vars(self) | {"_held": self._nothing()}

    def _nothing(self) -> _Held:
        shifts = np.zeros_like(self._rows)
        return _Held(MappedTable.of(self.schema, []), shifts > 0, shifts, whole=False)

    @staticmethod
    def of_list(store: Store, reader: ListReader) -> RowGroupTable:
        return RowGroupTable(store, reader.schema, bounds_of(reader.rows), reader.read)

    @staticmethod
    def of_mapped(store: Store, table: MappedTable) -> RowGroupTable:
        bounds = np.array([*range(0, len(table), CHUNK_ROWS), len(table)])
        return RowGroupTable(store, table.schema, bounds, functools.partial(_chunk_of, table))

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def take(self, index: Ints) -> pa.Table:
        if self._waste > self._visited_rows + VISIT_ROWS:
            self.mapped(self._visited)
        if (held := self._held).whole:
            return held.table.take(index)
        if not len(index):
            return self.schema.empty_table()
        if len(index) > VISIT_ROWS and _consecutive(index):
            # In a scan, finding the group of each row would cost more than decoding it.
            first, last = intervals_of(self.bounds, index[[0, -1]]).tolist()
            if not held.groups[first : last + 1].all():
                held = self._joined_if_cheaper(np.arange(first, last + 1))
            if not held.groups[first : last + 1].any():
                tables = self._store.each(self._visit, range(first, last + 1))
                return pa.concat_tables(tables).slice(index[0] - self.bounds[first], len(index))
        groups = intervals_of(self.bounds, index)
        if not held.groups[groups].all():
            held = self._joined_if_cheaper(groups)
        if held.groups[groups].all():
            return held.table.take(index - held.shifts[groups])
        places = list(places_of(np.where(held.groups[groups], -1, groups)))
        self._waste += VISIT_ROWS * max(0, sum(self._visited[g] for g, _ in places if g >= 0) - 2)

        def part(place: tuple[int, Ints]) -> pa.Table:
            group, at = place
            if group < 0:
                return held.table.take(index[at] - held.shifts[groups[at]]).cast(self.schema)
            return self._visit(group).take(arrow_of(index[at] - self.bounds[group]))

        if len(places) == 1:
            return part(places[0])
        table = pa.concat_tables(self._store.each(part, places))
        return table.take(arrow_of(np.argsort(np.concatenate([at for _, at in places]), kind="stable")))

    def _joined_if_cheaper(self, groups: Ints) -> _Held:
        """Many small groups cost less to read together than to visit even once. They stay in memory, if they fit."""
        held = self._held
        if not (self._load_many and self._may_fit):
            return held
        new = np.flatnonzero((np.bincount(groups, minlength=len(self._rows)) > 0) & ~held.groups)
        if JOINING_ROWS + len(held.table) + self._rows[new].sum() < VISIT_ROWS * len(new):
            tables = []
            size = 0
            for table in itertools.chain([held.table.table], self._load_many(new)):
                tables.append(table)
                if (size := size + table.nbytes) > HELD_BYTES:
                    self._may_fit = False
                    return held
            self._hold(MappedTable.in_memory(self.schema, tables), new)
        return self._held

    def _visit(self, group: int) -> pa.Table:
        return self._recent.get(group, lambda: self._read(group), lambda table: table.nbytes)

    def _read(self, group: int) -> pa.Table:
        rows = int(self._rows[group])
        if self._visited[group]:
            self._waste += rows
        else:
            self._visited[group], self._visited_rows = True, self._visited_rows + rows
        return self.load(group)

    def scan(self) -> Iterator[pa.Table]:
        return self._store.each(self.load, range(len(self._rows)))

    def mapped(self, groups: Flags | None = None) -> None:
        """Map these row groups, by default all, and those that are mapped already."""
        held = self._held
        self._waste = 0
        new = ~held.groups if groups is None else groups & ~held.groups
        if not new.any():
            return
        recent = {group: table for group, table in self._recent.items() if new[group]}
        unread = np.setdiff1d(np.flatnonzero(new), np.array(list(recent), np.int64), assume_unique=True)
        loaded = self._load_many(unread) if self._load_many else self._store.each(self.load, unread.tolist())
        table = MappedTable.of(self.schema, itertools.chain(held.table.scan(), recent.values(), loaded))
        self._hold(table, np.array([*recent, *unread], np.int64))

    def held(self) -> tuple[MappedTable, Ints]:
        """What is mapped now, and for each row group that is, how far its rows lie before their indexes."""
        held = self._held
        return held.table, held.shifts

    def _hold(self, table: MappedTable, added: Ints) -> None:
        """`table` has the rows that are held now, and then those of the groups `added`."""
        groups = self._held.groups.copy()
        shifts = self._held.shifts.copy()
        groups[added] = self._visited[added] = True
        shifts[added] = self.bounds[added] - len(self._held.table) - bounds_of(self._rows[added])[:-1]
        self._held = _Held(table, groups, shifts, len(table) == len(self) and not shifts.any())
        self._recent = LruCache(HELD_BYTES)
        self._visited_rows = int(self._rows[self._visited].sum())


def _chunk_of(table: MappedTable, group: int) -> pa.Table:
    return table.table.slice(group * CHUNK_ROWS, CHUNK_ROWS)


def _consecutive(index: Ints) -> bool:
    return bool(index[-1] - index[0] == len(index) - 1 and (index[1:] > index[:-1]).all())
