"""The examples of an unnested plan, in memory that follows its rows and not their steps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from featcache.format.errors import CorruptError
from featcache.format.manifests.plan_file import INDEX, STEPS, FetchSpec, PlanHeader
from featcache.format.memory.mapped_table import MappedTable
from featcache.format.memory.rows import Flags, Ints, bounds_of, ints_of
from featcache.readers.plans.runs import chunks, touched
from featcache.readers.snapshot.gather import split
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.readers.tensors.row_groups import Table


class Steps:
    """A `Table` in which each of `rows` stands for `_steps` examples: itself, and then the steps that follow it."""

    def __init__(self, header: PlanHeader, sources: Sequence[SnapshotReader], rows: Table) -> None:
        self.rows = rows
        self.schema = header.stored
        self._sources = sources
        self._length = sum(stage.rows for stage in header.stages)
        self._singles = {name: spec for name, spec in header.fetches.items() if spec.single}
        self._shift = max(0, (self._length // max(1, len(rows))).bit_length() - 1)

    def __len__(self) -> int:
        return self._length

    def take(self, index: Ints) -> pa.Table:
        bounds, guide = (table.ints("values") for table in self._directory)
        # A binary search misses the processor's cache at each step.
        # The guide gives most examples their row, or the one before.
        row = guide[index >> self._shift]
        row += bounds[1:][row] <= index
        further = np.flatnonzero(bounds[1:][row] <= index)
        row[further] = np.searchsorted(bounds, index[further], "right") - 1
        table = self.rows.take(row)
        step = index - bounds[row]
        columns = {name: table[name] for name in self.schema.names} | {INDEX: ints_of(table[INDEX]) + step}
        for name, spec in self._singles.items():
            skipped = step * strides_of(spec, self._sources, ints_of(table[f"_row:{name}"], null=-1))
            start = ints_of(table[f"_start:{name}"]) + skipped
            columns |= {f"_start:{name}": start, f"_stop:{name}": start + 1}
        return pa.table(columns)

    def scan(self) -> Iterator[pa.Table]:
        return map(self.take, chunks(len(self)))

    def mapped(self) -> object:
        return self.rows.mapped(), self._directory

    def rows_of(self, runs: MappedTable, length: int) -> Flags:
        """Which rows hold the examples at some indexes."""
        return touched(runs, length, self.bounds)

    @property
    def bounds(self) -> Ints:
        """The index at which each row starts, and the end."""
        return self._directory[0].ints("values")

    @cached_property
    def _directory(self) -> tuple[MappedTable, MappedTable]:
        """`bounds`, and the row of every index that is a multiple of 2 ** shift."""
        counts = np.concatenate([np.empty(0, np.int64), *(ints_of(table[STEPS]) for table in self.rows.scan())])
        bounds = bounds_of(counts)
        if bounds[-1] != len(self) or (bounds[1:] <= bounds[:-1]).any():
            raise CorruptError("The plan's steps do not add up to its stages. Make and save the plan again.")
        guide = np.repeat(np.arange(len(counts)), np.diff(-(-bounds >> self._shift)))
        return MappedTable.of_arrays(values=bounds), MappedTable.of_arrays(values=guide)


def strides_of(spec: FetchSpec, sources: Sequence[SnapshotReader], addresses: Ints) -> int | Ints:
    """The stride of each of a fetch's references, or the one that all have."""
    if len({part.stride for part in spec.parts}) == 1:
        return spec.parts[0].stride
    strides = np.ones(len(addresses), np.int64)
    for part, at, _ in split(spec, sources, addresses):
        strides[at] = spec.parts[part].stride
    return strides


def counted_rows(table: Table) -> Iterator[pa.Table]:
    """Any table of examples, in the form of the `rows` of `Steps`."""
    if isinstance(table, Steps):
        return table.rows.scan()
    return (piece.append_column(STEPS, pa.repeat(1, len(piece))) for piece in table.scan())
