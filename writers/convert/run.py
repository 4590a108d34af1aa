"""An import from end to end. The source's checksum is the cache's identity, so two sources never mix."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from featcache.format.errors import CacheError, IdentityError, count, log
from featcache.format.manifests.header import HEADER, CacheHeader, read_header
from featcache.format.manifests.state import read_state
from featcache.format.manifests.versions import Version, advance
from featcache.format.memory.rows import Flags, ints_of
from featcache.format.schema import Schema
from featcache.format.storage.locations import Location, Options, open_store
from featcache.readers.snapshot.fetches import hashed
from featcache.readers.snapshot.reader import SnapshotReader as Stored
from featcache.writers.build import status
from featcache.writers.convert.caches import convert_cache, snapshot_named
from featcache.writers.convert.detect import SourceFiles, detect
from featcache.writers.convert.encodings import TensorEncoding
from featcache.writers.convert.options import ImportOptions
from featcache.writers.convert.scan import SourceScan, scan_source, stream
from featcache.writers.identity.create import open_header
from featcache.writers.importers.inputs import Input, find_inputs
from featcache.writers.importers.interface import decoding
from featcache.writers.intake.work_list import read_work_list
from featcache.writers.intake.writer import Writer
from featcache.writers.progress import Progress
from featcache.writers.upkeep import merge, wanted_keys
from featcache.writers.upkeep.open_snapshot import snapshot_at
from featcache.writers.upkeep.repair import repairing
from featcache.writers.upkeep.verify import noted

COMMIT_SECONDS = 10
READ_BYTES = 4 << 20
Announce = Callable[[str, int, Schema], None]


def convert(
    given: Location | Sequence[Location] | Stored,
    destination: Location,
    options: ImportOptions,
    storage: Options,
    announce: Announce = lambda format, rows, schema: None,
) -> Stored:
    """`announce` is shown what will be stored before any of it is, unless all of it is there already."""
    names, encoding = options.key, options.tensor_encoding
    if encoding and not isinstance(given, Stored) and (named := snapshot_named(given, storage)) is not None:
        given = named
    if isinstance(given, Stored):
        return convert_cache(given, destination, options, storage)
    store = open_store(destination, storage)
    source = detect(find_inputs(given, store.url, storage), options.format, options.reading)
    inputs = [file for number in range(len(source.files)) for file in source.inputs(number)]
    stamp = hashed([[file.location, file.name, file.size, file.modified] for file in inputs])
    header = read_header(store) if HEADER in store.names("") else None
    if header is None:
        found, identity = _surveyed(source, names, encoding, checksum=True)
        record = {"stamp": stamp, "key": names, "rows": len(found.keys), "notes": found.notes}
        record |= {"tensor_encoding": encoding} if encoding else {}
        metadata = found.request.metadata | {"import": record}
    else:
        identity, metadata = _same_identity(header, source, stamp), None
        state = read_state(header, strict=False)
        whole = merge.is_settled(state) and state.merged.rows == _recorded(header, "rows") and not noted(header)
        if whole and (_recorded(header, "key"), _recorded(header, "tensor_encoding")) == (
            list(names),
            encoding,
        ):
            return snapshot_at(header, state.head)
        found, _ = _surveyed(source, names, encoding, checksum=False)
        if len(found.keys) != _recorded(header, "rows"):
            raise IdentityError(
                f"{header.url} was begun by a release that found {count(_recorded(header, 'rows'), 'row')} in this "
                f"source, which has {len(found.keys):,}. Import into a new folder."
            )
    _check_unchanged(inputs)
    cache = open_header(store, found.schema.columns, found.schema.key, None, identity, metadata)
    announce(source.name, len(found.keys), found.schema)
    for note in found.notes:
        log.warning("%s", note)
    versions: list[Version] = []
    repairing(cache, lambda: versions.append(_fill(cache, found)))
    return snapshot_at(cache, versions[-1])


class _Identity:
    """Of a source's content, wherever and whenever it was copied."""

    def __init__(self, source: SourceFiles) -> None:
        self._source, self._digest, self._files, self._bytes = source, xxhash.xxh3_128(), 0, 0

    def add(self, number: int, progress: Progress) -> None:
        for file in self._source.inputs(number):
            # A name counts only where it ends up in the rows.
            named = file.name if self._source.name == "tensors" else self._source.labels[number]
            self._digest.update(hashed(named, file.size).encode())
            with decoding(file.location), file.open() as content:
                while piece := content.read(min(READ_BYTES, file.size + 1)):
                    self._digest.update(piece)
                    progress.advance(len(piece))
            self._files, self._bytes = self._files + 1, self._bytes + file.size

    def result(self) -> dict[str, Any]:
        sizes = {"files": self._files, "bytes": self._bytes}
        options = {"options": given} if (given := self._source.options.given()) else {}
        return {
            "source": {"format": self._source.name, **sizes, "checksum": self._digest.hexdigest(), **options}
        }


