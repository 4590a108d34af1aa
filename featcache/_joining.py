"""The plan behind `Snapshot.join`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from featcache._planning import check_whole, plan_of_query, plan_of_snapshot
from featcache.format.errors import PlanError, brief, count, log, some_rows
from featcache.format.memory.digest import records
from featcache.format.memory.rows import Ints, one_array
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.plans.picking import in_key_order
from featcache.readers.snapshot.lookup import index_addresses
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.sql.engine import quoted
from featcache.sql.ledger.key_order import keys_of, places_in
from featcache.writers.upkeep.lineage import check_in_step, index_of


def joined(first: SnapshotReader, others: Sequence[SnapshotReader]) -> PlanExamples:
    """The rows of `first`, in its dataset's order or by key, with the columns of the `others`."""
    sources = [first, *others]
    key = list(first.header.schema.key)
    for other in others:
        check_whole(other, allow_partial=False)
        if (fields := other.header.schema.key_fields) != first.header.schema.key_fields:
            raise PlanError(
                f"{first.header.url} has the key {_described(first.header.schema.key_fields)}, but {other.header.url} "
                f"has {_described(fields)}. Join them with fc.plan, where SQL says which rows belong together."
            )
    check_in_step(sources)
    indexes = [index_of(source) for source in sources]
    rows = [_partners(first, indexes[0], *other) for other in zip(sources, indexes, strict=True)]
    common = np.flatnonzero(np.min(rows, axis=0) >= 0)
    addresses = [
        index_addresses(source, index)[at[common]]
        for source, index, at in zip(sources, indexes, rows, strict=True)
    ]
    names = _table_names(sources)
    columns = _owners(sources, addresses)
    ordered = in_key_order(plan_of_snapshot(first, key, None, None, None, allow_partial=False)).scalars()
    selecting = ", ".join(f"{quoted(names[owner])}.{quoted(column)}" for column, owner in columns.items())
    joins = " ".join(f"JOIN {quoted(name)} USING ({', '.join(map(quoted, key))})" for name in names)
    sql = f"SELECT {selecting} FROM keys {joins} ORDER BY keys._position"
    return plan_of_query(sql, {"keys": ordered, **dict(zip(names, sources, strict=True))}, {}, [], None, False)


def _partners(first: SnapshotReader, ours: pa.Table, other: SnapshotReader, theirs: pa.Table) -> Ints:
    """For each row of the index `ours`, the row with its key in `theirs`, or -1 if `other` has skipped the key."""
    key = list(first.header.schema.key)
    url = other.header.url
    keys = keys_of(ours, len(key))
    rows = places_in(keys_of(theirs, len(key)), keys)
    skipped = places_in(keys_of(other.skipped, len(key)), keys) >= 0
    if len(absent := ours.select(key).filter((rows < 0) & ~skipped)):
        raise PlanError(
            f"{url} lacks {count(len(absent), 'key')} of {first.header.url} ({some_rows(absent)}). Repeat the call "
            "that made it. If it is meant to have only some of the keys, call join on its snapshot instead."
        )
    if len(left := ours.select(key).filter(skipped)):
        log.warning(
            "The join leaves out %s that %s has skipped (%s).", count(len(left), "key"), url, some_rows(left)
        )
    if len(more := theirs.select(key).take(np.setdiff1d(np.arange(len(theirs)), rows))):
        keys_text = count(len(more), "key")
        log.warning(
            "The join leaves out %s of %s that %s lacks (%s).",
            keys_text,
            url,
            first.header.url,
            some_rows(more),
        )
    return rows


def _owners(sources: list[SnapshotReader], addresses: list[Ints]) -> dict[str, int]:
    """For each column the first source that has it. A scalar that two sources have must be equal in both."""
    owners: dict[str, int] = {}
    for number, source in enumerate(sources):
        schema = source.header.schema
        for name in schema.columns:
            owner = owners.setdefault(name, number)
            if owner == number or name in schema.key:
                continue
            owners_type = sources[owner].header.schema.scalars.get(name)
            if name in schema.scalars and schema.scalars[name] == owners_type:
                values = [
                    one_array(sources[at].scalars([name]).take(addresses[at])[name]) for at in (owner, number)
                ]
                if records(values[0]).equals(records(values[1])):
                    continue
            raise PlanError(
                f"{sources[owner].header.url} and {source.header.url} both have a column {brief(name)}, and it is not "
                "one scalar with the same values. Join them with fc.plan, where SQL can rename one."
            )
    return owners


def _table_names(sources: list[SnapshotReader]) -> list[str]:
    """A distinct name for each source, after its folder. `Plan.load` takes these names for caches that have moved."""
    names: list[str] = []
    for source in sources:
        name = source.header.url.rpartition("/")[2].lstrip("_") or "cache"
        while name.lower() in ["keys", *map(str.lower, names)]:
            name += "_"
        names.append(name)
    return names


def _described(fields: pa.Schema) -> str:
    return ", ".join(f"{field.name!r} ({field.type})" for field in fields)
