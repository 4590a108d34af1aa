"""Tables of examples that copy nothing: some rows of a snapshot, and some examples of another plan."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import pyarrow as pa

from featcache.format.memory.mapped_table import MappedTable
from featcache.format.memory.rows import Flags, Ints, arrow_of
from featcache.readers.plans.runs import RUNS as RUNS
from featcache.readers.plans.runs import chunks, numbers_at, one_run, runs_from, touched
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.readers.tensors.row_groups import Table

RowOrder = Literal["asked", "storage", "dataset"]
"""Whether the user chose a selection's order. If not, it is that of the files, or of the dataset that was cached."""


class Selection:
    """A `Table` of the snapshot's rows whose addresses are in `runs`."""

    def __init__(
        self,
        source: SnapshotReader,
        schema: pa.Schema,
        runs: MappedTable,
        length: int,
        order: RowOrder = "asked",
    ) -> None:
        self.source = source
        self.schema = schema
        self.runs = runs
        self._length = length
        self.order = order
        self._scalars = [name for name in schema.names if not name.startswith("_row:")]

    @staticmethod
    def everything(source: SnapshotReader, schema: pa.Schema, order: RowOrder = "asked") -> Selection:
        if (kept := source.kept) is not None:
            return Selection.of(source, schema, (kept[index] for index in chunks(len(kept))), order)
        return Selection(source, schema, *one_run(0, len(source)), order)

    @staticmethod
    def of(
        source: SnapshotReader, schema: pa.Schema, addresses: Iterable[Ints], order: RowOrder = "asked"
    ) -> Selection:
        """The selection of the rows at some addresses, which come in pieces."""
        return Selection(source, schema, *runs_from(addresses), order)

    def showing(self, names: Sequence[str]) -> Selection:
        """The same rows with other scalars."""
        return Selection(self.source, self.source.scalars(names).schema, self.runs, self._length, self.order)

    def __len__(self) -> int:
        return self._length

    def take(self, index: Ints) -> pa.Table:
        found = numbers_at(self.runs, index)
        columns = self.source.scalars(self._scalars).take(found).columns if self._scalars else []
        return pa.Table.from_arrays(
            columns + [arrow_of(found)] * (len(self.schema) - len(columns)), self.schema.names
        )

    def scan(self) -> Iterator[pa.Table]:
        return map(self.take, chunks(len(self)))

    def groups(self) -> Flags:
        """Which of the snapshot's row groups hold a selected row."""
        return touched(self.runs, len(self), self.source.open_files.bounds)

    def mapped(self) -> None:
        if self._scalars:
            self.source.scalars(self._scalars).mapped(self.groups())


class Picked:
    """A `Table` of the examples of `base` whose indexes are in `runs`."""

    def __init__(self, base: Table, runs: MappedTable, length: int) -> None:
        self.base = base
        self.schema = base.schema
        self.runs = runs
        self._length = length

    def __len__(self) -> int:
        return self._length

    def take(self, index: Ints) -> pa.Table:
        return self.base.take(numbers_at(self.runs, index))

    def scan(self) -> Iterator[pa.Table]:
        return map(self.take, chunks(len(self)))

    def mapped(self) -> None:
        self.base.mapped()


def picked(table: Table, runs: MappedTable, length: int) -> Table:
    """The examples of `table` at some indexes. Picks of picks never pile up."""
    if not isinstance(table, Selection | Picked):
        return Picked(table, runs, length)
    if len(runs) == len(table.runs) == 1:
        through = one_run(int(numbers_at(table.runs, runs.ints("address"))[0]), length)
    else:
        through = runs_from(numbers_at(table.runs, numbers_at(runs, index)) for index in chunks(length))
    if isinstance(table, Picked):
        return Picked(table.base, *through)
    return Selection(table.source, table.schema, *through)
