"""A plan as a Ray datasource. Nothing that a task is sent points to the driver's own disk."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from ray.data import Datasource, ReadTask
from ray.data.block import BlockMetadata
from ray.data.extensions import ArrowTensorArray, ArrowVariableShapedTensorArray

from featcache.format.manifests.plan_file import FetchSpec
from featcache.format.memory.mapped_table import CHUNK_ROWS, MappedTable
from featcache.format.memory.rows import Array
from featcache.format.tensor import DTYPES, EXTENDED_DTYPES
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.plans.selection import RUNS, Selection
from featcache.readers.snapshot.entries import example_entries
from featcache.readers.snapshot.gather import LocatedFetch
from featcache.readers.snapshot.packing import padded
from featcache.readers.snapshot.reader import SnapshotReader

BLOCK_BYTES = 64 << 20


class PlanSource(Datasource):
    def __init__(self, examples: PlanExamples) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        table, self._length, self._row_bytes = examples.table, len(examples), examples.row_bytes()
        self._shared = ray.put(
            (examples.header, [(source.header, source.files) for source in examples.sources])
        )
        self._selected = isinstance(table, Selection)
        rows = table.runs if isinstance(table, Selection) else table.mapped()
        assert isinstance(rows, MappedTable)
        self._rows = rows.table

    def get_name(self) -> str:
        return "Featcache"

    def estimate_inmemory_data_size(self) -> int:
        return self._length * self._row_bytes

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ReadTask]:
        parts = max(1, min(parallelism, self._length))
        step = min(CHUNK_ROWS, max(1, BLOCK_BYTES // self._row_bytes))
        starts = self._rows["position"].to_numpy() if self._selected else None
        tasks = []
        for start, stop in pairwise(self._length * part // parts for part in range(parts + 1)):
            first, last = (
                (start, stop) if starts is None else np.searchsorted(starts, [start + 1, stop]) - [1, 0]
            )
            rows, positions = self._rows[max(0, first) : last], range(start, stop, step)
            read = functools.partial(_blocks, self._shared, rows, self._selected, positions)
            size = BlockMetadata(
                num_rows=stop - start, size_bytes=(stop - start) * self._row_bytes, exec_stats=None
            )
            tasks.append(ReadTask(read, size, per_task_row_limit=per_task_row_limit))
        return tasks if self._length else []


def _blocks(shared: Any, rows: pa.Table, selected: bool, starts: range) -> Iterator[pa.Table]:
    """`rows` are this task's examples, or if `selected` the runs of a snapshot that hold them."""
    plan_header, caches = ray.get(shared)
    sources = [SnapshotReader(header, files) for header, files in caches]
    selection = (
        Selection(sources[0], plan_header.stored, MappedTable.of(RUNS, [rows]), starts.stop)
        if selected
        else None
    )
    for start in starts:
        positions = np.arange(start, min(start + starts.step, starts.stop))
        table = rows.take(positions - starts.start) if selection is None else selection.take(positions)
        columns = {name: table[name] for name in plan_header.scalars.names}
        for name, spec in plan_header.fetches.items():
            columns |= _tensors(name, spec, sources, table)
        yield pa.table(columns | {"_position": positions})


def _tensors(name: str, spec: FetchSpec, sources: list[SnapshotReader], table: pa.Table) -> dict[str, pa.Array]:
    gathered, part = LocatedFetch(name, spec, sources, table, "once"), spec.parts[0]
    dtype = DTYPES["float32" if spec.dtype in EXTENDED_DTYPES else spec.dtype]
    axes = len(sources[part.source].header.schema.tensors[part.column].shape)
    if axes and not spec.ragged:
        return {
            name: ArrowTensorArray.from_numpy(gathered.padded(0, len(table), 1, None).astype(dtype, copy=False))
        }
    found, stacked = example_entries(gathered, 0, len(table)), spec.listed and not spec.concat
    values = found.pop(name)
    if not axes and not stacked:
        return {
            name: pa.array(
                [v if v is None else v.astype(dtype)[()] for v in values], pa.from_numpy_dtype(dtype)
            )
        }

    def array(value: Any) -> Array:
        if not stacked:
            return np.empty((0,) * axes, dtype) if value is None else value.astype(dtype, copy=False)
        shapes = [(0,) * axes, *(item.shape for item in value or () if item is not None)]
        return padded(value or [], np.max(shapes, axis=0).tolist(), dtype, spec.pad)

    if stacked:
        found[f"{name}_lengths"] = [
            [0 if v is None else len(v) if axes else 1 for v in items or ()] for items in values
        ]
    lengths = {column: pa.array(sizes, pa.list_(pa.int64())) for column, sizes in found.items()}
    return {name: ArrowVariableShapedTensorArray.from_numpy(list(map(array, values)))} | lengths
