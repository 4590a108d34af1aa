"""Turning damage into missing keys, which the next build encodes again."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import pyarrow as pa

from featcache.format.errors import CorruptError, log
from featcache.format.manifests.commits import commit_path
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.state import State
from featcache.format.manifests.versions import Version, advance, successor
from featcache.sql.ledger.ledger import open_ledger
from featcache.writers.upkeep.fold import absorbing
from featcache.writers.upkeep.verify import (
    NOTE,
    Damage,
    Verification,
    examine,
    noted,
    readable_keys,
    renewable_lists,
)
from featcache.writers.upkeep.wanted_keys import as_missing

T = TypeVar("T")


def repair(header: CacheHeader, deep: bool) -> Verification:
    """Returns what was found. No sound row is given up but those of a damaged commit, or of a damaged row's group."""
    header, found = replace(header, store=header.store.uncached()), list[Verification]()

    def change(head: Version) -> Version:
        state, verification = examine(header, head, deep, noted(header))
        found.append(verification)
        return _repaired(state, {d.path: d for d in verification.damage}) if verification.damage else head

    advance(header, change)
    header.store.delete(NOTE)
    for damage in found[-1].damage:
        log.warning("Repaired %s/%s: %s.", header.url, damage.path, damage.problem)
    return found[-1]


def repairing(header: CacheHeader, job: Callable[[], T]) -> T:
    """Run `job`, after repairing the damage that is known, and again after repairing any that it meets."""
    if noted(header):
        repair(header, deep=False)
    try:
        return job()
    except CorruptError:
        # If this finds nothing, another process may have repaired it just now.
        repair(header, deep=True)
    return job()


def _repaired(state: State, damage: dict[str, Damage]) -> Version:
    header, head = state.header, state.head
    renewable = renewable_lists(head)
    for listed in head.lists():
        if listed.path in damage and listed.path not in renewable:
            raise CorruptError(
                f"{header.url}/{listed.path} is damaged: {damage[listed.path].problem}. It cannot be rebuilt. "
                "Restore it from a copy of the cache, or move the versions that name it out of versions/."
            )
    files, failures, changes = state.unmerged, state.failures, dict[str, Any]()
    if merge_again := not renewable.isdisjoint(damage):
        # The snapshot's files wait to be merged again, each as a commit of its own that comes before all others.
        files = [replace(f, commit=f"0-{at:09d}", kind="build") for at, f in enumerate(state.merged)] + files
        changes["snapshot"] = None
        # If it is the skip list that is damaged, its keys are missing from now on.
        with contextlib.suppress(CorruptError):
            failures = pa.concat_tables([state.merged_skips, failures])
    void = {file.commit for file in files if file.path in damage}
    pending = [file for file in files if file.commit not in void]
    discarded = [name for name in state.unreadable if commit_path(name) in damage]
    wrong = [damage[path].keys for path in state.merged.paths if path in damage and not merge_again]
    # Where keys were declared, those of a void commit are missing as it is.
    forgotten = readable_keys(header, [] if head.closed else [file for file in files if file.commit in void])
    if wrong or len(forgotten):
        with open_ledger(state, rows=False) as ledger:
            changes |= as_missing(ledger, pa.concat_tables([*wrong, forgotten]), invalidate=bool(wrong))
    return successor(head, "repair", **changes, **absorbing(state, pending, failures, also=discarded))
