"""A stretch of a plan's examples in a form that another machine can use: it holds no snapshot and no scratch file."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from featcache.format.manifests.plan_file import STEPS, PlanHeader, Stage
from featcache.format.memory.mapped_table import MappedTable
from featcache.format.memory.rows import ints_of
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.plans.selection import Selection
from featcache.readers.plans.steps import Steps
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.readers.tensors.row_groups import Table


@dataclass(frozen=True, slots=True)
class Detached:
    """`rows` are examples, runs of a snapshot's rows, or rows that stand for steps, as `kind` says."""

    kind: type
    rows: pa.Table
    first: int
    """The plan's index at which the table that `attached` gives starts."""
    stop: int

    @staticmethod
    def of(examples: PlanExamples, start: int, stop: int) -> Detached:
        table = examples.table
        if isinstance(table, Selection | Steps):
            starts = table.runs.ints("position") if isinstance(table, Selection) else table.bounds
            rows = np.arange(np.searchsorted(starts, start, "right") - 1, np.searchsorted(starts, stop))
            if isinstance(table, Selection):
                return Detached(Selection, table.runs.take(rows), 0, stop)
            return Detached(Steps, table.rows.take(rows), int(starts[rows[0]]), stop)
        return Detached(MappedTable, table.take(np.arange(start, stop)), start, stop)

    def attached(self, header: PlanHeader, sources: list[SnapshotReader]) -> Table:
        rows = MappedTable.of(self.rows.schema, [self.rows])
        if self.kind is Selection:
            return Selection(sources[0], header.stored, rows, self.stop)
        if self.kind is Steps:
            stage = Stage(None, int(ints_of(self.rows[STEPS]).sum()), "")
            return Steps(replace(header, stages=[stage]), sources, rows)
        return rows
