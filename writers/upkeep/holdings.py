"""What a cache holds for the keys of a work list: each key's row or skip, and the stamp that goes with it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.manifests.file_list import FileList
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.lists import ListReader
from featcache.format.manifests.state import State, from_state
from featcache.format.manifests.versions import Version, index_fields, key_list_fields
from featcache.format.memory.rows import Flags, Ints, ints_of, one_array
from featcache.readers.snapshot.lookup import index_addresses
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.readers.state.open_snapshot import is_settled, live_rows, snapshot_at
from featcache.sql.ledger.key_order import flags_of, keys_of, places_in
from featcache.writers.intake.stamps import are_plain, scheme_of
from featcache.writers.intake.work_list import WorkList


@dataclass(frozen=True)
class Holdings:
    """What a cache holds at one moment.

    Some arrays have an entry for each key of the work list, in the work list's order. The others have an entry for
    each *row*, which is a place in `index`.
    """

    work: WorkList
    state: State
    source: SnapshotReader

    @staticmethod
    def of(work: WorkList) -> Holdings:
        def look(state: State) -> Holdings:
            if not state.head.version and not state.commits:
                return Holdings(work, state, SnapshotReader(work.header, FileList.of([])))
            source = snapshot_at(work.header, state.head) if _is_whole(state) else live_rows(state)
            return Holdings(work, state, source)._loaded()

        return from_state(work.header, look)

    def _loaded(self) -> Holdings:
        """Read the lists now, so that `from_state` can start again if gc has taken one."""
        _ = self.stamps, self.addresses
        return self

    @cached_property
    def settled(self) -> bool:
        """Whether the rows are those of the head's complete snapshot."""
        return _is_whole(self.state)

    @property
    def head(self) -> Version:
        return self.state.head

    @cached_property
    def index(self) -> pa.Table:
        """The key index of all live rows, including those of keys that the work list does not name."""
        fields = index_fields(self.work.header.schema)
        return joined(fields, self.source.index.scan() if len(self.source) else [])

    @cached_property
    def entries(self) -> pa.Table:
        """The key list, without the row groups in which no key has a stamp or a group."""
        header = self.work.header
        return joined(key_list_fields(header.schema), entries_with(header, self.head, "_stamp", "_group"))

    @cached_property
    def rows(self) -> Ints:
        """For each key of the work list, its row, or -1."""
        return self.places(self.index)

    @cached_property
    def addresses(self) -> Ints:
        """For each row, its address in `source`."""
        return index_addresses(self.source, self.index)

    @cached_property
    def bases(self) -> Ints:
        """For each key of the work list, the `_base` of its row, or -1."""
        return np.append(ints_of(self.index["_base"]), -1)[self.rows]

    @cached_property
    def skipped(self) -> Flags:
        """For each key of the work list, whether it is skipped."""
        return self.places(self.source.skipped) >= 0 if self.head.version else np.zeros(len(self.work), bool)

    @cached_property
    def held(self) -> Flags:
        """For each key of the work list, whether it has a row or a skip."""
        return (self.rows >= 0) | self.skipped

    @cached_property
    def others(self) -> Ints:
        """The rows of keys that the work list does not name."""
        other = np.ones(len(self.index) + 1, bool)
        other[self.rows] = False
        return np.flatnonzero(other[:-1])

    @cached_property
    def row_stamps(self) -> pa.Array:
        """For each row, its stamp. A row that was stored without a stamp has the one in the key list."""
        own = one_array(self.index["_stamp"])
        return pc.coalesce(own, self.of_rows("_stamp")) if own.null_count else own

    @cached_property
    def stamps(self) -> pa.Array:
        """For each key of the work list, the stamp of its row or skip, or null."""
        found = taken(self.row_stamps, self.rows)
        return pc.if_else(self.skipped, self.declared("_stamp"), found) if self.skipped.any() else found

    def declared(self, name: str) -> pa.Array:
        """For each key of the work list, its `_stamp` or `_group` in the key list."""
        return taken(self.entries[name], self.places(self.entries))

    def of_rows(self, name: str) -> pa.Array:
        """For each row, its key's `_stamp` or `_group` in the key list."""
        width = len(self.work.header.schema.key)
        return taken(self.entries[name], places_in(keys_of(self.entries, width), keys_of(self.index, width)))

    def rows_in_groups_of(self, rows: Ints) -> Ints:
        """These rows and the rest of their groups, ascending."""
        groups = self.of_rows("_group")
        mates = flags_of(pc.is_in(groups, groups.take(rows).drop_null()))
        return np.union1d(rows, np.flatnonzero(mates))

    def places(self, table: pa.Table) -> Ints:
        """For each key of the work list, its place in a table that is sorted by key, or -1."""
        work = self.work
        places = np.full(len(work), -1)
        if len(table):
            indices, keys = self._in_key_order
            stored = table.select(keys.column_names).cast(keys.schema)
            if stored.equals(keys):
                places[indices] = np.arange(len(work))
            else:
                places[indices] = places_in(keys_of(stored, keys.num_columns), keys_of(keys, keys.num_columns))
        return places

    @cached_property
    def _in_key_order(self) -> tuple[Ints, pa.Table]:
        indices = self.work.ordinals(np.arange(len(self.work)))
        return indices, self.work.keys(indices)


