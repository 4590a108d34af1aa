"""Finding damage: files that are absent or of another size, and if asked, any changed bit."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import CacheError, CorruptError, count
from featcache.format.manifests.commits import commit_path
from featcache.format.manifests.file_list import FileList
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.lists import ListFile, checksum_of
from featcache.format.manifests.state import State, file_rows, key_rows, state_at
from featcache.format.manifests.versions import Version, head_number, read_head
from featcache.format.memory.rows import ints_of, runs_of
from featcache.format.parquet.damage import as_corrupt_error
from featcache.format.parquet.data_file import DataFile
from featcache.format.parquet.file_reader import FileReader
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.sql.ledger.key_order import flags_of
from featcache.sql.ledger.ledger import open_ledger
from featcache.writers.intake.batch import key_values
from featcache.writers.progress import Progress

NOTE = "work/damaged.json"
"""Advisory: the files in which a deep check found damage, for the next build to check again and repair."""
SPARE_LISTS = ("absorbed", "condemned", "failures")
"""A version can do without these."""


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


def verify(header: CacheHeader, deep: bool) -> Verification:
    header = replace(header, store=header.store.uncached())
    while True:
        head = read_head(header)
        # What is missing from an old version may simply have been collected.
        try:
            found = examine(header, head, deep)[1]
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
    try:
        return set(map(str, json.loads(header.store.read(NOTE))))
    except (FileNotFoundError, TypeError, ValueError):
        return set()


def examine(
    header: CacheHeader, head: Version, deep: bool, suspects: Collection[str] = ()
) -> tuple[State, Verification]:
    """The state, without those spare lists that are damaged, and all the damage.

    `suspects` are checked deeply in any case. Damage to rows that no longer count is not reported.
    """
    nothing, damage = header.schema.key_fields.empty_table(), list[Damage]()
    index = head.snapshot.index.path if head.snapshot else None
    for listed in head.lists():
        if problem := _changed(header, listed, None, deep or listed.path != index or index in suspects):
            damage.append(Damage(listed.path, problem, nothing))
    paths = {found.path for found in damage}
    spared: dict[str, Any] = {
        name: None for name in SPARE_LISTS if (spare := getattr(head, name)) and spare.path in paths
    }
    state = state_at(header, replace(head, **spared), strict=False)
    damage += [Damage(commit_path(name), _cause(error), nothing) for name, error in state.unreadable.items()]
    broken = paths & {listed.path for listed in state.head.lists()}
    if broken - renewable_lists(head):
        return state, Verification(head.version, deep, 0, 0, damage)
    if deep and index and not broken and _unaccounted_for(header, head):
        damage.append(Damage(index, "it and the skip list do not account for every wanted key", nothing))
    files, merged = [*state.merged, *state.unmerged], dict[int, Damage]()
    total = sum(file.size for file in files if deep or file.path in suspects)
    with Progress(f"Verifying {header.url}", total, unit="bytes") as progress:
        for number, file in enumerate(files):
            closely = deep or file.path in suspects
            found = _file_damage(header, file, state.sizes.get(file.path, -1), closely)
            if found and number < len(state.merged) and not broken:
                merged[number] = found
            elif found:
                damage.append(replace(found, keys=readable_keys(header, [file])))
            progress.advance(file.size * closely)
    rows = sum(file.rows for file in files)
    return state, Verification(head.version, deep, len(files), rows, damage + _named(state, merged))


def _unaccounted_for(header: CacheHeader, head: Version) -> bool:
    """Whether a version that calls itself complete wants more keys than it has rows and skips."""
    if not head.snapshot or not head.complete:
        return False
    wanted = sum(int(flags_of(table["_wanted"]).sum()) for table in key_rows(header, head))
    return wanted > head.snapshot.index.rows + (head.snapshot.skipped.rows if head.snapshot.skipped else 0)


def renewable_lists(head: Version) -> set[str]:
    """The paths of the index and the skip list. Merging the snapshot's files again makes up for either."""
    return (
        {file.path for file in head.snapshot.lists() if file != head.snapshot.files} if head.snapshot else set()
    )


def readable_keys(header: CacheHeader, files: Collection[DataFile]) -> pa.Table:
    """The keys of those files that can still tell them."""
    tables = [header.schema.key_fields.empty_table()]
    for file in files:
        with contextlib.suppress(CorruptError):
            tables += [table.select(header.schema.key) for table in file_rows(header, [file])]
    return pa.concat_tables(tables)


def _named(state: State, found: dict[int, Damage]) -> list[Damage]:
    """Damage to merged files, with the keys that still count from the index."""
    if not found:
        return []
    with open_ledger(replace(state, commits=[], head=replace(state.head, pending=None))) as ledger:
        table = ledger.keys("keys_in_files", ("_file", pa.int64()), files=list(found))
    numbers, named = ints_of(table["_file"]), []
    for start, stop in runs_of(numbers):
        damage, keys = found[int(numbers[start])], table[start:stop].drop_columns("_file")
        if wrong := set(key_values(damage.keys)):
            keys = keys.filter(pa.array([key in wrong for key in key_values(keys)]))
        named += [replace(damage, keys=keys)] * bool(len(keys))
    return named


def _changed(header: CacheHeader, file: DataFile | ListFile, size: int | None, deep: bool) -> str | None:
    """`size` is the file's present size if that is known, and -1 if it is absent."""
    try:
        with as_corrupt_error(header.store, file.path):
            size = header.store.stat(file.path).size if size is None else size
            if size != file.size:
                return "it is missing" if size < 0 else f"it has {size:,} bytes, not {file.size:,}"
            if deep and checksum_of(header.store, file.path, file.size) != file.checksum:
                return "its checksum is not the one recorded"
    except CorruptError as error:
        return _cause(error)
    return None


def _file_damage(header: CacheHeader, file: DataFile, size: int, deep: bool) -> Damage | None:
    """With keys if only those rows are wrong, and with none if the whole file is lost."""
    wrong, problem = [header.schema.key_fields.empty_table()], _changed(header, file, size, deep)
    if deep and size == file.size:
        try:
            FileReader(header.store, header.schema, file)
            for _, rows, sound in SnapshotReader(header, FileList.of([file])).rows(np.arange(file.rows)):
                wrong.append(rows.scalars.select(header.schema.key).filter(pa.array(~sound)))
                problem = problem or _misdescribed(header, file, rows.scalars)
        except CorruptError as error:
            return Damage(file.path, _cause(error), wrong[0])
    if len(keys := pa.concat_tables(wrong)):
        problem = f"the digest is wrong in {count(len(keys), 'row')}"
    return Damage(file.path, problem, keys) if problem else None


def _misdescribed(header: CacheHeader, file: DataFile, rows: pa.Table) -> str | None:
    """Plans skip files by their recorded partition and ranges, so a wrong one would lose rows silently."""
    for name in header.schema.partition_by:
        if rows[name].unique().to_pylist() != [file.partition.get(name)]:
            return f"it holds another {name!r} than its recorded partition"
    for name in filter(file.ranges.__contains__, rows.column_names):
        if len(values := rows[name].drop_null()):
            with contextlib.suppress(TypeError, ValueError, pa.ArrowException):
                (least, greatest), found = file.ranges[name], pc.min_max(values).as_py()
                unordered = pa.types.is_floating(values.type) and pc.any(pc.is_nan(values)).as_py()
                if least <= found["min"] and found["max"] <= greatest and not unordered:
                    continue
            return f"it holds values of {name!r} outside their recorded range"
    return None


def _cause(error: CorruptError) -> str:
    return error.cause or str(error)
