"""Taking in the wanted keys, rows and skips of another cache, which is only read."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from featcache.format.errors import (
    SHOWN,
    CacheError,
    ConflictError,
    CorruptError,
    IdentityError,
    SchemaError,
    count,
    log,
    some,
    some_rows,
)
from featcache.format.manifests.commits import publish_commit
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.skips import publish_skips
from featcache.format.manifests.state import HeadMoved, State, read_state, state_at
from featcache.format.manifests.versions import Version, advance, head_number, successor
from featcache.format.memory.mapped_table import MappedTable
from featcache.format.memory.rows import Ints, Rows
from featcache.format.schema import DIGEST
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.sql.ledger.focus import focus_on
from featcache.sql.ledger.ledger import ADDRESSES, Ledger, open_ledger
from featcache.writers.identity.as_json import differences
from featcache.writers.identity.create import schema_differences
from featcache.writers.intake.output import FILE_BYTES
from featcache.writers.intake.work_list import ANNOTATIONS
from featcache.writers.progress import Progress
from featcache.writers.upkeep.merge import choose, merge
from featcache.writers.upkeep.rewrite import announce, copy_rows
from featcache.writers.upkeep.wanted_keys import settled


def absorb(header: CacheHeader, other: CacheHeader, on_conflict: str) -> Version | None:
    """Returns the complete version that results, or None if some keys have a row in neither cache."""
    if header.url == other.url:
        raise CacheError(f"{header.url} cannot absorb itself. Give the path of the other cache.")
    _check_alike(header, other)
    while True:
        heads = head_number(header), head_number(other)
        try:
            return _absorb(header, other, on_conflict)
        except CorruptError:
            # Once either cache has a newer version, gc may have removed files of the version that was being read.
            if heads == (head_number(header), head_number(other)):
                raise


def _absorb(header: CacheHeader, other: CacheHeader, on_conflict: str) -> Version | None:
    """One attempt. A repeated attempt takes only the rows that are still lacking."""
    with open_ledger(read_state(other)) as theirs:
        if theirs.lost and head_number(other) != theirs.state.head.version:
            raise HeadMoved(f"{other.url} changed while it was being read. Try again.")
        theirs.check_accounted_for()
        missing = theirs.find_missing()
        if lost := [theirs.files.paths[at] for at in theirs.lost]:
            log.warning("%s has lost %s, whose rows cannot be absorbed.", other.url, some(lost))
        choose(theirs, on_conflict, "chosen_in_whole_groups")
        state = read_state(header)
        _check_possible(state, theirs, on_conflict)
        if state.head.closed or theirs.state.head.closed or missing:
            if not state.head.closed and state.unmerged:
                # The first declaration adopts only the rows that are merged.
                merge(header, on_conflict, if_complete=True)
            advance(header, lambda head: _declared(state_at(header, head), theirs, on_conflict))
        _take(read_state(header), theirs, on_conflict)
    merge(header, on_conflict, if_complete=True)
    state = read_state(header)
    with open_ledger(state, focus_on(state)) as ledger:
        missing = ledger.find_missing()
        choose(ledger, on_conflict)
    if missing:
        log.warning("%s has absorbed %s, and still lacks %s.", header.url, other.url, count(missing, "key"))
    return state.head if state.head.complete and not missing else None


def _check_alike(header: CacheHeader, other: CacheHeader) -> None:
    for error, what, found in (
        (SchemaError, "columns", list(schema_differences(header.schema, other.schema))),
        (IdentityError, "identities", differences(header.identity, other.identity)),
    ):
        if found:
            raise error(
                f"{header.url} cannot absorb {other.url}, because their {what} differ: {'; '.join(found[:SHOWN])}. "
                "Keep them as two caches, and use both in a plan."
            )
    if list(header.schema.columns) != list(other.schema.columns):
        raise SchemaError(
            f"{header.url} cannot absorb {other.url}, because they declare their columns in different orders, and "
            "so compute different digests. Keep them as two caches, and use both in a plan."
        )


@contextlib.contextmanager
def _comparing(state: State, theirs: Ledger) -> Iterator[Ledger]:
    """This cache's ledger, with the table `compared`, which sets the other cache's keys beside its own."""
    more = [
        *ANNOTATIONS,
        DIGEST.with_nullable(True),
        *ADDRESSES,
        ("_reason", pa.string()),
        ("_base", pa.int64()),
    ]
    fields = pa.schema([*state.header.schema.key_fields, *more])
    with open_ledger(state) as ledger:
        ledger.find_missing()
        ledger.load("offered", fields, theirs.stream("offer", fields))
        ledger.run("compare")
        yield ledger


def _check_possible(state: State, theirs: Ledger, on_conflict: str) -> None:
    """Raise any conflict or lack of room before anything is changed."""
    with _comparing(state, theirs) as ledger:
        ledger.check_accounted_for()
        if len(keys := ledger.keys("regrouped")):
            raise ConflictError(
                f"{state.header.url} and {theirs.header.url} put {count(len(keys), 'key')} ({some_rows(keys)}) in "
                "different groups. Build both with the same keep_together, or delete these keys from one. Nothing "
                "was changed."
            )
        if on_conflict == "error" and len(keys := ledger.keys("disputed")):
            raise ConflictError(
                f"{state.header.url} and {theirs.header.url} have differing rows, groups or stamps for "
                f"{count(len(keys), 'key')} ({some_rows(keys)}). Absorb with on_conflict='first' to keep this "
                "cache's, or 'last' to take the other's. Nothing was changed."
            )
        forced = theirs.state.head.forced
        later = theirs.state.head.version + 1
        floor, token = max(((forced.get(name, later), name) for name in state.head.forced), default=(0, ""))
        news = ledger.row("count_news", prefer=on_conflict, floor=floor)
    if news["unforced"]:
        log.warning(
            "%s was built with force=%r, but takes in %s that %s did not make under it. That force will not encode "
            "them again. If they are older than the change, build with a new name for force.",
            *(state.header.url, token, count(news["unforced"], "row"), theirs.header.url),
        )
    if rows := news["rows"]:
        announce(
            state.header, f"take in {count(rows, 'row')} of {theirs.header.url}", rows * theirs.files.row_bytes
        )


def _declared(state: State, theirs: Ledger, on_conflict: str) -> Version:
    """The version in which this cache also wants the other cache's keys."""
    head = state.head
    with _comparing(state, theirs) as ledger:
        ledger.run("give_offered", prefer=on_conflict)
        ledger.run("known", adopt=not head.closed)
        ledger.run("declare", prune=False, floor=0, next=head.version + 1)
        if on_conflict == "last":
            ledger.run("give_way", next=head.version + 1)
        changes = settled(ledger)
    return (
        successor(head, "absorb", closed=True, work_list=None, **changes)
        if changes or not head.closed
        else head
    )


