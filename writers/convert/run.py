"""An import from end to end: it creates a cache, or adds the files that an earlier import did not have."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.errors import CacheError, IdentityError, SchemaError, brief, count, log, some_rows
from featcache.format.manifests.header import HEADER, CacheHeader, read_header
from featcache.format.manifests.imported import import_record
from featcache.format.manifests.state import read_state
from featcache.format.manifests.versions import Version, advance, head_number
from featcache.format.memory.rows import Flags
from featcache.format.schema import Schema
from featcache.format.storage.locations import Location, Options, open_store
from featcache.format.storage.store import Store
from featcache.format.tensor import Tensor
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.readers.state import status
from featcache.readers.state.open_snapshot import is_settled, open_snapshot
from featcache.writers.convert import history
from featcache.writers.convert.detect import detect
from featcache.writers.convert.history import ImportedFile
from featcache.writers.convert.index import Index, read_index
from featcache.writers.convert.options import ImportOptions, encoded
from featcache.writers.convert.rows import check_rows, places_among, stream
from featcache.writers.convert.scan import SourceScan, scan_source
from featcache.writers.convert.source_files import SourceFiles
from featcache.writers.identity.create import open_header, plain_identity
from featcache.writers.intake.work_list import read_work_list
from featcache.writers.intake.writer import Writer
from featcache.writers.progress import Progress
from featcache.writers.share.copy import copy_as
from featcache.writers.tables.folders import CACHE_REMEDY
from featcache.writers.tables.inputs import Input, find_inputs
from featcache.writers.upkeep import merge, wanted_keys
from featcache.writers.upkeep.repair import repairing
from featcache.writers.upkeep.verify import noted

COMMIT_SECONDS = 10
_History = dict[str, ImportedFile]


def convert(
    given: Location | Sequence[Location] | SnapshotReader,
    destination: Location,
    options: ImportOptions,
    storage: Options,
    announce: Callable[[SourceScan], None] = lambda found: None,
) -> SnapshotReader:
    """`announce` is called with the scan before any row is stored. It is not called if there is nothing to add."""
    if options.tensor_encoding and not isinstance(given, SnapshotReader):
        given = named if (named := _snapshot_named(given, storage)) is not None else given
    if isinstance(given, SnapshotReader):
        return _convert_cache(given, destination, options, storage)
    store = open_store(destination, storage)
    inputs = find_inputs(given, store.url, storage)
    if options.identity is not None:
        options = replace(options, identity=plain_identity(options.identity))
    header = read_header(store) if HEADER in store.names("") else None
    if header:
        options = _continuing(header, options)
    index = None if options.index is None else read_index(options.index, _text_types(options), storage)
    source = _source(inputs, index, options, header, storage)
    known = history.read_history(header) if header else {}
    due = range(len(source.files)) if header is None else _due(header, known, source, index, options)
    if header and not due:
        return _current(header)
    # An index is matched with all the rows that it describes.
    found, files = _surveyed(source if index else source.part(due), index, options, header, known)
    _check_unchanged([*(index.files if index else []), *found.source.all_inputs()])
    history.check_index(store, known, files)
    if header or options.columns:
        new = found.rows_of([file.name not in known for file in files])
        check_rows(found, header or _unsaved(store, found), new, alone=options.identity is None and not known)
    note = None if header else history.FIRST_NOTE
    header = header or _created(store, found, options)
    announce(found)
    for warning in found.notes:
        log.warning("%s", warning)
    _add(header, found, files, known, note)
    return _current(header)


def _snapshot_named(source: Location | Sequence[Location], storage: Options) -> SnapshotReader | None:
    """The newest snapshot of `source`, if that is one cache."""
    match source:
        case (str() | os.PathLike() as path) | [str() | os.PathLike() as path]:
            if not os.path.isfile(os.path.expanduser(path)) and (store := open_store(path, storage)).has(
                HEADER
            ):
                return open_snapshot(read_header(store), None, partial=False)
    return None


def _convert_cache(
    source: SnapshotReader, destination: Location, options: ImportOptions, storage: Options
) -> SnapshotReader:
    """A copy whose tensors have other encodings. It keeps the identity and the stamps, so builds can go on in it."""
    old = source.header.schema
    notes = list[str]()
    if not options.only_encode_tensors():
        raise CacheError(f"{source.header.url} is a cache already. {CACHE_REMEDY}")
    schema = Schema(encoded(old.columns, options.tensor_encoding, notes), old.key, old.partition_by)
    for note in notes:
        log.warning("%s", note)
    return copy_as(source, destination, schema, source.kept, storage)


def _current(header: CacheHeader) -> SnapshotReader:
    """The snapshot, or the rows so far of a cache whose build wants more."""
    return open_snapshot(header, None, partial=True)


def _continuing(header: CacheHeader, options: ImportOptions) -> ImportOptions:
    """The options for adding to an existing cache. Raises if they declare another identity, key or column."""
    first_key = import_record(header, "key")
    if first_key is None and options.identity is None:
        raise IdentityError(
            f"{header.url} is a cache that was not made by an import. To add rows that its encoder made, give its "
            "identity=. Otherwise import into a new folder."
        )
    schema = header.schema
    as_before = list(options.key) in ([], first_key)
    identity = header.identity if options.identity is None else options.identity
    open_header(
        header.store, None, None if as_before else options.key, options.partition_by or None, identity, None
    )
    columns = encoded({**schema.columns, **options.columns}, options.tensor_encoding, [])
    open_header(header.store, columns, schema.key, schema.partition_by, identity, None)
    stored = {options.source_names().get(name, name): kind for name, kind in schema.scalars.items()}
    key = tuple(schema.key if first_key is None else first_key) if as_before else options.key
    return replace(options, key=key, reading=replace(options.reading, stored_types=stored))


def _text_types(options: ImportOptions) -> dict[str, pa.DataType]:
    """The declared types, by the source's names, for files whose values have none of their own."""
    names = options.source_names()
    return {
        names.get(name, name): kind for name, kind in options.columns.items() if not isinstance(kind, Tensor)
    }


