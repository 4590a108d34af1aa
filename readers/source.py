"""The rows of one snapshot, by address. An address counts the rows before it in storage order."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.digest import digests
from featcache.format.errors import CacheError, CorruptError, count, some_rows
from featcache.format.file_reader import REPAIR
from featcache.format.files import FileList
from featcache.format.header import Home
from featcache.format.lists import ListReader
from featcache.format.mapped import CHUNK_ROWS, Mapped
from featcache.format.rows import Flags, Ints, Rows, pieces_of
from featcache.format.schema import DIGEST, ORIGIN
from featcache.format.state import REINDEX
from featcache.format.tensor import DTYPES
from featcache.format.versions import Merged, head_number, index_fields
from featcache.readers.column import Column
from featcache.readers.grouped import GroupedTable
from featcache.readers.shelf import Shelf

PIECE_BYTES = 16 << 20
PIECE_ROWS = 65_536


@dataclass(frozen=True, slots=True)
class Partial:
    """A view of an unfinished cache: only some rows of its files count."""

    version: int
    index: Mapped
    addresses: Mapped
    """The rows that count, ascending, as `_address`."""
    content: str
    order: str


class Source:
    def __init__(self, home: Home, files: FileList, snapshot: Merged | Partial | None = None) -> None:
        self.home, self.files, self._snapshot = home, files, snapshot
        self.shelf = Shelf(home, files)
        self._scalars: dict[tuple[str, ...], GroupedTable] = {}
        self._columns: dict[str, Column] = {}

    @staticmethod
    def open(home: Home, merged: Merged) -> Source:
        try:
            return Source(home, FileList.read(home.store, merged.files), merged)
        except CorruptError:
            if merged.files.path.removeprefix("lists/") in home.store.names("lists"):
                raise
            if head_number(home) == merged.version:
                raise
            raise CorruptError(
                f"Version {merged.version} of {home.url} is gone: {merged.files.path} is missing. gc removes "
                "old snapshots unless a saved plan pins them. Open the newest version, or restore a copy."
            ) from None

    @property
    def snapshot(self) -> Merged | Partial:
        if self._snapshot is None:
            raise CacheError(f"These files of {self.home.url} are not a snapshot.")
        return self._snapshot

    @property
    def kept(self) -> Ints | None:
        """The addresses that count, or None if all do."""
        return self._snapshot.addresses.ints("_address") if isinstance(self._snapshot, Partial) else None

    def __len__(self) -> int:
        return self.files.rows if self.kept is None else len(self.kept)

    @cached_property
    def index(self) -> GroupedTable:
        """The key index, in key order."""
        store, index = self.home.store, self.snapshot.index
        if not isinstance(index, Mapped):
            return GroupedTable.of_list(
                store, ListReader(store, index, index_fields(self.home.schema), REINDEX)
            )
        bounds = np.array([*range(0, len(index), CHUNK_ROWS), len(index)])
        return GroupedTable(store, index.schema, bounds, functools.partial(_chunk_of, index))

    def scalars(self, names: Sequence[str]) -> GroupedTable:
        """Some columns other than tensors, by address."""
        key = tuple(names)
        if key not in self._scalars:
            schema = pa.schema([self.home.schema.stored_scalars.field(name) for name in key])
            load = functools.partial(self.shelf.scalars, key)
            self._scalars[key] = GroupedTable(self.home.store, schema, self.shelf.bounds, load)
        return self._scalars[key]

    def column(self, name: str) -> Column:
        if name not in self._columns:
            self._columns[name] = Column(self.shelf, name)
        return self._columns[name]

    def keys(self, addresses: Ints) -> pa.Table:
        schema = self.home.schema
        return self.scalars(schema.key).take(addresses).cast(schema.key_fields)

    def rows(self, addresses: Ints) -> Iterator[tuple[Ints, Rows, Flags]]:
        """Whole rows in pieces of bounded size: their addresses, the rows, and which match their digests."""
        schema = self.home.schema
        fields = pa.schema([*schema.plain, *ORIGIN, DIGEST])
        step = min(PIECE_ROWS, max(1, 4 * PIECE_BYTES // self.files.row_bytes))
        for first in range(0, len(addresses), step):
            some = addresses[first : first + step]
            scalars, weights = self.scalars(fields.names).take(some).cast(fields), np.ones(len(some), np.int64)
            for name, tensor in schema.tensors.items():
                weights += self.column(name).shapes(some)[0].prod(axis=1) * DTYPES[tensor.dtype].itemsize
            for start, stop in pieces_of(weights, PIECE_BYTES, PIECE_ROWS):
                tensors = {name: self.column(name).values(some[start:stop]) for name in schema.tensors}
                rows = Rows(scalars.slice(start, stop - start), tensors)
                sound = pc.equal(digests(schema, [rows]), rows.scalars["_digest"])
                yield some[start:stop], rows, sound.to_numpy(zero_copy_only=False)

    def verified_rows(self, addresses: Ints) -> Iterator[Rows]:
        """Whole rows in pieces of bounded size. One that does not match its digest raises `CorruptError`."""
        for some, rows, sound in self.rows(addresses):
            if not sound.all():
                file = int(np.searchsorted(self.files.starts, some[sound.argmin()], "right")) - 1
                keys = rows.scalars.select(self.home.schema.key).filter(pa.array(~sound))
                raise CorruptError(
                    f"{self.home.url}/{self.shelf.paths[file]} is damaged: the digest is wrong in "
                    f"{count(len(keys), 'row')} ({some_rows(keys)}). {REPAIR}"
                )
            yield rows


def _chunk_of(table: Mapped, group: int) -> pa.Table:
    return table.table.slice(group * CHUNK_ROWS, CHUNK_ROWS)
