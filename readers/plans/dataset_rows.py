"""What `fc.cached` returns: the rows of one dataset's keys, in that dataset's order, out of all that a cache holds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa
import xxhash

from featcache.format.manifests.snapshot_lists import IndexHashes
from featcache.format.memory.mapped_table import MappedTable
from featcache.format.memory.rows import Flags, Ints
from featcache.readers.plans.fingerprints import ordered_fingerprint
from featcache.readers.plans.runs import chunks, numbers_at, runs_from
from featcache.readers.plans.selection import Selection
from featcache.readers.snapshot.lookup import index_addresses
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.readers.tensors.row_groups import RowGroupTable


class DatasetRows(SnapshotReader):
    """Some or all rows of a snapshot, in an order of their own. Addresses are those of the whole snapshot."""

    def __init__(self, whole: SnapshotReader, addresses: Ints, skipped: pa.Table) -> None:
        super().__init__(whole.header, whole.files, whole.snapshot)
        self.runs, self._length = runs_from([addresses])
        """The addresses, in the dataset's order."""
        self._skipped = skipped

    def __len__(self) -> int:
        return self._length

    def addresses(self, indexes: Ints) -> Ints:
        return numbers_at(self.runs, indexes)

    @cached_property
    def kept(self) -> Ints | None:
        return None if self._length == self.files.rows else np.sort(self.addresses(np.arange(self._length)))

    @property
    def skipped(self) -> pa.Table:
        return self._skipped

    @cached_property
    def index(self) -> RowGroupTable:
        whole = SnapshotReader(self.header, self.files, self.snapshot).index
        if self.kept is None:
            return whole
        ours = self._among([self.kept])
        index = MappedTable.of(
            whole.schema, (rows.filter(ours[index_addresses(self, rows)]) for rows in whole.scan())
        )
        return RowGroupTable.of_mapped(self.header.store, index)

    @cached_property
    def content(self) -> str:
        """As a snapshot's `content`, but of these rows alone, so that other calls' rows do not change a plan."""
        if self.kept is None:
            return self.snapshot.content
        hashes = IndexHashes(self.header, self.files)
        for _ in hashes.passing(self.index.scan()):
            pass
        return hashes.hashes()[0]

    def fingerprint(self, table: Selection) -> str:
        """The fingerprint of the same selection in a cache which stores only these rows, in this order.

        So it changes neither with other calls' rows, nor with the order that a build happened to take.
        """
        indexes = np.zeros(self.files.rows, np.int64)
        indexes[self.addresses(np.arange(self._length))] = np.arange(self._length)
        order = xxhash.xxh3_128()
        for rows in self.index.scan():
            order.update(indexes[index_addresses(self, rows)].data)
        runs, _ = runs_from(indexes[numbers_at(table.runs, some)] for some in chunks(len(table)))
        return ordered_fingerprint(self.content, order.hexdigest(), runs, table)

    def in_order(self, addresses: Iterable[Ints]) -> Iterator[Ints]:
        """Some of the addresses, in the dataset's order and in pieces."""
        chosen = self._among(addresses)
        return (piece[chosen[piece]] for piece in map(self.addresses, chunks(self._length)))

    def _among(self, addresses: Iterable[Ints]) -> Flags:
        flags = np.zeros(self.files.rows, bool)
        for some in addresses:
            flags[some] = True
        return flags
