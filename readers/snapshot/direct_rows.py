"""Single rows of a snapshot in microseconds, once their scalars and the places of their tensors are mapped."""

from __future__ import annotations

import contextlib
import functools
from bisect import bisect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.errors import CacheError
from featcache.format.memory.kernel import intervals_of
from featcache.format.memory.mapped_table import MappedTable
from featcache.format.memory.rows import Array, Ints, one_array
from featcache.format.schema import Names, as_names
from featcache.format.storage.local import LocalStore
from featcache.readers.snapshot.fetches import chosen_columns
from featcache.readers.snapshot.located import batch_column, is_numeric
from featcache.readers.snapshot.lookup import Lookup
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.readers.snapshot.take import cut_tensors
from featcache.readers.tensors.direct import DirectColumn, NotDirect
from featcache.readers.tensors.row_groups import VISIT_ROWS, RowGroupTable

LEAST_GETS = 32
KEY_TYPES = frozenset([int, str, bytes, np.int64, np.int32, np.str_])
"""A dict would take True and 1.0 for the key 1."""


class Cells:
    """Some columns of a mapped table. Row group g, if there are `bounds`, lies `shifts[g]` rows before its index."""

    def __init__(self, table: MappedTable, bounds: Ints | None = None, shifts: Ints | None = None) -> None:
        self.names: list[str] = table.schema.names
        self._bounds = bounds
        self._shifts = shifts if shifts is not None and shifts.any() else None
        self._columns = [_indexable(one_array(column)) for column in table.table.columns]
        self.getters: list[Callable[[int], Any]] = [self._getter(column) for column in self._columns]
        """For each column, a function from an index to a Python value."""

    @staticmethod
    def of(table: RowGroupTable) -> Cells:
        """Those row groups of the table that have been mapped."""
        held, shifts = table.held()
        return Cells(held, table.bounds, shifts)

    def _getter(self, column: Array | pa.Array) -> Callable[[int], Any]:
        get = column.data.__getitem__ if isinstance(column, np.ndarray) else lambda row: column[row].as_py()
        if self._bounds is None or self._shifts is None:
            return get
        ends = self._bounds[1:].tolist()
        shifts = self._shifts.tolist()
        return lambda index: get(index - shifts[bisect(ends, index)])

    def take(self, indexes: Ints) -> list[Any]:
        """Each column at these indexes, as a batch holds it."""
        if self._bounds is not None and self._shifts is not None:
            indexes = indexes - self._shifts[intervals_of(self._bounds, indexes)]
        return [
            column[indexes] if isinstance(column, np.ndarray) else batch_column(column.take(indexes))
            for column in self._columns
        ]


def _indexable(column: pa.Array) -> Array | pa.Array:
    return (
        column.to_numpy(zero_copy_only=False) if is_numeric(column.type) and not column.null_count else column
    )


def direct_column(source: SnapshotReader, name: str, checksums: bool) -> DirectColumn:
    check_rows = functools.partial(source.check_unless_covered, access="once")
    return DirectColumn(source.column(name), check_rows if checksums else None)


class DirectRows:
    """`Snapshot.get` for a caller that comes often. Rows are mapped once the calls have cost as much as that would."""

    def __init__(self, source: SnapshotReader, lookup: Lookup) -> None:
        self._source = source
        self._lookup = lookup
        self._patience = LEAST_GETS + len(source.open_files.file_of) + source.files.rows // VISIT_ROWS
        self._calls: dict[Any, int] = {}
        self._readers: dict[Any, list[tuple[str, Callable[..., Any]]] | None] = {}
        """By the columns that are asked for: a function for each, or None if they have no direct way."""
        self._cut: dict[Any, Sequence[str]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return DirectRows, (self._source, self._lookup)

    def get(self, key: Any, columns: Names, span: Any) -> dict[str, Any] | None:
        """The row, or None if it must be read in the general way, which also raises any error that is due."""
        names = columns if columns is None else as_names(columns)
        if not (readers := self._readers.get(names) or self._readers_in_time(names)):
            return None
        if type(key) not in KEY_TYPES and not (type(key) is tuple and KEY_TYPES.issuperset(map(type, key))):
            return None
        if (address := self._lookup.address(key)) is None:
            return None
        try:
            if span is None:
                return {name: read(address) for name, read in readers}
            if type(span) is not tuple or len(span) != 2 or not all(map(_is_step, span)):
                return None
            if names not in self._cut:
                tensors = [name for name, _ in readers if name in self._source.header.schema.tensors]
                self._cut[names] = cut_tensors(self._source, tensors)
            cut = self._cut[names]
            start, stop = map(int, span)
            return {
                name: read(address, start, stop) if name in cut else read(address) for name, read in readers
            }
        except NotDirect:
            return None

    def _readers_in_time(self, names: tuple[str, ...] | None) -> list[tuple[str, Callable[..., Any]]] | None:
        calls = self._calls[names] = self._calls.get(names, 0) + 1
        if calls != self._patience or not isinstance(self._source.header.store, LocalStore):
            return None
        # Damage in some other file, or a lack of scratch space, is no reason to refuse this row.
        with contextlib.suppress(CacheError, NotDirect):
            self._readers[names] = self._mapped(names)
        return self._readers.get(names)

    def _mapped(self, names: tuple[str, ...] | None) -> list[tuple[str, Callable[..., Any]]]:
        source = self._source
        scalars, tensors = chosen_columns(source, names)
        readers: dict[str, Callable[..., Any]] = {}
        for name in tensors:
            source.column(name).prepare(np.ones(len(source.open_files.file_of), bool))
            readers[name] = direct_column(source, name, checksums=True).value
        if len(scalars):
            (table := source.scalars(scalars.names)).mapped()
            readers |= zip(scalars.names, Cells.of(table).getters, strict=True)
        self._lookup.hold_all()
        return [(name, readers[name]) for name in names or source.header.schema.columns]


def _is_step(edge: Any) -> bool:
    return (type(edge) is int or isinstance(edge, np.signedinteger)) and bool(edge >= 0)
