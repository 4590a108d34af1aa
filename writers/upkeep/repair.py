"""Turning damage into missing keys, which the next build encodes again."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from featcache.format.errors import RESTORE, CorruptError, log
from featcache.format.manifests.commits import commit_path
from featcache.format.manifests.file_list import FileList
from featcache.format.manifests.header import HEADER, CacheHeader
from featcache.format.manifests.lists import write_list
from featcache.format.manifests.state import State, index_rows
from featcache.format.manifests.versions import SnapshotRecord, Version, advance, index_fields, successor
from featcache.format.parquet.data_file import DataFile
from featcache.sql.ledger.ledger import open_ledger
from featcache.writers.upkeep.file_damage import FileDamage, keys_of, salvaged
from featcache.writers.upkeep.fold import absorbing
from featcache.writers.upkeep.verify import (
    NOTE,
    Damage,
    Examination,
    Verification,
    examine,
    noted,
    renewable_lists,
)
from featcache.writers.upkeep.wanted_keys import as_missing

T = TypeVar("T")


def repair(header: CacheHeader, deep: bool) -> Verification:
    """Repair the cache, and return the damage that was found.

    A sound row is given up only if its group has lost a row, or if its commit has lost rows whose keys are unknown.
    """
    header = replace(header, store=header.store.uncached())
    found: list[Verification] = []

    def change(head: Version) -> Version:
        examination = examine(header, head, deep, noted(header))
        found.append(examination.verification)
        return head if examination.verification.ok else _repaired(examination)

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
        # The job runs again even if no damage is found, since another process may have repaired it just now.
        repair(header, deep=True)
    return job()


def _repaired(examination: Examination) -> Version:
    state = examination.state
    header = state.header
    head = state.head
    damage = {found.path: found for found in examination.verification.damage}
    damaged_files = {path: found for path, found in examination.files.items() if path in damage}
    _refuse_the_irreparable(state, damage)
    unmerged = state.unmerged
    failures = state.failures
    changes: dict[str, Any] = {}
    has_index = renewable_lists(head).isdisjoint(damage)
    # The damaged files of the snapshot, for which the key index tells the keys of the wrong rows.
    indexed = {path: damaged_files[path] for path in state.merged.paths if path in damaged_files and has_index}
    # A wrong row makes the sound rows in its checksum block unreadable, so its file must be replaced now.
    partly_sound = any(found.sound.any() and not found.sound.all() for found in indexed.values())
    if has_index and not partly_sound:
        if whole := [found for found in indexed.values() if found.sound.all()]:
            changes["snapshot"] = _with_new_files(state, whole)
    else:
        # The snapshot's files become pending again, each as a commit of its own that sorts before all others.
        again = [replace(file, commit=f"0-{at:09d}", kind="build") for at, file in enumerate(state.merged)]
        unmerged = again + unmerged
        changes["snapshot"] = None
        # If it is the skip list that is damaged, its keys are missing from now on.
        with contextlib.suppress(CorruptError):
            failures = pa.concat_tables([state.merged_skips, failures])
    unindexed = {} if head.closed else {path: damaged_files[path] for path in damaged_files.keys() - indexed}
    void, dropped = _dropped(header, unmerged, unindexed)
    pending = _sound_part(header, [file for file in unmerged if file.commit not in void], damaged_files)
    wrong = [damage[path].keys for path in indexed if len(damage[path].keys)]
    if wrong or len(dropped):
        with open_ledger(state, rows=False) as ledger:
            changes |= as_missing(ledger, pa.concat_tables([*wrong, dropped]), invalidate=bool(wrong))
    discarded = [name for name in state.unreadable if commit_path(name) in damage]
    return successor(head, "repair", **changes, **absorbing(state, pending, failures, also=discarded))


def _refuse_the_irreparable(state: State, damage: dict[str, Damage]) -> None:
    remedies = {HEADER: RESTORE}
    for path in {listed.path for listed in state.head.lists()} - renewable_lists(state.head):
        remedies[path] = (
            "Restore it from a copy of the cache, or move the versions that name it out of versions/."
        )
    for path in sorted(remedies.keys() & damage.keys()):
        raise CorruptError(
            f"{state.header.url}/{path} is damaged: {damage[path].problem}. It cannot be rebuilt. {remedies[path]}"
        )


def _with_new_files(state: State, whole: list[FileDamage]) -> SnapshotRecord:
    """The snapshot with a copy in the place of each damaged file whose rows are all sound. No row moves."""
    header = state.header
    head = state.head
    assert head.snapshot is not None
    copies = {found.file.path: salvaged(header, found) for found in whole}
    files = FileList.of(copies.get(file.path, file) for file in state.merged).write(header.store)
    # The index is copied although it is the same, since trimming deletes each snapshot's lists separately.
    index = write_list(header.store, index_fields(header.schema), index_rows(header, head))
    return replace(head.snapshot, version=head.version + 1, files=files, index=index, extends=None)


def _dropped(
    header: CacheHeader, unmerged: list[DataFile], damaged: dict[str, FileDamage]
) -> tuple[set[str | None], pa.Table]:
    """The commits to give up and the keys to mark as missing, in a cache that has never declared its keys."""
    void = set()
    dropped = [header.schema.key_fields.empty_table()]
    for file in unmerged:
        if found := damaged.get(file.path):
            dropped.append(keys := keys_of(header, file, ~found.sound))
            if len(keys) < (~found.sound).sum():
                # The keys of some lost rows are unknown. Marking the commit's other keys shows which work to repeat.
                void.add(file.commit)
    for file in unmerged:
        if file.commit in void:
            sound = damaged[file.path].sound if file.path in damaged else np.ones(file.rows, bool)
            dropped.append(keys_of(header, file, sound))
    return void, pa.concat_tables(dropped)


def _sound_part(header: CacheHeader, files: list[DataFile], damaged: dict[str, FileDamage]) -> list[DataFile]:
    """`files`, with each damaged file replaced by a copy of its sound rows, or left out if it has none."""
    kept = []
    for file in files:
        if file.path not in damaged:
            kept.append(file)
        elif damaged[file.path].sound.any():
            kept.append(salvaged(header, damaged[file.path]))
    return kept
