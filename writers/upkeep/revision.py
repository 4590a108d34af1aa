"""Bringing stored rows up to date without the encoder: ending some rows, and copying others with changes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import count
from featcache.format.manifests.commits import publish_commit
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.state import state_at
from featcache.format.manifests.versions import Version, advance, successor
from featcache.format.memory.rows import Ints, Rows
from featcache.format.parquet.data_file import DataFile
from featcache.format.schema import Schema
from featcache.format.tensor import named_axes
from featcache.sql.ledger.focus import focus_on
from featcache.sql.ledger.key_order import flags_of
from featcache.sql.ledger.ledger import open_ledger
from featcache.writers.intake.batch import rows_of, with_origin
from featcache.writers.progress import Progress
from featcache.writers.upkeep.holdings import Holdings
from featcache.writers.upkeep.rewrite import announce, copy_rows
from featcache.writers.upkeep.wanted_keys import settled

WRITER = "revision"


@dataclass(frozen=True, slots=True)
class Copies:
    """Stored rows that are written again, each under a key and with a stamp."""

    rows: Ints
    """The places of the stored rows in `Holdings.index`."""
    keys: pa.Table
    stamps: pa.Array
    columns: Callable[[Ints], Mapping[str, Any]] | None = None
    """Takes the numbers of some of these copies, and gives the new values of their changed columns."""


@dataclass(frozen=True, slots=True)
class Revision:
    entries: pa.Table
    """The key columns, the `_stamp` that the key list is to have, whether the key's rows and skips are `_ended`, and
    whether the key is `_dropped` from the wanted ones."""
    copies: list[Copies] = field(default_factory=list)


def entries_of(keys: pa.Table, stamps: pa.Array, ended: Any, dropped: bool = False) -> pa.Table:
    """`Revision.entries`. `ended` is one flag for all keys, or one for each."""
    keys = keys.append_column("_stamp", [stamps.cast(pa.string())])
    keys = keys.append_column("_ended", [np.broadcast_to(ended, len(keys))])
    return keys.append_column("_dropped", [np.full(len(keys), dropped)])


def revise(held: Holdings, revision: Revision) -> None:
    """Apply `revision`, unless another process has ended rows since `held` was read. Read the cache again afterwards.

    The copies are written before the version that ends their originals, so a kill during the copy loses no row.
    """
    header = held.work.header
    since = held.head.version + 1
    files = _written(held, revision.copies, since)
    revised = False

    def change(head: Version) -> Version:
        nonlocal revised
        revised = head.invalidated == held.head.invalidated
        if not revised:
            return head
        state = state_at(header, head)
        focus = focus_on(state, revision.entries.select(header.schema.key)) if head.closed else None
        with open_ledger(state, focus) as ledger:
            ledger.load("revised", revision.entries.schema, [revision.entries])
            ledger.run("known", adopt=not head.closed)
            ledger.run("revise", since=since)
            changes = settled(ledger)
        return successor(head, "revise", closed=True, work_list=None, **changes) if changes else head

    advance(header, change)
    if revised and files:
        publish_commit(header, "build", WRITER, files)


def _written(held: Holdings, copies: list[Copies], base: int) -> list[DataFile]:
    header = held.work.header
    total = sum(len(some.rows) for some in copies)
    if not total:
        return []
    announce(header, f"reuse {count(total, 'row')}", total * held.source.files.row_bytes)
    files = []
    with Progress(f"Updating {header.url}", total) as progress:
        for some in copies:
            change = functools.partial(_changed, header, some, base)
            addresses = held.addresses[some.rows]
            files += copy_rows(held.source, [addresses], header, change=change, advance=progress.advance)
    return files


def _changed(header: CacheHeader, copies: Copies, base: int, old: Rows, first: int) -> Rows:
    """The stored rows `old` with their new keys, stamps and columns. They are `copies` from number `first` on.

    A row is left out if a new tensor no longer fits an axis that it shares with an old one, so that it is encoded.
    """
    schema = header.schema
    numbers = np.arange(first, first + len(old))
    given = dict(zip(schema.key, copies.keys.take(numbers).columns, strict=True))
    if copies.columns:
        given |= copies.columns(numbers)
    narrow = Schema({name: kind for name, kind in schema.columns.items() if name in given}, schema.key, ())
    new = rows_of(replace(header, schema=narrow), given, "The edited source")
    fits = np.ones(len(old), bool)
    kept_axes = {
        axis for name, kind in schema.tensors.items() if name not in given for axis in named_axes(kind)
    }
    for axis in kept_axes.intersection(narrow.axes):
        fits &= flags_of(pc.equal(old.scalars[axis], new.scalars[axis]))
    if not fits.any():
        return old.slice(0, 0)
    scalars = [(new if name in narrow.plain.names else old).scalars[name] for name in schema.plain.names]
    rows = Rows(pa.table(scalars, schema=schema.plain), old.tensors | new.tensors).take(np.flatnonzero(fits))
    return with_origin(rows, copies.stamps.take(numbers[fits]).cast(pa.string()), base, WRITER)