def _source(
    inputs: list[Input],
    index: Index | None,
    options: ImportOptions,
    header: CacheHeader | None,
    storage: Options,
) -> SourceFiles:
    """The files that hold rows. The files of the index and of the offsets are left out."""
    offsets = _offsets(options.offsets, storage)
    beside = {file.location for file in [*(index.files if index else []), offsets] if isinstance(file, Input)}
    suffix = offsets if isinstance(offsets, str) else ()
    inputs = [file for file in inputs if file.location not in beside and not file.base.endswith(suffix)]
    if not inputs:
        raise CacheError("The source holds only its index or offsets. Name the files that hold the tensors.")
    reading = replace(
        options.reading,
        text=replace(options.reading.text, types=_text_types(options)),
        offsets=offsets,
        dropped=tuple(name for name, new in options.rename.items() if new is None),
    )
    source = detect(inputs, options.format, reading, options.key, header and import_record(header, "format"))
    if isinstance(offsets, Input) and len(source.files) > 1:
        raise CacheError(
            'offsets is one file, but the source has several. Give their suffix, as in offsets=".idx".'
        )
    return source


def _offsets(given: Any, storage: Options) -> Input | str | None:
    if given is None or (isinstance(given, str) and given.startswith(".") and "/" not in given):
        return given
    if not isinstance(given, str | os.PathLike) or len(found := find_inputs(given, "", storage)) > 1:
        raise SchemaError(
            f'offsets is {brief(given)}. Give the path of one file, or a suffix such as ".idx". Save an array with '
            "np.save."
        )
    return found[0]


def _due(
    header: CacheHeader, known: _History, source: SourceFiles, index: Index | None, options: ImportOptions
) -> list[int]:
    """The files that are new or unfinished, or whose rows may have been lost to damage."""
    history.check_source(header, known, source, whole=options.identity is None)
    whole = is_settled(read_state(header, strict=False)) and not noted(header)
    restorable_after = head_number(header) if whole else history.last_build(header)

    def is_due(before: ImportedFile | None) -> bool:
        if before is None or not before.version or before.index != (index.checksum if index else None):
            return True
        return not whole and before.version > restorable_after

    return [number for number, file in enumerate(source.files) if is_due(known.get(file.name))]


