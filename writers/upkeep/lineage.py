"""Caches that were made from other caches, and the refusal to read two caches together while one is behind."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import CorruptError, PlanError, count, some_rows
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.versions import (
    Parent,
    Version,
    advance,
    index_fields,
    read_head,
    read_version,
    successor,
)
from featcache.format.memory.digest import fixed_bytes_of
from featcache.format.memory.rows import Array, Ints, one_array
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.sql.ledger.key_order import flags_of, keys_of, places_in
from featcache.writers.intake.stamps import DIGITS, PARENTS, WHOLE_ITEM, digits_of, scheme_of
from featcache.writers.upkeep.holdings import declared_scheme, entries_with, joined, taken

PARENT_DIGITS = 16
"""For each parent with the same key, a child's stamp ends with a slash and this many digits of its row's digest."""


def parent_of(child: str, source: CacheHeader, key: Sequence[str]) -> Parent:
    """The record of a parent in the cache at the URL `child`."""
    local = "://" not in child and "://" not in source.url
    path = os.path.relpath(os.path.realpath(source.url), os.path.realpath(child)) if local else source.url
    return Parent(path, source.uuid, tuple(source.schema.key) == tuple(key))


def record_parents(header: CacheHeader, parents: list[Parent]) -> None:
    def change(head: Version) -> Version:
        return head if head.made_from == parents else successor(head, "derive", made_from=parents)

    advance(header, change)


def index_of(source: SnapshotReader) -> pa.Table:
    return joined(index_fields(source.header.schema), source.index.scan())


def parent_digits(index: pa.Table, rows: Ints) -> Array:
    """The digits that a child's stamps hold of these rows of a parent's index, as a matrix of bytes.

    The row -1 stands for a key that the parent lacks, and gives zeros.
    """
    digests = np.zeros((len(rows), 16), np.uint8)
    if len(index):
        digests[rows >= 0] = fixed_bytes_of(one_array(index["_digest"]))[rows[rows >= 0]]
    return digits_of(digests).view(np.uint8).reshape(-1, DIGITS.itemsize)[:, :PARENT_DIGITS]


def check_in_step(sources: Iterable[SnapshotReader], *, by_key: bool = True) -> None:
    """Refuse a child that is behind its parent.

    With `by_key`, which says that rows are matched by key, also refuse two caches of one source if one has missed an
    edit.
    """
    for one, other in itertools.combinations(sources, 2):
        ours, theirs = one.header, other.header
        if ours.uuid == theirs.uuid or ours.schema.key_fields != theirs.schema.key_fields:
            continue
        schemes = _first_scheme(one), _first_scheme(other)
        if schemes[0] == PARENTS:
            _check_child(one, other)
        if schemes[1] == PARENTS:
            _check_child(other, one)
        if by_key and schemes[0] is not None and schemes[0] == schemes[1]:
            _check_siblings(one, other, schemes[0])


def _check_child(child: SnapshotReader, other: SnapshotReader) -> None:
    parents = [parent for parent in read_head(child.header).made_from if parent.keyed]
    found = parent_of(child.header.url, other.header, ())
    slots = [at for at, parent in enumerate(parents) if found.uuid == parent.uuid or found.path == parent.path]
    if not slots:
        return
    ours, theirs = _stamped(child), index_of(other)
    rows = _places(child, theirs, ours)
    digits = parent_digits(theirs, rows).tobytes()
    now = pa.array(np.frombuffer(digits, f"S{PARENT_DIGITS}")).cast(pa.large_string())
    start = len(PARENTS) + 1 + DIGITS.itemsize + slots[0] * (1 + PARENT_DIGITS) + 1
    then = pc.utf8_slice_codeunits(ours["_stamp"], start, start + PARENT_DIGITS)
    if len(behind := ours.filter(flags_of(pc.not_equal(then, now)) & (rows >= 0))):
        raise PlanError(
            f"{child.header.url} was made from {other.header.url}, but from other rows than this snapshot has for "
            f"{count(len(behind), 'key')} ({some_rows(behind.select(child.header.schema.key))}). Repeat the fc.cached "
            "call that made it, which encodes only those rows, and use the snapshot that it returns."
        )


def _check_siblings(one: SnapshotReader, other: SnapshotReader, scheme: str) -> None:
    """Refuse two caches of one source whose stamps differ for some key.

    Two caches count as made from one source if most of their common keys have equal stamps, or had before items
    moved.
    """
    ours, theirs = _stamped(one), _stamped(other)
    stamps = one_array(ours["_stamp"])
    across = taken(theirs["_stamp"], _places(one, theirs, ours))
    if scheme == PARENTS:
        if _keyed_parents(one) != _keyed_parents(other):
            return
        # The start of such a stamp depends on which columns of the parents were read, so only its end is compared.
        start = len(PARENTS) + 1 + DIGITS.itemsize
        stamps, across = (pc.utf8_slice_codeunits(each, start) for each in (stamps, across))
    differ = flags_of(pc.not_equal(stamps, across))
    alike = flags_of(pc.equal(stamps, across))
    if scheme == WHOLE_ITEM and differ.any():
        alike |= differ & flags_of(pc.is_in(stamps, one_array(theirs["_stamp"])))
    if differ.any() and (scheme == PARENTS or alike.sum() >= (differ & ~alike).sum()):
        keys = ours.select(one.header.schema.key).filter(differ)
        raise PlanError(
            f"{one.header.url} and {other.header.url} were made from the same source, but from different items for "
            f"{count(len(keys), 'key')} ({some_rows(keys)}), so one of them has not seen an edit. Repeat the calls "
            "that made them, which encode only those rows, and use the snapshots that they return."
        )


def _keyed_parents(source: SnapshotReader) -> list[str]:
    return [parent.uuid for parent in read_head(source.header).made_from if parent.keyed]


def _places(source: SnapshotReader, table: pa.Table, sought: pa.Table) -> Ints:
    width = len(source.header.schema.key)
    return places_in(keys_of(table, width), keys_of(sought, width))


def _stamped(source: SnapshotReader) -> pa.Table:
    """The key index, with the key list's stamp for each row that was stored without a stamp."""
    index = index_of(source)
    if index["_stamp"].null_count:
        # The key list of an old version may have been trimmed.
        with contextlib.suppress(CorruptError):
            version = read_version(source.header, source.snapshot.version)
            for entries in entries_with(source.header, version, "_stamp"):
                declared = taken(entries["_stamp"], _places(source, entries, index)).cast(pa.large_string())
                at = index.column_names.index("_stamp")
                index = index.set_column(at, "_stamp", pc.coalesce(index["_stamp"], declared))
    return index


def _first_scheme(source: SnapshotReader) -> str | None:
    if not len(source):
        return None
    if len(stamps := source.index.load(0)["_stamp"].drop_null()):
        return scheme_of(stamps[0].as_py())
    with contextlib.suppress(CorruptError):
        return declared_scheme(source.header, read_version(source.header, source.snapshot.version))
    return None
