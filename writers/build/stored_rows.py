"""Which rows of a work list a snapshot holds, and where."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.memory.rows import Ints, ints_of
from featcache.readers.snapshot.lookup import index_addresses
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.writers.intake.work_list import WorkList


def stored_rows(work: WorkList, source: SnapshotReader, floor: int = 0) -> tuple[Ints, Ints]:
    """Positions in the work list, ascending, and their addresses.

    Rows whose stamp has changed are left out, and so are those from before the version `floor`.
    """
    key, found = list(work.header.schema.key), list[pa.Table]()
    for group in range(len(source.index.bounds) - 1):
        index = source.index.load(group)
        rows = index.select([*key, "_stamp"]).append_column("_address", [index_addresses(source, index)])
        found.append(rows.filter(ints_of(index["_base"]) >= floor) if floor else rows)
    if not found:
        return np.empty(0, np.int64), np.empty(0, np.int64)
    stored, positions = pa.concat_tables(found), work.positions(np.arange(len(work)))
    keys = work.keys(positions)
    if not stored.select(key).cast(keys.schema).equals(keys):
        keys = keys.cast(stored.select(key).schema).append_column("_position", [positions])
        stored = stored.join(keys, key, join_type="inner", use_threads=False)
        positions = ints_of(stored["_position"])
    same = pc.equal(stored["_stamp"], work.stamps_at(positions)).fill_null(work.stamps is None)
    kept = np.flatnonzero(same.to_numpy(zero_copy_only=False))
    kept = kept[np.argsort(positions[kept], kind="stable")]
    return positions[kept], ints_of(stored["_address"])[kept]
