"""The examples of the simplest plan: runs of a snapshot's rows, with nothing copied."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from featcache.format.memory.mapped_table import CHUNK_ROWS, MappedTable
from featcache.format.memory.rows import Flags, Ints
from featcache.readers.snapshot.reader import SnapshotReader

RUNS = pa.schema([("position", pa.int64()), ("address", pa.int64())])


class Selection:
    """A `Table`. Run i starts at `position[i]` of the plan and `address[i]` of the snapshot."""

    def __init__(self, source: SnapshotReader, schema: pa.Schema, runs: MappedTable, length: int) -> None:
        self.source, self.schema, self.runs, self._length = source, schema, runs, length
        self._scalars = [name for name in schema.names if not name.startswith("_row:")]

    @staticmethod
    def everything(source: SnapshotReader, schema: pa.Schema) -> Selection:
        if source.kept is not None:
            pieces = (source.kept[at : at + CHUNK_ROWS] for at in range(0, len(source), CHUNK_ROWS))
            return Selection.of(source, schema, pieces)
        runs = MappedTable.of(RUNS, [pa.table([[0], [0]], schema=RUNS)] if len(source) else [])
        return Selection(source, schema, runs, len(source))

    @staticmethod
    def of(source: SnapshotReader, schema: pa.Schema, addresses: Iterable[Ints]) -> Selection:
        """From addresses, in pieces."""
        length, last = 0, -2

        def runs() -> Iterator[pa.Table]:
            nonlocal length, last
            for piece in filter(len, addresses):
                starts = np.flatnonzero(np.diff(piece, prepend=last) != 1)
                yield pa.table([starts + length, piece[starts]], schema=RUNS)
                length, last = length + len(piece), int(piece[-1])

        found = MappedTable.of(RUNS, runs())
        return Selection(source, schema, found, length)

    def showing(self, names: Sequence[str]) -> Selection:
        """The same rows with other scalars."""
        return Selection(self.source, self.source.scalars(names).schema, self.runs, self._length)

    def __len__(self) -> int:
        return self._length

    def take(self, index: Ints) -> pa.Table:
        positions, addresses = self.runs.ints("position"), self.runs.ints("address")
        run = 0 if len(positions) == 1 else np.searchsorted(positions, index, "right") - 1
        found = index + (addresses[run] - positions[run])
        columns = self.source.scalars(self._scalars).take(found).columns if self._scalars else []
        return pa.Table.from_arrays(columns + [found] * (len(self.schema) - len(columns)), self.schema.names)

    def scan(self) -> Iterator[pa.Table]:
        return (
            self.take(np.arange(at, min(at + CHUNK_ROWS, len(self)))) for at in range(0, len(self), CHUNK_ROWS)
        )

    def groups(self) -> Flags:
        """Which of the snapshot's row groups hold a selected row."""
        bounds, starts = self.source.open_files.bounds, self.runs.ints("address")
        stops = starts + np.diff(self.runs.ints("position"), append=len(self))
        begun = np.bincount(np.searchsorted(bounds, starts, "right") - 1, minlength=len(bounds))
        ended = np.bincount(np.searchsorted(bounds, stops), minlength=len(bounds))
        return np.cumsum(begun - ended)[:-1] > 0

    def mapped(self) -> None:
        if self._scalars:
            self.source.scalars(self._scalars).mapped(self.groups())