def _take(state: State, theirs: Ledger, on_conflict: str) -> None:
    """Commit copies of the rows and skips that this cache lacks, as a writer would."""
    header = state.header
    head = state.head
    writer = f"absorb:{theirs.header.uuid}"
    with _comparing(state, theirs) as ledger:
        found = ledger.stream("rows_to_take", ADDRESSES, closed=head.closed, prefer=on_conflict)
        addresses = MappedTable.of(ADDRESSES, found).ints("_address")
        skips = ledger.skips("skips_to_take", base=head.version)
    if len(addresses):
        _copy(header, SnapshotReader(theirs.header, theirs.files), addresses, head.version, writer)
    if len(skips):
        publish_skips(header, writer, skips)


def _copy(header: CacheHeader, source: SnapshotReader, addresses: Ints, base: int, writer: str) -> None:
    """Commit about one full file at a time, so that an interrupted absorb keeps most of its work."""

    def rebased(rows: Rows, _: int) -> Rows:
        # A row's `_base` counts the versions of the cache that holds it.
        at = rows.scalars.column_names.index("_base")
        scalars = rows.scalars.set_column(at, rows.scalars.field(at), [np.full(len(rows), base)])
        return Rows(scalars, rows.tensors)

    commit_rows = max(1, FILE_BYTES // source.files.row_bytes)
    with Progress(f"Absorbing {source.header.url}", len(addresses)) as progress:
        for start in range(0, len(addresses), commit_rows):
            piece = addresses[start : start + commit_rows]
            files = copy_rows(source, [piece], header, change=rebased, advance=progress.advance)
            publish_commit(header, "writer", writer, files)
