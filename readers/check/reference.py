"""A second way to read examples, for `plan.check` to compare with: whole values through pyarrow's decoder.

It is slow and plain on purpose, and shares no offsets, maps or gathering with the reader that it checks.
"""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from featcache.format.manifests.plan_file import FetchSpec, reference_columns
from featcache.format.memory.rows import Array
from featcache.format.parquet.damage import as_corrupt_error
from featcache.format.parquet.file_reader import REPAIR
from featcache.format.storage.store import StoredFile
from featcache.format.tensor import BLOCK_VALUES, DTYPES, SCALE_BYTES, Tensor, line_bytes, named_axes
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.plans.selection import Selection
from featcache.readers.snapshot.reader import SnapshotReader

Reference = tuple[int | None, int | None, int | None]
"""A row, and the start and stop of a span."""


def reference_examples(examples: PlanExamples, indices: Sequence[int]) -> list[dict[str, Any]]:
    """These examples in the form of `plan[i]`. It decodes each row group that they touch, one at a time."""
    table = examples.table.take(np.array(indices, np.int64))
    columns = _scalars(examples, table, indices)
    for name, fetch in examples.header.fetches.items():
        stored = zip(*(table[column].to_pylist() for column in reference_columns(name, fetch)), strict=True)
        columns |= _fetched(examples.sources, name, fetch, [_references(fetch, *row) for row in stored])
    return [{name: values[at] for name, values in columns.items()} for at in range(len(indices))]


def _scalars(examples: PlanExamples, table: pa.Table, indices: Sequence[int]) -> dict[str, list[Any]]:
    """The examples' scalars: from the data files for a snapshot's plan, and from the plan for a query's results."""
    fields = examples.header.scalars
    if not isinstance(examples.table, Selection) or not fields.names:
        return {name: table[name].to_pylist() for name in fields.names}
    starts = examples.table.runs.ints("position")
    firsts = examples.table.runs.ints("address")
    runs = [bisect.bisect_right(starts, index) - 1 for index in indices]
    addresses = [int(firsts[run] + index - starts[run]) for run, index in zip(runs, indices, strict=True)]
    rows = _rows(examples.table.source, fields.names, addresses)
    return {f.name: [rows[at][f.name].cast(f.type)[0].as_py() for at in addresses] for f in fields}


def _references(fetch: FetchSpec, row: Any, start: Any = None, stop: Any = None) -> list[Reference] | None:
    if not fetch.listed:
        return [(row, start, stop)]
    return None if row is None else list(itertools.zip_longest(row, start or (), stop or ()))


def _fetched(
    sources: Sequence[SnapshotReader], name: str, fetch: FetchSpec, wanted: list[list[Reference] | None]
) -> dict[str, list[Any]]:
    rows = {row for references in wanted for row, _, _ in references or () if row is not None}
    values: dict[int | None, Array | None] = {None: None}
    strides = {}
    first = 0
    for part in fetch.parts:
        source = sources[part.source]
        tensor = source.header.schema.tensors[part.column]
        own = [row - first for row in rows if first <= row < first + source.files.rows]
        for address, stored in _rows(source, [part.column, *named_axes(tensor)], own).items():
            values[first + address] = _value(stored, part.column, tensor)
            strides[first + address] = part.stride
        first += source.files.rows

    def cut(row: int | None, start: int | None, stop: int | None) -> tuple[Array | None, Array | None]:
        """The value, and which of its steps lie in its row."""
        if row is None or (value := values[row]) is None:
            return None, None
        value = value.astype(DTYPES[fetch.dtype])
        if not value.ndim:
            return value, None
        steps = np.arange(start or 0, len(value) if stop is None else stop, strides[row])
        inside = (steps >= 0) & (steps < len(value))
        if fetch.edge == "pad":
            taken = np.full((len(steps), *value.shape[1:]), fetch.pad, value.dtype)
            taken[inside] = value[steps[inside]]
        else:
            taken = value[steps.clip(0, len(value) - 1)]
        return taken[0, ...] if fetch.single else taken, inside

    pairs = [None if references is None else [cut(*each) for each in references] for references in wanted]
    found, valid = ([None if items is None else [p[at] for p in items] for items in pairs] for at in range(2))
    columns = {name: _shaped(found, fetch, DTYPES[fetch.dtype])}
    if fetch.edge:
        columns[f"{name}_valid"] = _shaped(valid, fetch, np.dtype(bool))
    if fetch.concat:
        lengths = [[0 if item is None else len(item) for item in items or ()] for items in found]
        columns[f"{name}_lengths"] = [np.array(each, np.int64) for each in lengths]
    return columns


