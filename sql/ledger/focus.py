"""The few keys of a large cache that a small change concerns, so that only those keys are loaded into DuckDB.

A key is *quiet* if its only row is in the snapshot and is plainly live, or if it is deleted and has no row. No merge
and no build can change a quiet key, unless it shares a group with a *loud* key, which is any other. The key list and
the index are both sorted, so one pass over the two finds all loud keys. ledger.sql then judges them as usual.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.manifests.state import State, file_rows, index_rows, key_rows
from featcache.format.manifests.versions import index_fields, key_list_fields
from featcache.format.memory.rows import Flags, Ints, ints_of, one_array
from featcache.sql.ledger.key_order import distinct, flags_of, is_sorted, keys_of, places_in, side_by_side

LEAST_LIMIT = 4_096
MOST_LIMIT = 1 << 20
LIMIT_SHARE = 8


@dataclass(frozen=True, slots=True)
class Part:
    """Some rows of a list, and their ascending places in it."""

    table: pa.Table
    places: Ints


@dataclass(frozen=True, slots=True)
class Focus:
    keys: pa.Table
    """Every key in focus, sorted."""
    entries: Part
    """The entries of those keys in the key list."""
    rows: Part
    """The rows of those keys in the snapshot's index."""


def focus_limit(state: State) -> int:
    """The most keys in a focus. With more, loading all keys is faster, and DuckDB can spill them to disk."""
    keys = state.head.keys.rows if state.head.keys else state.merged.rows
    return min(MOST_LIMIT, max(LEAST_LIMIT, keys // LIMIT_SHARE))


def focus_on(
    state: State, named: pa.Table | None = None, groups: pa.Array | None = None, *, rows: bool = True
) -> Focus | None:
    """The loud keys and the keys `named`, with the rest of their groups and all keys of `groups`.

    Returns None if these keys are too many. Without `rows` the index is not read, and every key counts as quiet.
    """
    schema = state.header.schema
    unmerged = state.sound_unmerged if rows else []
    tables = [schema.key_fields.empty_table() if named is None else named]
    if len(tables[0]) + sum(file.rows for file in unmerged) > focus_limit(state):
        return None
    tables += [table.select(schema.key) for table in file_rows(state.header, unmerged)]
    keys = distinct(pa.concat_tables(tables))
    known = pa.array([], pa.string()) if groups is None else groups
    while found := _scan(state, keys, known, rows):
        met = one_array(found.entries.table["_group"]).drop_null()
        if flags_of(pc.is_in(met, known)).all():
            break
        known = pa.concat_arrays([known, met]).unique()
    return found


def _scan(state: State, named: pa.Table, groups: pa.Array, rows: bool) -> Focus | None:
    """One pass over the key list and the index. None if too many keys are loud, or if a list is not sorted."""
    header = state.header
    head = state.head
    schema = header.schema
    width = len(schema.key)
    fields = [key_list_fields(schema), index_fields(schema)]
    streams = [key_rows(header, head), index_rows(header, head) if rows else [], [named]]
    lost = np.array(state.lost(state.merged) if rows else [], np.int64)
    room = focus_limit(state)
    picked = [[Part(kind.empty_table(), np.empty(0, np.int64))] for kind in fields]
    starts = [0, 0]
    for entries, index, asked in side_by_side(streams, [*fields, schema.key_fields], width):
        entry_keys, row_keys, asked_keys = (keys_of(table, width) for table in (entries, index, asked))
        if not is_sorted(entry_keys) or not is_sorted(row_keys):
            return None
        # `loud_entries` has one more place at its end, which the -1 of a key that is not in the key list selects.
        entry_of = places_in(entry_keys, row_keys)
        loud_entries = np.zeros(len(entries) + 1, bool)
        if rows:
            # A wanted key is loud unless it has a row.
            loud_entries[:-1] = flags_of(entries["_wanted"])
        loud_entries[entry_of] = False
        loud_entries[places_in(entry_keys, asked_keys)] = True
        if len(groups):
            loud_entries[:-1] |= flags_of(pc.is_in(entries["_group"], groups))
        # Once keys are declared, a row whose key is not in the key list is unexpected.
        loud_entries[-1] = head.closed
        loud_rows = loud_entries[entry_of] | _in_doubt(entries, index, entry_of)
        loud_rows |= np.isin(ints_of(index["_file"]), lost)
        asked_rows = places_in(row_keys, asked_keys)
        loud_rows[asked_rows[asked_rows >= 0]] = True
        loud_entries[entry_of[loud_rows]] = True
        for at, (table, loud) in enumerate([(entries, loud_entries[:-1]), (index, loud_rows)]):
            if len(places := np.flatnonzero(loud)):
                picked[at].append(Part(table.take(places), starts[at] + places))
            starts[at] += len(table)
        if (room := room - max(loud_entries[:-1].sum(), loud_rows.sum())) < 0:
            return None
    found = [
        Part(pa.concat_tables(p.table for p in parts), np.concatenate([p.places for p in parts]))
        for parts in picked
    ]
    return Focus(
        distinct(pa.concat_tables([named, *(part.table.select(schema.key) for part in found)])), *found
    )


def _in_doubt(entries: pa.Table, index: pa.Table, entry_of: Ints) -> Flags:
    """Which rows have an entry in the key list that may make them dead or unexpected.

    This is the liveness rule in NumPy. It must flag every such row that the statement `judge` in ledger.sql would.
    """
    if not len(entries) or not len(index):
        return np.zeros(len(index), bool)
    doubted = ~flags_of(entries["_wanted"])[entry_of] | (
        ints_of(index["_base"]) < ints_of(entries["_since"])[entry_of]
    )
    if index["_stamp"].null_count < len(index):
        doubted |= flags_of(pc.not_equal(index["_stamp"], entries["_stamp"].take(np.maximum(entry_of, 0))))
    found: Flags = doubted & (entry_of >= 0)
    return found
