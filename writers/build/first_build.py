"""Declaring and merging the first build of a cache without DuckDB, whose start is most of a small call's time.

Each function gives the version that `sql/ledger/` would give, or None unless the case is the plain one: the cache
has never held anything but this work list, and no row is in doubt.
"""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.manifests.file_list import FileList
from featcache.format.manifests.lists import write_list
from featcache.format.manifests.state import State, file_rows, key_rows, state_at
from featcache.format.manifests.versions import Version, key_list_fields, successor
from featcache.sql.ledger.key_order import order_of
from featcache.writers.intake.work_list import WorkList
from featcache.writers.upkeep.fold import absorbing
from featcache.writers.upkeep.merge import write_snapshot

MOST_KEYS = 1 << 20
"""The key list and the index are held in memory here."""


def first_declaration(head: Version, work: WorkList, job: str) -> Version | None:
    """The version in which the keys of `work` are wanted. `job` is their `declaration`, with no `force`."""
    if head.closed or head.keys or head.pending or not _is_plain(head, work):
        return None
    if state_at(work.header, head, strict=False).listed:
        return None
    entries = _key_list(work)
    keys = write_list(work.header.store, entries.schema, [entries])
    return successor(head, "expect", closed=True, work_list=job, keys=keys)


def lacks_every_key(state: State, work: WorkList) -> bool:
    """Whether the keys of `work` have been declared, and nothing else has happened."""
    return not state.commits and not state.head.pending and _declared_entries(state, work) is not None


def first_merge(state: State, work: WorkList) -> Version | None:
    """The complete version, if the unmerged files hold exactly one live row for each key of `work`."""
    header = work.header
    head = state.head
    if head.snapshot or sum(file.rows for file in state.unmerged) != len(work):
        return None
    if state.void or (entries := _declared_entries(state, work)) is None:
        return None
    key = list(header.schema.key)
    index = pa.concat_tables(file_rows(header, state.unmerged))
    if not index.select(key).equals(entries.select(key)):
        index = index.take(order_of(index.select(key)))
    stale = pc.any(
        pc.or_kleene(
            pc.not_equal(index["_stamp"], entries["_stamp"]), pc.less(index["_base"], entries["_since"])
        )
    )
    if stale.as_py() or not index.select(key).equals(entries.select(key)):
        return None
    assert head.keys is not None
    snapshot = write_snapshot(header, head.version + 1, head.keys.path, FileList.of(state.unmerged), [index])
    return successor(head, "merge", snapshot=snapshot, **absorbing(state, []))


def _is_plain(head: Version, work: WorkList) -> bool:
    return not (head.snapshot or head.failures or work.keep_together) and len(work) <= MOST_KEYS


def _declared_entries(state: State, work: WorkList) -> pa.Table | None:
    """The stored key list, if it is the one that `first_declaration` writes for `work` and no key has failed."""
    head = state.head
    if not (_is_plain(head, work) and head.keys and head.keys.rows == len(work)) or len(state.failures):
        return None
    entries = pa.concat_tables(key_rows(work.header, head))
    return entries if entries.equals(_key_list(work)) else None


def _key_list(work: WorkList) -> pa.Table:
    given = pa.concat_tables(work.declared())
    width = len(work.header.schema.key)
    wanted_since = [np.ones(len(work), bool), np.zeros(len(work), np.int64)]
    columns = [*given.columns[:width], *wanted_since, *given.columns[width:]]
    return pa.table(columns, schema=key_list_fields(work.header.schema))
