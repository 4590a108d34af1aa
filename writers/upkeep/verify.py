"""Finding damage: files that are absent or of another size, and if asked, any changed bit."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from featcache.format.errors import CacheError, CorruptError
from featcache.format.manifests.commits import commit_path
from featcache.format.manifests.documents import has_checksum
from featcache.format.manifests.header import HEADER, CacheHeader
from featcache.format.manifests.state import State, key_rows, state_at
from featcache.format.manifests.versions import Version, head_number, read_head
from featcache.format.memory.rows import ints_of, runs_of
from featcache.format.parquet.data_file import DataFile
from featcache.sql.ledger.key_order import flags_of
from featcache.sql.ledger.ledger import open_ledger
from featcache.writers.intake.batch import key_values
from featcache.writers.progress import Progress
from featcache.writers.upkeep.file_damage import FileDamage, cause_of, change_in, damage_to, keys_of

NOTE = "work/damaged.json"
"""An advisory list of the files in which a deep check found damage. The next build checks and repairs them."""
SPARE_LISTS = ("absorbed", "condemned", "failures")
"""The lists that a version can lose without losing a row or a wanted key."""


@dataclass(frozen=True, slots=True)
class Damage:
    """One damaged file."""

    path: str
    """The file's path inside the cache."""
    problem: str
    """What is wrong with it, in words."""
    keys: pa.Table
    """The keys whose rows are affected, as far as they can be known."""


@dataclass(frozen=True, slots=True)
class Verification:
    """What `verify` or `repair` found. It is true if nothing is damaged."""

    version: int
    """The version that was checked."""
    deep: bool
    """Whether every byte was read."""
    files: int
    """How many data files were checked."""
    rows: int
    """How many rows those files hold."""
    damage: list[Damage]
    """One entry for each damaged file."""

    @property
    def ok(self) -> bool:
        """Whether nothing is damaged."""
        return not self.damage

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True, slots=True)
class Examination:
    state: State
    """The state, without any of the `SPARE_LISTS` that are damaged."""
    verification: Verification
    files: dict[str, FileDamage]
    """The damaged data files, by path."""


def verify(header: CacheHeader, deep: bool) -> Verification:
    header = replace(header, store=header.store.uncached())
    while True:
        head = read_head(header)
        # If the head moves during the check, gc may have taken the files that seem to be missing.
        try:
            found = examine(header, head, deep).verification
        except CorruptError:
            if head_number(header) == head.version:
                raise
        else:
            if found.ok or head_number(header) == head.version:
                break
    if deep and not found.ok:
        with contextlib.suppress(CacheError):
            header.store.put(NOTE, json.dumps([damage.path for damage in found.damage]).encode())
    return found


def noted(header: CacheHeader) -> set[str]:
    """The paths in the last deep check's `NOTE`."""
    try:
        return set(map(str, json.loads(header.store.read(NOTE))))
    except (FileNotFoundError, TypeError, ValueError):
        return set()


def examine(header: CacheHeader, head: Version, deep: bool, suspects: Collection[str] = ()) -> Examination:
    """Find the damage to the version `head`. The files in `suspects` are read whole even without `deep`.

    A merged file is not reported if none of its rows counts any more.
    """
    nothing = header.schema.key_fields.empty_table()
    damage = []
    index = head.snapshot.index.path if head.snapshot else None
    for listed in head.lists():
        if problem := change_in(header, listed, None, deep or listed.path != index or index in suspects):
            damage.append(Damage(listed.path, problem, nothing))
    paths = {found.path for found in damage}
    spared: dict[str, Any] = {
        name: None for name in SPARE_LISTS if (spare := getattr(head, name)) and spare.path in paths
    }
    state = state_at(header, replace(head, **spared), strict=False)
    damage += [Damage(commit_path(name), cause_of(error), nothing) for name, error in state.unreadable.items()]
    broken = paths & {listed.path for listed in state.head.lists()}
    if broken - renewable_lists(head):
        return Examination(state, Verification(head.version, deep, 0, 0, damage), {})
    if deep and index and not broken and _unaccounted_for(header, head):
        damage.append(Damage(index, "it and the skip list do not account for every wanted key", nothing))
    files = [*state.merged, *state.unmerged]
    damaged = _damaged_files(state, files, {file.path for file in files} if deep else set(suspects))
    if witness := next((found for found in damaged.values() if _blames_header(header, found)), None):
        problem = f"it does not describe {witness.file.path}, which is as it was written ({witness.problem})"
        damage.append(Damage(HEADER, problem, nothing))
    else:
        indexed = {at: found for at, found in damaged.items() if at < len(state.merged) and not broken}
        for at, found in damaged.items():
            if at not in indexed:
                damage.append(Damage(found.file.path, found.problem, keys_of(header, found.file, ~found.sound)))
        damage += _named(state, indexed)
    verification = Verification(head.version, deep, len(files), sum(file.rows for file in files), damage)
    return Examination(state, verification, {found.file.path: found for found in damaged.values()})


def _damaged_files(state: State, files: list[DataFile], read_whole: set[str]) -> dict[int, FileDamage]:
    """The damage to each damaged file, by the file's place in `files`."""
    header = state.header
    damaged = {}
    total = sum(file.size for file in files if file.path in read_whole)
    with Progress(f"Verifying {header.url}", total, unit="bytes") as progress:
        for at, file in enumerate(files):
            size = state.sizes.get(file.path, -1)
            found = damage_to(header, file, size, file.path in read_whole)
            if found and header.store.remote:
                # The bytes may have been damaged on their way here.
                found = damage_to(header, file, size, file.path in read_whole)
            if found:
                damaged[at] = found
            if file.path in read_whole:
                progress.advance(file.size)
    return damaged


def _unaccounted_for(header: CacheHeader, head: Version) -> bool:
    """Whether a version that calls itself complete wants more keys than it has rows and skips."""
    if not head.snapshot or not head.complete:
        return False
    wanted = sum(int(flags_of(table["_wanted"]).sum()) for table in key_rows(header, head))
    return wanted > head.snapshot.index.rows + (head.snapshot.skipped.rows if head.snapshot.skipped else 0)


def renewable_lists(head: Version) -> set[str]:
    """The paths of the key index and the skip list, which merging the snapshot's files again can replace."""
    return (
        {file.path for file in head.snapshot.lists() if file != head.snapshot.files} if head.snapshot else set()
    )


def _blames_header(header: CacheHeader, damage: FileDamage) -> bool:
    """Whether the damage is more likely in a `cache.json` without a checksum, which says how rows are read.

    A wrong header spoils many rows of a file whose checksum is right. A fault in the writer's memory spoils only one.
    """
    wrong = int((~damage.sound).sum())
    many = wrong > 1 or wrong == damage.file.rows
    return damage.as_written and many and not has_checksum(header.store.read(HEADER))


def _named(state: State, found: dict[int, FileDamage]) -> list[Damage]:
    """The damage to merged files, each with the keys of its wrong rows that still count, from the key index."""
    if not found:
        return []
    with open_ledger(replace(state, commits=[], head=replace(state.head, pending=None))) as ledger:
        table = ledger.keys("keys_in_files", ("_file", pa.int64()), files=list(found))
    numbers = ints_of(table["_file"])
    named = []
    for start, stop in runs_of(numbers):
        damage = found[int(numbers[start])]
        keys = table[start:stop].drop_columns("_file")
        if damage.sound.any():
            sound = set(key_values(keys_of(state.header, damage.file, damage.sound)))
            keys = keys.filter(pa.array([key not in sound for key in key_values(keys)]))
        named.append(Damage(damage.file.path, damage.problem, keys))
    return named