def _surveyed(
    source: SourceFiles,
    index: Index | None,
    options: ImportOptions,
    header: CacheHeader | None,
    known: _History,
) -> tuple[SourceScan, list[ImportedFile]]:
    """A new file is hashed just before it is surveyed, which then finds it in the page cache."""
    checksums = []
    with Progress("Checking the source", source.size(range(len(source.files))), unit="bytes") as progress:

        def begin(number: int) -> None:
            if before := known.get(source.files[number].name):
                checksums.append(before.checksum)
                progress.advance(source.size([number]))
            else:
                checksums.append(history.checksum_of(source.inputs(number), progress))

        taken = {name: range(file.first, file.first + file.span) for name, file in known.items()}
        found = scan_source(source, index.table if index else None, options, header, taken, begin)
    index_rows = history.index_checksums(found.index, found.starts)
    files = [
        ImportedFile(
            name=file.name,
            location=file.location,
            stamp=history.stamp_of(source.inputs(number)),
            checksum=checksums[number],
            first=found.numbers[number].start,
            span=len(found.numbers[number]),
            options=source.options.given(),
            index=index.checksum if index else None,
            index_rows=index_rows[number],
            version=known[file.name].version if file.name in known else 0,
        )
        for number, file in enumerate(source.files)
    ]
    return found, files


def _unsaved(store: Store, found: SourceScan) -> CacheHeader:
    return CacheHeader(store, "", found.schema, {}, {}, {})


def _created(store: Store, found: SourceScan, options: ImportOptions) -> CacheHeader:
    record = {"format": found.source.name, "key": options.key, "rows": len(found.keys), "notes": found.notes}
    record |= {"names_files": found.names_files}
    record |= {"json_columns": [name for name, evidence in found.fields.items() if evidence.mixed]}
    metadata = {**found.metadata, **(options.metadata or {}), "import": record}
    schema = found.schema
    return open_header(store, schema.columns, schema.key, schema.partition_by, options.identity, metadata)


def _check_unchanged(files: Sequence[Input]) -> None:
    for file in files:
        if file.changed():
            raise CacheError(
                f"{file.location} changed during the import. Wait until nothing writes to the source, then "
                "import it into a new folder."
            )


def _add(
    header: CacheHeader, found: SourceScan, files: list[ImportedFile], known: _History, note: str | None
) -> None:
    """Declare and store the rows of `files`, and list the files in `note` or in a new note."""
    # A key whose row has ended gets one again only from a new file, or from a file that no build has followed.
    whole = history.is_whole(header)
    built = history.last_build(header) if known else 0
    allowed = found.rows_of([whole and (file.name not in known or file.version > built) for file in files])
    allowed |= places_among(found.keys, history.ended_keys(header)) < 0
    unfinished = found.rows_of([not file.version for file in files])
    note = history.write_history(header, files, note)
    if len(left_out := found.keys.filter(unfinished & ~allowed)):
        log.warning(
            "%s has deleted or replaced the rows of %s (%s), so they are not imported again.",
            header.url,
            count(len(left_out), "key"),
            some_rows(left_out),
        )
    if (unfinished & allowed).any():
        work = read_work_list(header, found.keys.filter(unfinished & allowed), None)

        def declare(head: Version) -> Version:
            following = wanted_keys.declared(head, work, prune=False)
            return head if following is head else replace(following, operation=history.OPERATION)

        advance(header, declare)
    version = repairing(header, lambda: _fill(header, found, allowed)).version
    history.write_history(header, (replace(file, version=file.version or version) for file in files), note)


def _fill(header: CacheHeader, found: SourceScan, allowed: Flags) -> Version:
    """Store those of the `allowed` rows whose keys are missing."""
    wanted = allowed & (places_among(found.keys, status.outstanding(header, 0, 1)) >= 0)
    progress = Progress(f"Importing into {header.url}", len(wanted), done=int(np.count_nonzero(~wanted)))
    read: set[int] = set()

    def commit() -> None:
        _check_unchanged([file for number in read for file in found.source.inputs(number)])
        writer._name = "import"
        writer.commit()
        read.clear()

    with progress, Writer(header, "import") as writer:
        committed = time.monotonic()
        for numbers, indexes, columns in stream(found, wanted):
            read.update(numbers)
            # Where a file is a row, the key names it.
            writer._name = (
                "import" if found.source.file_is_row else f"import:{found.source.files[numbers[0]].name}"
            )
            writer.add_batch(columns)
            progress.advance(len(indexes))
            if time.monotonic() - committed >= COMMIT_SECONDS:
                commit()
                committed = time.monotonic()
        commit()
    return merge.merge(header, if_complete=True)
