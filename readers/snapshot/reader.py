"""The rows of one snapshot, by address. An address counts the rows before it in storage order."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import CacheError, CorruptError, count, some_rows
from featcache.format.manifests.file_list import FileList
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.skips import read_skips
from featcache.format.manifests.snapshot_lists import IndexReader, read_files
from featcache.format.manifests.versions import SnapshotRecord, head_number
from featcache.format.memory.digest import digests, digests_of_hashed
from featcache.format.memory.kernel import intervals_of
from featcache.format.memory.mapped_table import MappedTable
from featcache.format.memory.rows import Flags, Ints, Rows, one_array, pieces_of
from featcache.format.parquet.data_file import DataFile
from featcache.format.parquet.file_reader import REPAIR
from featcache.format.schema import DIGEST, ORIGIN
from featcache.format.tensor import DTYPES, is_regular
from featcache.readers.tensors import many_groups
from featcache.readers.tensors.column import Access, Column
from featcache.readers.tensors.copier import Jobs, finish
from featcache.readers.tensors.open_files import OpenFiles
from featcache.readers.tensors.row_groups import RowGroupTable

PIECE_BYTES = 16 << 20
CHECKED_BYTES = 256 << 20
PIECE_ROWS = 65_536


@dataclass(frozen=True, slots=True)
class PartialView:
    """A view of an unfinished cache: only some rows of its files count."""

    version: int
    index: MappedTable
    addresses: MappedTable
    """The rows that count, ascending, as `_address`."""
    content: str
    order: str
    skipped: pa.Table = None


class SnapshotReader:
    def __init__(
        self, header: CacheHeader, files: FileList, snapshot: SnapshotRecord | PartialView | None = None
    ) -> None:
        self.header = header
        self.files = files
        self._snapshot = snapshot
        self.open_files = OpenFiles(header, files, _blame_rows)
        self._scalars: dict[tuple[str, ...], RowGroupTable] = {}
        self._columns: dict[str, Column] = {}

    @staticmethod
    def open(header: CacheHeader, merged: SnapshotRecord) -> SnapshotReader:
        try:
            return SnapshotReader(header, read_files(header, merged), merged)
        except CorruptError:
            if header.store.has(merged.files.path):
                raise
            if head_number(header) == merged.version:
                raise
            raise CorruptError(
                f"Version {merged.version} of {header.url} is gone: {merged.files.path} is missing. gc removes "
                "old snapshots unless a saved plan pins them. Open the newest version, or restore a copy."
            ) from None

    @property
    def snapshot(self) -> SnapshotRecord | PartialView:
        if self._snapshot is None:
            raise CacheError(f"These files of {self.header.url} are not a snapshot.")
        return self._snapshot

    @property
    def content(self) -> str:
        """A hash of the rows that count, whatever their order."""
        return self.snapshot.content

    @property
    def kept(self) -> Ints | None:
        """The addresses that count, or None if all do."""
        return self._snapshot.addresses.ints("_address") if isinstance(self._snapshot, PartialView) else None

    def __len__(self) -> int:
        return self.files.rows if self.kept is None else len(self.kept)

    @property
    def skipped(self) -> pa.Table:
        """The skipped keys, in key order: the key columns and `_reason`."""
        snapshot = self.snapshot
        skips = snapshot.skipped if isinstance(snapshot, PartialView) else read_skips(self.header, snapshot)
        return skips.drop_columns("_base")

    @cached_property
    def index(self) -> RowGroupTable:
        """The key index, in key order."""
        store = self.header.store
        snapshot = self.snapshot
        if isinstance(snapshot, SnapshotRecord):
            return RowGroupTable.of_list(store, IndexReader(self.header, snapshot))
        return RowGroupTable.of_mapped(store, snapshot.index)

    def scalars(self, names: Sequence[str]) -> RowGroupTable:
        """Some columns other than tensors, by address."""
        key = tuple(names)
        if key not in self._scalars:
            schema = pa.schema([self.header.schema.stored_scalars.field(name) for name in key])
            load = functools.partial(self.open_files.scalars, key)
            load_many = functools.partial(many_groups.scalars, self.open_files, schema)
            self._scalars[key] = RowGroupTable(
                self.header.store, schema, self.open_files.bounds, load, load_many
            )
        return self._scalars[key]

    def column(self, name: str) -> Column:
        if name not in self._columns:
            self._columns[name] = Column(self.open_files, name)
        return self._columns[name]

    def keys(self, addresses: Ints) -> pa.Table:
        schema = self.header.schema
        return self.scalars(schema.key).take(addresses).cast(schema.key_fields)

    def rows(self, addresses: Ints) -> Iterator[tuple[Ints, Rows, Flags]]:
        """Whole rows in pieces of bounded size: their addresses, the rows, and which match their digests."""
        schema = self.header.schema
        fields = pa.schema([*schema.plain, *ORIGIN, DIGEST])
        for some in self._pieces(addresses, PIECE_BYTES):
            scalars = self.scalars(fields.names).take(some).cast(fields)
            rows = Rows(scalars, {name: self.column(name).values(some) for name in schema.tensors})
            yield (
                some,
                rows,
                pc.equal(digests(schema, [rows]), scalars["_digest"]).to_numpy(zero_copy_only=False),
            )

    def verified_rows(self, addresses: Ints) -> Iterator[Rows]:
        """Whole rows in pieces of bounded size. One that does not match its digest raises `CorruptError`."""
        for some, rows, sound in self.rows(addresses):
            if not sound.all():
                raise self._damaged(some[~sound])
            yield rows

    def check_unless_covered(self, addresses: Ints, access: Access) -> None:
        """Compare rows with their digests where their files have no block checksums, once in each process.

        All tensors of such a row are hashed where they lie, and not kept. A mismatch raises `CorruptError`.
        """
        open_files = self.open_files
        schema = self.header.schema
        if (open_files.covered > 0).all():
            return
        files = intervals_of(self.files.starts, addresses)
        many_groups.learn_covered(open_files, files)
        if not len(addresses := addresses[open_files.covered[files] == 0]):
            return
        addresses = np.unique(addresses[~open_files.sound_rows[addresses]])
        names = [*schema.plain.names, DIGEST.name]
        for some in self._pieces(addresses, CHECKED_BYTES):
            jobs: Jobs = []
            tensors = {name: self.column(name).hashes(some, access, jobs) for name in schema.tensors}
            scalars = self.scalars(names).take(some)
            finish(jobs)
            found = digests_of_hashed(schema, scalars, tensors)
            recorded = one_array(scalars[DIGEST.name])
            if not found.equals(recorded):
                raise self._damaged(
                    some[~pc.equal(found, recorded).fill_null(False).to_numpy(zero_copy_only=False)]
                )
            open_files.sound_rows[some] = True

    def _pieces(self, addresses: Ints, most: int) -> Iterator[Ints]:
        """The addresses in runs whose tensors have about `most` bytes at most."""
        step = min(PIECE_ROWS, max(1, 4 * most // self.files.row_bytes))
        for first in range(0, len(addresses), step):
            some = addresses[first : first + step]
            weights = np.ones(len(some), np.int64)
            for name, tensor in self.header.schema.tensors.items():
                shapes = self.column(name).shapes(some[:1] if is_regular(tensor) else some)[0]
                weights += shapes.prod(axis=1) * DTYPES[tensor.dtype].itemsize
            yield from (some[start:stop] for start, stop in pieces_of(weights, most, PIECE_ROWS))

    def _damaged(self, addresses: Ints) -> CorruptError:
        """The error for the first file among those that hold these rows."""
        files = intervals_of(self.files.starts, addresses)
        keys = self.keys(addresses[files == files[0]])
        return CorruptError(
            f"{self.header.url}/{self.open_files.paths[files[0]]} is damaged: the digest is wrong in "
            f"{count(len(keys), 'row')} ({some_rows(keys)}). {REPAIR}"
        )


def _blame_rows(header: CacheHeader, file: DataFile) -> None:
    for _ in SnapshotReader(header, FileList.of([file])).verified_rows(np.arange(file.rows)):
        pass
