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
from featcache.format.memory.mapped_table import CHUNK_ROWS
from featcache.format.memory.rows import Array
from featcache.format.tensor import DTYPES, EXTENDED_DTYPES
from featcache.readers.plans.detached import Detached
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.snapshot.gather import LocatedFetch
from featcache.readers.snapshot.located import example_entries
from featcache.readers.snapshot.packing import padded
from featcache.readers.snapshot.reader import SnapshotReader

BLOCK_BYTES = 64 << 20


class PlanSource(Datasource):
    def __init__(self, examples: PlanExamples) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._length = len(examples)
        self._row_bytes = examples.row_bytes()
        self._shared = ray.put(
            (examples.header, [(source.header, source.files) for source in examples.sources])
        )
        self._examples = examples

    def get_name(self) -> str:
        return "Featcache"

    def estimate_inmemory_data_size(self) -> int:
        return self._length * self._row_bytes

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ReadTask]:
        if not self._length:
            return []
        parts = max(1, min(parallelism, self._length))
        step = min(CHUNK_ROWS, max(1, BLOCK_BYTES // self._row_bytes))
        tasks = []
        for start, stop in pairwise(self._length * part // parts for part in range(parts + 1)):
            rows = Detached.of(self._examples, start, stop)
            read = functools.partial(_blocks, self._shared, rows, range(start, stop, step))
            size = BlockMetadata(
                num_rows=stop - start, size_bytes=(stop - start) * self._row_bytes, exec_stats=None
            )
            tasks.append(ReadTask(read, size, per_task_row_limit=per_task_row_limit))
        return tasks


def _blocks(shared: Any, rows: Detached, starts: range) -> Iterator[pa.Table]:
    plan_header, caches = ray.get(shared)
    sources = [SnapshotReader(header, files) for header, files in caches]
    examples = rows.attached(plan_header, sources)
    for start in starts:
        indices = np.arange(start, min(start + starts.step, starts.stop))
        table = examples.take(indices - rows.first)
        columns = {name: table[name] for name in plan_header.scalars.names}
        for name, spec in plan_header.fetches.items():
            columns |= _tensors(name, spec, sources, table)
        yield pa.table(columns | {"_position": indices})


def _tensors(name: str, spec: FetchSpec, sources: list[SnapshotReader], table: pa.Table) -> dict[str, pa.Array]:
    gathered = LocatedFetch(name, spec, sources, table, "once")
    part = spec.parts[0]
    dtype = DTYPES["float32" if spec.dtype in EXTENDED_DTYPES else spec.dtype]
    axes = len(sources[part.source].header.schema.tensors[part.column].shape)
    if spec.single:
        axes -= 1
    if axes and not spec.ragged:
        values = gathered.padded(0, len(table), 1, None)
        return {name: ArrowTensorArray.from_numpy(values.astype(dtype, copy=False))}
    found = example_entries(gathered, 0, len(table))
    stacked = spec.listed and not spec.concat
    columns = {name: _column(found[name], axes, dtype, spec.pad, stacked)}
    if spec.edge:
        columns[f"{name}_valid"] = _column(found[f"{name}_valid"], 1, np.dtype(bool), False, stacked)
    if stacked:
        found[f"{name}_lengths"] = [
            [0 if v is None else len(v) if axes else 1 for v in items or ()] for items in found[name]
        ]
    if spec.listed:
        columns[f"{name}_lengths"] = pa.array(found[f"{name}_lengths"], pa.list_(pa.int64()))
    return columns


def _column(values: list[Any], axes: int, dtype: np.dtype[Any], pad: Any, stacked: bool) -> pa.Array:
    """Arrays of any shape as a Ray column.

    With `stacked`, each value is a list of arrays, which are padded into one.
    """
    if not axes and not stacked:
        return pa.array([v if v is None else v.astype(dtype)[()] for v in values], pa.from_numpy_dtype(dtype))

    def array(value: Any) -> Array:
        if not stacked:
            return np.empty((0,) * axes, dtype) if value is None else value.astype(dtype, copy=False)
        shapes = [(0,) * axes, *(item.shape for item in value or () if item is not None)]
        return padded(value or [], np.max(shapes, axis=0).tolist(), dtype, pad)

    return ArrowVariableShapedTensorArray.from_numpy(list(map(array, values)))
