"""Changes to the wanted keys: declaring, forcing, deleting, and marking as missing."""

from __future__ import annotations

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import UnknownKey, count, some_rows
from featcache.format.manifests.commits import failure_fields
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.lists import write_list
from featcache.format.manifests.state import State, state_at
from featcache.format.manifests.versions import Version, advance, key_list_fields, successor
from featcache.readers.snapshot.fetches import hashed
from featcache.sql.ledger.ledger import Ledger, open_ledger
from featcache.writers.intake.work_list import ANNOTATIONS, WorkList
from featcache.writers.upkeep.fold import absorbing


def declaration(work: WorkList, prune: bool, token: str | None) -> str:
    """What a version records as its `work_list`."""
    return hashed(work.fingerprint, prune, token)


def declared(
    head: Version, work: WorkList, *, prune: bool, token: str | None = None, force: bool = False
) -> Version:
    """The version in which these keys are wanted; `head` if they are already.

    `force` invalidates their rows. So does a `token`, but only rows from before its first use.
    """
    name, following = declaration(work, prune, token), head.version + 1
    repeated = head.work_list == name and not force
    if repeated and not prune:
        return head
    state = state_at(work.header, head, strict=False)
    if repeated and not may_hold_strays(state):
        return head
    forced = head.forced if token is None else {token: following} | head.forced
    floor = following if force else 0 if token is None else forced[token]
    with open_ledger(state, rows=prune or not head.closed) as ledger:
        ledger.load("given", work.fields, work.declared())
        ledger.run("known", adopt=not head.closed)
        ledger.run("declare", prune=prune, floor=floor, next=following)
        changes = _settled(ledger)
    if not changes and head.closed and forced == head.forced:
        return head
    return successor(head, "expect", closed=True, work_list=name, forced=forced, **changes)


def may_hold_strays(state: State) -> bool:
    """Whether there can be rows whose keys were never declared. Only `writer()` stores such rows."""
    return any(file.kind == "writer" for file in state.unmerged)


def delete(header: CacheHeader, keys: pa.Table) -> Version:
    def change(head: Version) -> Version:
        with open_ledger(state_at(header, head)) as ledger:
            _give(ledger, keys)
            if len(unknown := ledger.keys("unknown")):
                raise UnknownKey(
                    f"{header.url} has never had {count(len(unknown), 'key')} of those to delete "
                    f"({some_rows(unknown)}). Correct or remove them; nothing was deleted."
                )
            ledger.run("invalidate", wanted=False, next=head.version + 1)
            changes = _settled(ledger)
        return successor(head, "delete", work_list=None, **changes) if changes else head

    return advance(header, change)


def retry_skipped(work: WorkList) -> None:
    """Turn the skips among these keys back into failures, so that a build tries them and their groups again."""
    header, fields = work.header, failure_fields(work.header.schema)

    def change(head: Version) -> Version:
        state = state_at(header, head)
        if not len(state.merged_skips) and not pc.any(state.failures["_skip"]).as_py():
            return head
        with open_ledger(state) as ledger:
            ledger.find_missing()
            ledger.load("named", header.schema.key_fields, (work.keys(at) for _, at in work.pieces()))
            again = list(filter(len, ledger.stream("skipped_of", fields, next=head.version + 1)))
            if not again:
                return head
            changes = as_missing(ledger, pa.concat_tables(again).select(header.schema.key), invalidate=True)
        failures = pa.concat_tables([state.failures, *again])
        return successor(head, "retry", **changes, **absorbing(state, state.unmerged, failures))

    advance(header, change)


def as_missing(ledger: Ledger, keys: pa.Table, *, invalidate: bool) -> dict[str, Any]:
    """The changes to a version by which these keys are wanted, and if `invalidate`, have no rows."""
    _give(ledger, keys)
    following = ledger.state.head.version + 1
    if invalidate:
        ledger.run("invalidate", wanted=True, next=following)
    else:
        ledger.run("declare", prune=False, floor=0, next=following)
    return _settled(ledger)


def _give(ledger: Ledger, keys: pa.Table) -> None:
    for name, kind in ANNOTATIONS:
        keys = keys.append_column(name, pa.nulls(len(keys), kind))
    ledger.load("given", keys.schema, [keys])
    ledger.run("known", adopt=False)


def _settled(ledger: Ledger) -> dict[str, Any]:
    """Write the proposed key list if it is another, and return the fields of the version that change."""
    ledger.run("settle")
    difference, fields = ledger.row("difference"), key_list_fields(ledger.header.schema)
    if not difference["changed"]:
        return {}
    changes: dict[str, Any] = {
        "keys": write_list(ledger.header.store, fields, ledger.stream("settled", fields))
    }
    return changes | ({"invalidated": ledger.state.head.version + 1} if difference["invalidates"] else {})
