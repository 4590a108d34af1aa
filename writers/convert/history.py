"""Which files have been imported into a cache, so that importing again reads only new ones.

The list is kept under `notes/`, which may be deleted and is not copied. Without it every file counts as new. An import
then finds that the cache holds the rows already, and reads in the key list which rows were deleted.
"""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from featcache.format.errors import IdentityError, count, some
from featcache.format.manifests.documents import typed
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.state import key_rows
from featcache.format.manifests.versions import Version, head_number, read_head, read_version
from featcache.format.memory.rows import Ints
from featcache.format.storage.store import Store, new_id
from featcache.writers.convert.source_files import SourceFiles
from featcache.writers.importers.interface import decoding
from featcache.writers.progress import Progress
from featcache.writers.tables.inputs import Input

FOLDER = "notes/imports"
FIRST_NOTE = f"{FOLDER}/0.json"
"""The note of the import that created the cache. While it is there, a file that no note lists is really new."""
READ_BYTES = 4 << 20
INDEX_ROWS = 4_096
OPERATION = "import"
_UPKEEP = {OPERATION, "compact", "delete", "fold", "gc", "merge", "pin", "repair"}


@dataclass(frozen=True, slots=True)
class ImportedFile:
    name: str
    location: str
    stamp: str
    """A hash of the file's path, size and time. While it stays the same, the checksum is not taken again."""
    checksum: str
    first: int
    """The number of its first row, where rows are numbered."""
    span: int
    """How many numbers its rows take."""
    options: dict[str, Any]
    index: str | None
    """The checksum of the index that it was imported with."""
    index_rows: str | None
    """The checksum of its own rows in that index, which stay as they are when the index grows."""
    version: int
    """The version of the cache at which all its rows were there, or 0 until then."""


def read_history(header: CacheHeader) -> dict[str, ImportedFile]:
    """The imported files by name. A note that a power cut has emptied is passed over."""
    found = {}
    for note in sorted(header.store.names(FOLDER)):
        with contextlib.suppress(FileNotFoundError, LookupError, TypeError, ValueError):
            for entry in json.loads(header.store.read(f"{FOLDER}/{note}")):
                for number in entry["first"], entry["span"], entry["version"]:
                    typed(number, int)
                found[entry["name"]] = ImportedFile(**entry)
    return found


def write_history(header: CacheHeader, files: Iterable[ImportedFile], note: str | None = None) -> str:
    """Add a note, or replace the one given. Returns its path."""
    note = note or f"{FOLDER}/{new_id()}.json"
    names = [field.name for field in fields(ImportedFile)]
    header.store.put(
        note, json.dumps([{name: getattr(file, name) for name in names} for file in files]).encode()
    )
    return note


def stamp_of(inputs: Sequence[Input]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps([[f.location, f.size, f.modified] for f in inputs]).encode())


def checksum_of(inputs: Sequence[Input], progress: Progress) -> str:
    digest = xxhash.xxh3_128()
    for file in inputs:
        with decoding(file.location), file.open() as content:
            while piece := content.read(min(READ_BYTES, file.size + 1)):
                digest.update(piece)
                progress.advance(len(piece))
    return digest.hexdigest()


def index_checksums(index: Mapping[str, pa.Array], starts: Ints) -> list[str | None]:
    """For each file, a checksum of its rows in the index. `starts` says where each file's rows start."""
    if not index:
        return [None] * (len(starts) - 1)
    batches = pa.table(index).to_batches(INDEX_ROWS)
    rows = (row for batch in batches for row in batch.to_pylist())
    checksums: list[str | None] = []
    for size in np.diff(starts).tolist():
        digest = xxhash.xxh3_128()
        for row in itertools.islice(rows, size):
            digest.update(json.dumps(row, sort_keys=True, default=str).encode())
        checksums.append(digest.hexdigest())
    return checksums


def check_index(store: Store, history: dict[str, ImportedFile], files: Iterable[ImportedFile]) -> None:
    for file in files:
        if file.name in history and history[file.name].index_rows != file.index_rows:
            raise IdentityError(
                f"{file.location} was imported into {store.url} with other rows in its index, and an import never "
                "changes a row. Give the index as it was, with any new rows added, or import into a new folder."
            )


def check_source(
    header: CacheHeader, history: dict[str, ImportedFile], source: SourceFiles, *, whole: bool
) -> None:
    """Raises unless the files that were imported before are as they were. If `whole`, all of them must be there."""

    def refuse(problem: str, remedy: str) -> IdentityError:
        return IdentityError(
            f"{header.url} was imported from a different source, or this one has changed since: {problem}. "
            f"{remedy}, or import into a new folder."
        )

    names = {file.name for file in source.files}
    if whole and (absent := [name for name in history if name not in names]):
        raise refuse(
            f"it lacks {count(len(absent), 'file')} ({some(absent)})",
            "To add files, give them together with the earlier ones, or give the cache's identity=",
        )
    earlier = {file.location: file.name for file in history.values()}
    touched = []
    for number, file in enumerate(source.files):
        if earlier.get(file.location, file.name) != file.name:
            raise refuse(
                f"{file.location} was imported as {earlier[file.location]!r}, and is now {file.name!r}",
                "Give the folder that was given before",
            )
        if (before := history.get(file.name)) is None:
            continue
        if before.options != source.options.given():
            raise IdentityError(
                f"{header.url} was imported with the options {before.options}, not {source.options.given()}. "
                "Give the same options, or import into a new folder."
            )
        if before.stamp != stamp_of(source.inputs(number)):
            touched.append(number)
    with Progress("Checking the source", source.size(touched), unit="bytes") as progress:
        for number in touched:
            if checksum_of(source.inputs(number), progress) != history[source.files[number].name].checksum:
                raise refuse(
                    f"{source.files[number].location} is not the file of that name that was imported",
                    "Give it as it was, rename it if it is a new one",
                )


def is_whole(header: CacheHeader) -> bool:
    """Whether the notes list every file that was ever imported."""
    return header.store.has(FIRST_NOTE) and header.store.stat(FIRST_NOTE).size > 0


def ended_keys(header: CacheHeader) -> pa.Table:
    """The keys that were deleted, and those whose rows a build may have found out of date."""
    head = read_head(header)
    versions = (read_version(header, number) for number in range(head.version, 0, -1))
    built = any(map(_may_outdate_rows, versions))
    ended = [header.schema.key_fields.empty_table()]
    for entries in key_rows(header, head):
        chosen = pc.invert(entries["_wanted"])
        if built:
            chosen = pc.or_(chosen, pc.greater(entries["_since"], 0))
        ended.append(entries.filter(chosen).select(header.schema.key).cast(header.schema.key_fields))
    return pa.concat_tables(ended)


def _may_outdate_rows(version: Version) -> bool:
    if version.operation == "expect":
        return version.invalidated == version.version
    return version.operation not in _UPKEEP


def last_build(header: CacheHeader) -> int:
    """The newest version by which anything but an import or upkeep changed the cache, or 0."""
    numbers = range(head_number(header), 0, -1)
    return next((number for number in numbers if read_version(header, number).operation not in _UPKEEP), 0)
