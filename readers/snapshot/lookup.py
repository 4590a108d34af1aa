"""From keys to addresses, by binary search in a snapshot's key index."""

from __future__ import annotations

import bisect
import itertools
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.errors import CorruptError, UnknownKey, count, some_rows
from featcache.format.manifests.snapshot_lists import REINDEX
from featcache.format.memory.rows import Array, Ints, ints_of
from featcache.readers.lru import LruCache
from featcache.readers.snapshot.reader import SnapshotReader

HELD_KEYS = 2_000_000


class Lookup:
    """Reads a logarithmic number of the index's row groups for a key, and keeps the recent ones."""

    def __init__(self, source: SnapshotReader) -> None:
        self._source = source
        self._firsts: dict[int, tuple[Any, ...]] = {}
        self._groups: LruCache[tuple[list[Array], Ints]] = LruCache(HELD_KEYS)
        self._all: dict[Any, int] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Lookup, (self._source,)

    def hold_all(self) -> None:
        """Keep every key in memory for `address`, unless there are too many."""
        if self._all is None and len(self._source) <= HELD_KEYS:
            addresses = [index_addresses(self._source, table).tolist() for table in self._source.index.scan()]
            self._all = dict(zip(self.keys(), itertools.chain.from_iterable(addresses), strict=True))

    def address(self, key: Any) -> int | None:
        """The address of a key in the form that `keys` gives, or None if there is no such key."""
        if self._all is not None:
            return self._all.get(key)
        try:
            address = int(self._addresses([key if type(key) is tuple else (key,)])[0])
        except (OverflowError, TypeError, ValueError):
            return None
        return address if address >= 0 else None

    def found(self, keys: pa.Table) -> Ints:
        """The addresses of keys that have the key columns' types. All must be present."""
        addresses = self._addresses(list(zip(*(column.to_pylist() for column in keys.columns), strict=True)))
        if (addresses < 0).any():
            absent = keys.filter(pa.array(addresses < 0))
            source = self._source
            raise UnknownKey(
                f"Version {source.snapshot.version} of {source.header.url} has no row for {count(len(absent), 'key')} "
                f"({some_rows(absent)}). Check the keys, or build them."
            )
        return addresses

    def keys(self) -> list[Any]:
        """Every key in order: bare values for one key column, and tuples for several."""
        found: list[Any] = []
        for table in self._source.index.scan():
            columns = [table[name].to_pylist() for name in self._source.header.schema.key]
            found += columns[0] if len(columns) == 1 else zip(*columns, strict=True)
        return found

    def _addresses(self, keys: list[tuple[Any, ...]]) -> Ints:
        found = np.full(len(keys), -1)
        groups = len(self._source.index.bounds) - 1
        group = 0
        for at in sorted(range(len(keys) if groups else 0), key=keys.__getitem__):
            group = bisect.bisect_right(range(groups), keys[at], group + 1, key=self._first) - 1
            columns, addresses = self._group(group)
            low, high = 0, len(addresses)
            for column, value in zip(columns, keys[at], strict=True):
                low, high = (
                    bisect.bisect_left(column, value, low, high),
                    bisect.bisect(column, value, low, high),
                )
            if low < high:
                found[at] = addresses[low]
        return found

    def _first(self, group: int) -> tuple[Any, ...]:
        if group not in self._firsts:
            self._firsts[group] = tuple(column[:1].tolist()[0] for column in self._group(group)[0])
        return self._firsts[group]

    def _group(self, group: int) -> tuple[list[Array], Ints]:
        return self._groups.get(group, lambda: self._read(group), lambda found: len(found[1]))

    def _read(self, group: int) -> tuple[list[Array], Ints]:
        table = self._source.index.load(group)
        columns = [table[name].to_numpy(zero_copy_only=False) for name in self._source.header.schema.key]
        return columns, index_addresses(self._source, table)


def index_addresses(source: SnapshotReader, index: pa.Table) -> Ints:
    """The addresses of some rows of the key index."""
    files = ints_of(index["_file"])
    rows = ints_of(index["_row"])
    starts = source.files.starts
    if ((files < 0) | (files >= len(source.files))).any() or (
        (rows < 0) | (rows >= np.diff(starts)[files])
    ).any():
        raise CorruptError(f"The key index of {source.header.url} points outside its files. {REINDEX}")
    addresses: Ints = starts[files] + rows
    return addresses
