"""`fc.open`: the snapshot that a cache can vouch for, or a view of an unfinished one. Nothing is written."""

from __future__ import annotations

import pyarrow as pa

from featcache.format.commits import commit_ids
from featcache.format.errors import CacheError, IncompleteError, log
from featcache.format.header import Home
from featcache.format.mapped import Mapped
from featcache.format.state import State, read_state
from featcache.format.versions import Version, index_fields, read_head, read_names, read_version
from featcache.readers.source import Partial, Source
from featcache.sql.ledger import open_ledger
from featcache.writers.merging import IndexHashes, incomplete, is_settled


def open_source(home: Home, version: int | None, partial: bool) -> Source:
    if version is not None:
        if partial:
            raise CacheError("partial=True shows the cache as it is now. Leave out version=, or partial=.")
        return source_of(home, read_version(home, version))
    if not partial and (head := read_head(home)).complete:
        if not head.closed and (head.pending or set(commit_ids(home)) - read_names(home, head.absorbed)):
            log.warning("%s has committed rows that this snapshot lacks: call cache.merge().", home.url)
        return source_of(home, head)
    state = read_state(home)
    if is_settled(state) if partial else state.head.complete:
        return source_of(home, state.head)
    if partial:
        return _partial(state)
    with open_ledger(state) as ledger:
        ledger.find_missing()
        raise incomplete(ledger)


def source_of(home: Home, version: Version) -> Source:
    if version.snapshot is None or not version.complete:
        before = f"The last complete one before it is {version.snapshot.version}." if version.snapshot else ""
        raise IncompleteError(
            f"Version {version.version} of {home.url} is not complete. {before or 'Nor is any before it.'} "
            f"`featcache info {home.url}` lists the versions.",
            home.schema.key_fields.empty_table(),
        )
    return Source.open(home, version.snapshot)


def _partial(state: State) -> Source:
    fields = index_fields(state.home.schema)
    with open_ledger(state) as ledger:
        ledger.find_missing()
        ledger.run("choose", prefer="error")
        ledger.run("chosen_in_whole_groups")
        hashes = IndexHashes(state.home, ledger.files)
        index = Mapped.of(fields, hashes.passing(ledger.stream("chosen_index", fields)))
        addresses = Mapped.of(pa.schema([("_address", pa.int64())]), ledger.stream("chosen_addresses"))
    return Source(state.home, ledger.files, Partial(state.head.version, index, addresses, *hashes.hashes()))