def _shaped(found: list[Any], fetch: FetchSpec, dtype: np.dtype[Any]) -> list[Any]:
    """Each example's list of items in the form that the fetch gives: one item, the list, or one joined tensor."""
    if not fetch.listed:
        return [items[0] for items in found]
    return [_joined(items, dtype) for items in found] if fetch.concat else found


def _joined(items: list[Array | None] | None, dtype: np.dtype[Any]) -> Array | None:
    if items is None:
        return None
    present = [item for item in items if item is not None]
    return np.concatenate(present) if present else np.empty(0, dtype)


def _value(row: pa.Table, name: str, tensor: Tensor) -> Array | None:
    cell = row[name][0]
    dtype = DTYPES[tensor.dtype]
    if not cell.is_valid:
        return None
    shape = [axis if isinstance(axis, int) else row[axis][0].as_py() for axis in tensor.shape]
    if tensor.encoding == "list":
        return np.asarray(cell.values.to_numpy(), dtype).reshape(shape)
    data = cell.as_py()
    if tensor.encoding == "int8":
        return _from_int8(data, shape, dtype)
    if tensor.encoding == "zstd" and data:
        data = zstandard.ZstdDecompressor().stream_reader(data).read(int(np.prod(shape)) * dtype.itemsize)
    return np.frombuffer(data, dtype).reshape(shape)


def _from_int8(data: bytes, shape: list[int], dtype: np.dtype[Any]) -> Array:
    lines = np.prod(shape[:-1], dtype=int)
    at = np.arange(shape[-1])
    stored = np.frombuffer(data, np.uint8).reshape(lines, line_bytes(shape[-1]))
    blocks = at // BLOCK_VALUES * (SCALE_BYTES + BLOCK_VALUES)
    scales = (stored[:, blocks] | stored[:, blocks + 1].astype(np.uint32) << 8) << 16
    levels = stored[:, blocks + SCALE_BYTES + at % BLOCK_VALUES].view(np.int8)
    return np.asarray(levels * scales.view(np.float32), dtype).reshape(shape)


def _rows(source: SnapshotReader, names: Sequence[str], addresses: Iterable[int]) -> dict[int, pa.Table]:
    """Some columns of each of these rows, as a table of its own."""
    store = source.header.store
    by_file = defaultdict(list)
    found: dict[int, pa.Table] = {}
    for address in sorted(set(addresses)):
        by_file[bisect.bisect_right(source.files.starts, address) - 1].append(address)
    for number, wanted in by_file.items():
        file = source.files[number]
        first = int(source.files.starts[number])
        with as_corrupt_error(store, file.path, REPAIR):
            parquet = pq.ParquetFile(StoredFile(store, file.path, file.size), pre_buffer=False)
            # By index, since pyarrow takes a dot in a name for a path into a struct.
            leaves = [at for at, path in enumerate(parquet.reader.column_paths) if path[0] in names]
            for group in range(parquet.num_row_groups):
                stop = first + parquet.metadata.row_group(group).num_rows
                if inside := wanted[bisect.bisect_left(wanted, first) : bisect.bisect_left(wanted, stop)]:
                    table = parquet.reader.read_row_group(group, leaves, use_threads=False)
                    found |= {address: table.take([address - first]) for address in inside}
                first = stop
    return found
