"""Changes to the wanted keys: declaring, forcing, deleting, and marking as missing."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import SchemaError, UnknownKey, count, some, some_rows
from featcache.format.manifests.commits import failure_fields
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.lists import write_list
from featcache.format.manifests.state import State, key_rows, state_at
from featcache.format.manifests.versions import Version, advance, key_list_fields, successor
from featcache.format.memory.digest import hashed
from featcache.format.memory.rows import Ints, ints_of, one_array
from featcache.sql.ledger.focus import Focus, focus_limit, focus_on
from featcache.sql.ledger.key_order import flags_of, keys_of, places_in, search, side_by_side
from featcache.sql.ledger.ledger import Ledger, open_ledger
from featcache.writers.intake.work_list import ANNOTATIONS, WorkList
from featcache.writers.upkeep.fold import absorbing


def declaration(work: WorkList, prune: bool, token: str | None) -> str:
    """A hash of a declaration, which its version records as `work_list`, so that a repeat is recognized."""
    return hashed(work.fingerprint, prune, token)


def declared(
    head: Version,
    work: WorkList,
    *,
    prune: bool,
    token: str | None = None,
    force: bool = False,
    building: bool = False,
) -> Version:
    """The version in which the keys of `work` are wanted, which is `head` if they are already.

    `force` ends the rows of these keys. A `token` ends only their rows from before the token's first use.
    `building` says that the caller goes on to encode whole groups for the keys that are missing.
    """
    name = declaration(work, prune, token)
    repeated = head.work_list == name and not force
    builds_groups = building and bool(work.keep_together)
    if repeated and not prune and not builds_groups:
        return head
    state = state_at(work.header, head, strict=False)
    has_rows = bool(state.merged.rows or state.unmerged)
    may_mix_groups = bool(work.keep_together) and has_rows and (building or _has_skips(state))
    if repeated and not may_mix_groups and not (prune and may_hold_strays(state)):
        return head
    following = head.version + 1
    forced = head.forced if token is None else {token: following} | head.forced
    floor = 0 if token is None else forced[token]
    if force:
        floor = following
    needs_rows = prune or may_mix_groups or not head.closed
    changed = _changed(state, work, floor, prune) if head.closed else None
    focus = focus_on(state, *changed, rows=needs_rows) if changed else None
    with open_ledger(state, focus, rows=needs_rows) as ledger:
        ledger.load("given", work.fields, (_within(work, focus) if focus else work).declared())
        ledger.run("known", adopt=not head.closed)
        ledger.run("declare", prune=prune, floor=floor, next=following)
        if work.keep_together and head.closed:
            if building and len(added := ledger.keys("cut_groups")):
                raise cut_group(work, added)
            ledger.run("regroup", building=building, next=following)
        if may_mix_groups:
            ledger.find_missing()
            ledger.run("end_mixed_groups", building=building, next=following)
        changes = settled(ledger)
    if not changes and head.closed and forced == head.forced:
        return head
    return successor(head, "expect", closed=True, work_list=name, forced=forced, **changes)


def _has_skips(state: State) -> bool:
    return bool(len(state.merged_skips) or pc.any(state.failures["_skip"]).as_py())


def cut_group(work: WorkList, keys: pa.Table) -> SchemaError:
    return SchemaError(
        f"This call names {count(len(keys), 'key')} of {work.header.url} ({some_rows(keys)}) without the rest of "
        f"the same {some(work.keep_together)}, and a group is encoded as a whole. Name all the keys of the group, "
        "or pass prune=True to drop those that are not named. Nothing was changed."
    )


def _changed(state: State, work: WorkList, floor: int, prune: bool) -> tuple[pa.Table, pa.Array] | None:
    """The keys whose entries in the key list a declaration may change, and the groups that it gives them.

    Returns None if the keys are too many for a focus.
    """
    schema = work.header.schema
    room = focus_limit(state)
    width = len(schema.key)
    keys = [schema.key_fields.empty_table()]
    groups = [pa.array([], pa.string())]
    streams = [key_rows(work.header, state.head), work.declared()]
    for entries, given in side_by_side(streams, [key_list_fields(schema), work.fields], width):
        places = places_in(keys_of(entries, width), keys_of(given, width))
        wanted = flags_of(entries["_wanted"])
        differs = places < 0
        if len(entries):
            differs |= ~wanted[places] | (ints_of(entries["_since"])[places] < floor)
            for name in (name for name, _ in ANNOTATIONS if given[name].null_count < len(given)):
                same = flags_of(pc.equal(given[name], entries[name].take(np.maximum(places, 0))))
                differs |= ~same & flags_of(given[name].is_valid())
        found = [given.take(np.flatnonzero(differs))]
        groups.append(one_array(found[0]["_group"]).drop_null())
        if prune:
            wanted[places[places >= 0]] = False
            found.append(entries.take(np.flatnonzero(wanted)))
        keys += [table.select(schema.key) for table in found]
        if (room := room - sum(map(len, found))) < 0:
            return None
    return pa.concat_tables(keys), pa.concat_arrays(groups).unique()


def pieces_in(work: WorkList, focus: Focus | None) -> Iterable[tuple[Ints, Ints]]:
    """As `work.pieces()`, but only the keys in focus."""
    if focus is None:
        return work.pieces()
    width = focus.keys.num_columns
    ranks = search(
        len(work), lambda at: keys_of(work.keys(work.ordinals(at)), width), keys_of(focus.keys, width)
    )
    return [(ranks[ranks >= 0], work.ordinals(ranks[ranks >= 0]))]


def _within(work: WorkList, focus: Focus) -> WorkList:
    """The part of `work` whose keys are in focus."""
    ((_, indices),) = pieces_in(work, focus)
    stamps = None if work.stamps is None else work.stamps.take(indices)
    return replace(work, table=work.table.take(indices), by_key=None, stamps=stamps)


def may_hold_strays(state: State) -> bool:
    """Whether there can be rows whose keys were never declared. Only `writer()` stores such rows."""
    return any(file.kind == "writer" for file in state.unmerged)


def delete(header: CacheHeader, keys: pa.Table) -> int:
    """Drop these keys, and count those that were wanted or had a row until now."""
    held = 0

    def change(head: Version) -> Version:
        nonlocal held
        state = state_at(header, head)
        with open_ledger(state, focus_on(state, keys)) as ledger:
            _give(ledger, keys)
            if len(unknown := ledger.keys("unknown")):
                raise UnknownKey(
                    f"{header.url} has never had {count(len(unknown), 'key')} of those to delete "
                    f"({some_rows(unknown)}). Correct or remove them; nothing was deleted."
                )
            held = int(ledger.row("count_held")["held"])
            ledger.run("invalidate", wanted=False, next=head.version + 1)
            changes = settled(ledger)
        return successor(head, "delete", work_list=None, **changes) if changes else head

    advance(header, change)
    return held


def retry_skipped(work: WorkList) -> None:
    """Turn the skips among these keys back into failures, so that a build tries them and their groups again."""
    header = work.header
    fields = failure_fields(header.schema)

    def change(head: Version) -> Version:
        state = state_at(header, head)
        if not _has_skips(state):
            return head
        with open_ledger(state, focus_on(state)) as ledger:
            ledger.find_missing()
            ledger.load(
                "named", header.schema.key_fields, (work.keys(at) for _, at in pieces_in(work, ledger.focus))
            )
            again = list(filter(len, ledger.stream("skipped_of", fields, next=head.version + 1)))
            if not again:
                return head
            changes = as_missing(ledger, pa.concat_tables(again).select(header.schema.key), invalidate=True)
        failures = pa.concat_tables([state.failures, *again])
        return successor(head, "retry", **changes, **absorbing(state, state.unmerged, failures))

    advance(header, change)


def as_missing(ledger: Ledger, keys: pa.Table, *, invalidate: bool) -> dict[str, Any]:
    """The changes to a version that make these keys wanted. With `invalidate`, their rows end too."""
    _give(ledger, keys)
    following = ledger.state.head.version + 1
    if invalidate:
        ledger.run("invalidate", wanted=True, next=following)
    else:
        ledger.run("declare", prune=False, floor=0, next=following)
    return settled(ledger)


def _give(ledger: Ledger, keys: pa.Table) -> None:
    """Load `keys` as the ledger's table `given`, with no stamps, groups or partitions."""
    for name, kind in ANNOTATIONS:
        keys = keys.append_column(name, pa.nulls(len(keys), kind))
    ledger.load("given", keys.schema, [keys])
    ledger.run("known", adopt=False)


def settled(ledger: Ledger) -> dict[str, Any]:
    """Write the ledger's proposed key list if it differs, and return the fields of the version that change."""
    ledger.run("settle")
    difference = ledger.row("difference")
    fields = key_list_fields(ledger.header.schema)
    if not difference["changed"]:
        return {}
    changes: dict[str, Any] = {"keys": write_list(ledger.header.store, fields, ledger.new_key_list())}
    return changes | ({"invalidated": ledger.state.head.version + 1} if difference["invalidates"] else {})
