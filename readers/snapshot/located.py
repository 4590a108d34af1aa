"""Some examples whose tensors have been located, and the batches that are cut from them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.manifests.plan_file import PlanHeader
from featcache.format.memory.rows import one_array
from featcache.readers.snapshot.entries import batch_entries, example_entries
from featcache.readers.snapshot.gather import LocatedFetch
from featcache.readers.snapshot.packing import PADDED, Packing
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.readers.tensors.column import Access
from featcache.readers.tensors.copier import Jobs, finish

Batch = dict[str, Any]


class LocatedExamples:
    """Some examples whose tensors have been located, ready to be cut into batches."""

    def __init__(
        self, header: PlanHeader, sources: list[SnapshotReader], table: pa.Table, access: Access
    ) -> None:
        self._scalars = {name: one_array(table[name]) for name in header.scalars.names}
        self._cutters = {name: _cutter(column) for name, column in self._scalars.items()}
        self._fetches = [LocatedFetch(*item, sources, table, access) for item in header.fetches.items()]
        self.size = table.nbytes + sum(fetch.size for fetch in self._fetches)
        self.mapped = all(fetch.mapped for fetch in self._fetches)

    def fetch(self) -> None:
        for gathered in self._fetches:
            gathered.fetch()

    def batch(self, start: int, stop: int, packing: Packing = PADDED) -> Batch:
        jobs: Jobs = []
        batch = self.started(start, stop, packing, jobs)
        finish(jobs)
        return batch

    def started(self, start: int, stop: int, packing: Packing, jobs: Jobs) -> Batch:
        """A batch whose tensors are whole only once `jobs`, to which this adds, have finished."""
        batch = {name: cut(start, stop) for name, cut in self._cutters.items()}
        for fetch in self._fetches:
            batch |= batch_entries(fetch, start, stop, packing, jobs)
        return batch

    def examples(self, start: int, stop: int) -> list[Batch]:
        columns = {name: column[start:stop].to_pylist() for name, column in self._scalars.items()}
        for fetch in self._fetches:
            columns |= example_entries(fetch, start, stop)
        return [{name: values[at] for name, values in columns.items()} for at in range(stop - start)]


def _cutter(column: pa.Array) -> Callable[[int, int], Any]:
    """Numbers become an array; everything else, and numbers among which there is a null, a list."""
    kind = column.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        if column.null_count:
            return lambda a, b: column[a:b].to_pylist() if column[a:b].null_count else np.array(column[a:b])
        numbers = column.to_numpy(zero_copy_only=False, writable=True)
        return lambda a, b: numbers[a:b]
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return lambda a, b: column[a:b].to_numpy(zero_copy_only=False).tolist()
    return lambda a, b: column[a:b].to_pylist()