def _progress(source: SourceFiles) -> Progress:
    total = sum(file.size for number in range(len(source.files)) for file in source.inputs(number))
    return Progress("Checking the source", total, unit="bytes")


def _surveyed(
    source: SourceFiles, key: tuple[str, ...], encoding: TensorEncoding, *, checksum: bool
) -> tuple[SourceScan, dict[str, Any]]:
    """A file is hashed just before it is surveyed, which then finds it in the page cache."""
    identity = _Identity(source)
    with _progress(source) as progress:

        def begin(number: int) -> None:
            if checksum:
                identity.add(number, progress)
            else:
                progress.advance(sum(file.size for file in source.inputs(number)))

        return scan_source(source, key, encoding, begin), identity.result()


def _recorded(header: CacheHeader, name: str) -> Any:
    with contextlib.suppress(LookupError, TypeError):
        return header.metadata["import"][name]


def _same_identity(header: CacheHeader, source: SourceFiles, stamp: str) -> Any:
    """Files with the paths, sizes and times of the first attempt are not hashed again."""
    if _recorded(header, "stamp") is None:
        raise IdentityError(
            f"{header.url} is a cache that was not made by an import. Import into a new folder."
        )
    before = header.identity["source"]
    if before.get("options", {}) != source.options.given():
        raise IdentityError(
            f"{header.url} was imported with the options {before.get('options', {})}, not {source.options.given()}. "
            "Give the same options, or import into a new folder."
        )
    if _recorded(header, "stamp") == stamp and before["format"] == source.name:
        return header.identity
    identity = _Identity(source)
    with _progress(source) as progress:
        for number in range(len(source.files)):
            identity.add(number, progress)
    if (now := identity.result()["source"]) != before:
        was, given = (
            f"{side['format']}, {count(side['files'], 'file')}, {side['bytes']:,} bytes, "
            f"checksum {side['checksum'][:12]}"
            for side in (before, now)
        )
        raise IdentityError(
            f"{header.url} was imported from a different source, or this one has changed since: it was {was}, and "
            f"is {given}. Import into a new folder, or give the source as it was."
        )
    return header.identity


def _check_unchanged(files: Sequence[Input]) -> None:
    for file in files:
        if file.changed():
            raise CacheError(
                f"{file.location} changed during the import. Wait until nothing writes to the source, then "
                "import it into a new folder."
            )


def _fill(header: CacheHeader, found: SourceScan) -> Version:
    work = read_work_list(header, found.keys, None)
    advance(header, lambda head: wanted_keys.declared(head, work, prune=False))
    wanted = _among(found, status.outstanding(header, 0, 1))
    progress = Progress(f"Importing into {header.url}", len(wanted), done=int((~wanted).sum()))
    read: set[int] = set()

    def commit() -> None:
        _check_unchanged([file for number in read for file in found.source.inputs(number)])
        writer.commit()
        read.clear()

    with progress, Writer(header, "import") as writer:
        committed = time.monotonic()
        for numbers, rows, columns in stream(found, wanted):
            read.update(numbers)
            writer.add_batch(columns)
            progress.advance(rows)
            if time.monotonic() - committed >= COMMIT_SECONDS:
                commit()
                committed = time.monotonic()
        commit()
    return merge.merge(header)


def _among(found: SourceScan, keys: pa.Table) -> Flags:
    """Which rows of the source have one of `keys`."""
    wanted = np.zeros(len(found.keys), bool)
    if found.schema.key[0] not in found.fields:
        positions = ints_of(keys[0])
        wanted[positions[(positions >= 0) & (positions < len(wanted))]] = True
    elif len(keys):
        names = [f"k{at}" for at in range(keys.num_columns)]
        numbered = pa.table([*found.keys.columns, np.arange(len(wanted))], [*names, "position"])
        wanted[ints_of(numbered.join(keys.rename_columns(names), names, join_type="left semi")["position"])] = (
            True
        )
    return wanted