def _is_whole(state: State) -> bool:
    """Whether the head's snapshot has all the rows that count.

    Once the keys are declared and all have rows, a late commit adds nothing. It can still add a row for a skipped
    key.
    """
    head = state.head
    final = head.complete and head.closed and not (head.snapshot and head.snapshot.skipped)
    return is_settled(state) or (final and not state.lost(state.merged))


def force_floor(head: Version, force: object, token: str | None) -> int:
    """The `_base` from which rows count for a build with this `force`. Older rows are to be encoded again."""
    if force is True:
        return head.version + 1
    return head.forced.get(token, head.version + 1) if token else 0


def taken(column: pa.Array | pa.ChunkedArray, places: Ints) -> pa.Array:
    """The values at `places`, and null for each place that is -1."""
    return one_array(column).take(pa.array(places, mask=places < 0))


def stamps_all_keys(header: CacheHeader, head: Version, scheme: str) -> bool:
    """Whether the statistics of the key list show that every key has a stamp of this scheme."""
    if head.keys is None:
        return False
    found = _statistics(ListReader(header.store, head.keys, key_list_fields(header.schema)), "_stamp")
    ranges = [each and each.has_min_max and not each.null_count and (each.min, each.max) for each in found]
    return all(bounds and all(bound.startswith(f"{scheme}#") for bound in bounds) for bounds in ranges)


def declared_scheme(header: CacheHeader, head: Version) -> str | None:
    """The scheme of the first stamp in the key list."""
    for entries in entries_with(header, head, "_stamp"):
        if len(stamps := entries["_stamp"].drop_null()):
            return scheme_of(stamps[0].as_py())
    return None


def has_plain_stamps(header: CacheHeader, head: Version) -> bool:
    return any(pc.any(are_plain(entries["_stamp"])).as_py() for entries in entries_with(header, head, "_stamp"))


def entries_with(header: CacheHeader, head: Version, *names: str) -> Iterator[pa.Table]:
    """The row groups of the key list in which one of these columns may have a value."""
    if head.keys is None:
        return
    reader = ListReader(header.store, head.keys, key_list_fields(header.schema))
    columns = [_statistics(reader, name) for name in names]
    for group, rows in enumerate(reader.rows):
        if any(column[group] is None or column[group].null_count < rows for column in columns):
            yield reader.read(group)


def _statistics(reader: ListReader, name: str) -> list[Any]:
    """A column's Parquet statistics in each row group, with None where there are none."""
    stored = reader.metadata.schema.names
    groups = map(reader.metadata.row_group, range(len(reader.rows)))
    return [group.column(stored.index(name)).statistics if name in stored else None for group in groups]


def joined(fields: pa.Schema, tables: Iterable[pa.Table]) -> pa.Table:
    """One table of all `tables`. Stamps become large strings, so that any number of them fit in one array."""
    large = pa.schema(
        [field.with_type(pa.large_string()) if field.name == "_stamp" else field for field in fields]
    )
    return pa.concat_tables([large.empty_table(), *(table.cast(large) for table in tables)]).combine_chunks()
