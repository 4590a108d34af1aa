"""The records from which a dataset of a known kind makes its items: rows of arrays and tables, or listed files.

A dataset is of a known kind only if it reads its items with the library's own methods.
"""

from __future__ import annotations

import contextlib
import dis
import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.memory.arrays import is_array
from featcache.format.memory.rows import Buffer, Ints, bounds_of, places_of
from featcache.format.scalars import is_list
from featcache.writers.identity.as_json import is_a
from featcache.writers.sources.opened_files import any_unmarked, watching_opens
from featcache.writers.sources.views import Views

READING = ("__getitem__", "__getitems__", "_getitem")
FOLDER_CODE = ("loader", "transform", "target_transform")
MOST_SIZED_DEPTH = 4
MOST_SIZED_MEMBERS = 64


@dataclass(frozen=True, slots=True)
class Files:
    """A column of paths, each of which is a file."""

    paths: Sequence[Any]

    def __getitem__(self, index: int) -> Any:
        return self.paths[index]


@dataclass(frozen=True, slots=True)
class Records:
    """Item `indexes[i]` of a dataset is made from row `rows[i]` of the `columns`, by `code`."""

    columns: Mapping[Any, Any]
    """Tensors, arrays, Arrow columns, `Files` or lists. A single column with the name None is the item itself."""
    rows: Ints
    indexes: Ints
    code: list[Any] = field(default_factory=list)
    """Transforms and settings."""
    whole: bool = True
    """Whether an item is made of its record alone. A transform of a table's text may open files by their names."""

    def record(self, row: int) -> Any:
        values = {name: column[row] for name, column in self.columns.items()}
        values = {
            name: value.as_py() if isinstance(value, pa.Scalar) else value for name, value in values.items()
        }
        return values.get(None, values)


class RecordDataset:
    """Some `Records` as a dataset, of which nothing is decoded or transformed."""

    def __init__(self, parts: list[Records], seeds: Buffer | None = None) -> None:
        self.parts = parts
        self.seeds = seeds
        """For views, the bytes with which each item is seeded."""
        self._part = np.empty(sum(len(part.rows) for part in parts), np.int64)
        self._row = np.empty_like(self._part)
        for number, part in enumerate(parts):
            self._part[part.indexes] = number
            self._row[part.indexes] = part.rows

    def __len__(self) -> int:
        return len(self._part)

    def __getitem__(self, index: int) -> Any:
        return self.parts[self._part[index]].record(int(self._row[index]))


def records_of(dataset: Any) -> RecordDataset | None:
    """None unless the dataset, and each that it wraps, is of a known kind."""
    rows = everything = np.arange(len(dataset))
    seeds = None
    if isinstance(dataset, Views):
        rows = dataset.items
        seeds = dataset.seeds
        dataset = dataset.dataset
    parts = list(_parts(dataset, rows, everything))
    return None if any(part is None for part in parts) else RecordDataset(list(filter(None, parts)), seeds)


def records_of_columns(columns: Mapping[str, Any], rows: Ints) -> RecordDataset:
    return RecordDataset([Records(columns, rows, np.arange(len(rows)))])


def opens_other_files(dataset: Any, records: RecordDataset) -> bool:
    """Whether a loader or transform reads a file that an item's record does not name. Each part's first is tried."""
    for part in records.parts:
        if any(map(_runs_users_code, part.code)):
            # An item that cannot be read is reported by whoever needs it.
            with watching_opens() as opened, contextlib.suppress(Exception):
                dataset[int(part.indexes[0])]
            if any_unmarked(opened, _paths_in(part.record(int(part.rows[0])))):
                return True
    return False


def _runs_users_code(code: Any) -> bool:
    """For an entry of `Records.code`: the attributes of a folder, or the format of a Hugging Face dataset."""
    return isinstance(code, dict) and ("loader" in code or code.get("type") == "custom")


def _paths_in(record: Any) -> Iterator[str]:
    if isinstance(record, dict | list):
        for value in record.values() if isinstance(record, dict) else record:
            yield from _paths_in(value)
    elif isinstance(record, str | os.PathLike) and os.path.isfile(record):
        yield os.path.realpath(record)


def only_fields(records: RecordDataset, names: Sequence[str]) -> RecordDataset | None:
    """These columns of Hugging Face tables. None if a part is no such table, or lacks one of them."""
    if not all(isinstance(part.columns.get(name), pa.ChunkedArray) for part in records.parts for name in names):
        return None
    return RecordDataset(
        [replace(p, columns={name: p.columns[name] for name in names}, code=[]) for p in records.parts]
    )


def _parts(dataset: Any, rows: Ints, indexes: Ints) -> Iterator[Records | None]:
    if type(dataset) in (list, tuple, range, np.ndarray, np.memmap) or _is_own(dataset, "torch", "Tensor"):
        yield Records({None: dataset}, rows, indexes)
    elif _is_own(dataset, "torch.utils.data", "TensorDataset"):
        yield Records(dict(enumerate(dataset.tensors)), rows, indexes)
    elif _is_own(dataset, "torch.utils.data", "Subset"):
        inner = np.asarray(dataset.indices, np.int64)[rows]
        length = len(dataset.dataset) if hasattr(dataset.dataset, "__len__") else 0
        if ((-length <= inner) & (inner < length)).all():
            yield from _parts(dataset.dataset, inner % length, indexes)
        else:
            yield None
    elif _is_own(dataset, "torch.utils.data", "ConcatDataset"):
        starts = bounds_of(np.diff(dataset.cumulative_sizes, prepend=0))
        for number, at in places_of(np.searchsorted(starts, rows, "right") - 1):
            yield from _parts(dataset.datasets[number], rows[at] - starts[number], indexes[at])
    elif _is_own(dataset, "datasets", "Dataset") and hasattr(dataset, "_indices"):
        table = dataset.data.table
        if dataset._indices is not None:
            rows = dataset._indices.column(0).to_numpy().astype(np.int64)[rows]
        code = [dataset.format, repr(dataset.features)]
        whole = dataset.format["type"] != "custom" or any(map(_holds_files, table.schema.types))
        yield Records(dict(zip(table.column_names, table.columns, strict=True)), rows, indexes, code, whole)
    elif _is_folder(dataset):
        paths = [sample[0] for sample in dataset.samples]
        targets = [sample[1] for sample in dataset.samples]
        used = {*FOLDER_CODE, *type(dataset).__getitem__.__code__.co_names} - {"samples"}
        code = [{name: value for name, value in sorted(vars(dataset).items()) if name in used}, type(dataset)]
        yield Records({0: Files(paths), 1: targets}, rows, indexes, code)
    else:
        yield None


def _is_own(dataset: Any, module: str, name: str) -> bool:
    """Whether the dataset is of a library's class, or of a subclass that reads its items in the same way."""
    if not is_a(dataset, module, name):
        return False
    known = getattr(sys.modules[module], name)
    return all(getattr(type(dataset), method, None) is getattr(known, method, None) for method in READING)


def _holds_files(kind: pa.DataType) -> bool:
    """Whether this is the type of a Hugging Face column of images, sounds or other files."""
    if is_list(kind):
        return _holds_files(kind.value_type)
    return bool(pa.types.is_struct(kind)) and {field.name for field in kind} == {"bytes", "path"}


def _uses_only_attributes(kind: Any) -> bool:
    """Whether `__getitem__` reads `samples`, and calls no method or function that could open a file by itself."""
    code = getattr(getattr(kind, "__getitem__", None), "__code__", None)
    if code is None or "samples" not in code.co_names or code.co_freevars:
        return False
    outside = {
        step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "IMPORT_NAME")
    }
    return outside <= {"float", "int", "len", "str"} and not any(hasattr(kind, name) for name in code.co_names)


def _is_folder(dataset: Any) -> bool:
    """Like torchvision's `DatasetFolder`: `loader` opens the files in `samples`, and no subclass does otherwise."""
    samples = vars(dataset).get("samples") if hasattr(dataset, "__dict__") else None
    if not (
        isinstance(samples, list)
        and len(samples) == len(dataset)
        and callable(getattr(dataset, "loader", None))
    ):
        return False
    if is_a(dataset, "torchvision.datasets", "DatasetFolder"):
        own = _is_own(dataset, "torchvision.datasets", "DatasetFolder")
    else:
        ours = [kind for kind in type(dataset).__mro__ if not kind.__module__.startswith("torch")]
        readers = [vars(kind)[method] for kind in ours for method in READING if method in vars(kind)]
        own = len(readers) == 1 and _uses_only_attributes(type(dataset))
    return own and set(map(type, samples)) <= {tuple, list} and set(map(len, samples)) == {2}


def item_sizes(records: RecordDataset, indexes: Ints) -> list[int]:
    """The sizes of some items in characters, tokens or bytes, for which no item is decoded."""
    sizes = dict.fromkeys(indexes.tolist(), 0)
    for part in records.parts:
        for at in np.flatnonzero(np.isin(part.indexes, indexes)):
            row = int(part.rows[at])
            sizes[int(part.indexes[at])] = sum(_size_at(column, row) for column in part.columns.values())
    return list(sizes.values())


def _size_at(column: Any, row: int) -> int:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return int(column.slice(row, 1).nbytes)
    if isinstance(column, Files):
        try:
            return os.path.getsize(column[row])
        except OSError:
            return 0
    return _size(column[row], 0)


def _size(value: Any, depth: int) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if is_array(value):
        return math.prod(value.shape)
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return 1
    if depth == MOST_SIZED_DEPTH or len(value) > MOST_SIZED_MEMBERS:
        return len(value)
    return sum(_size(each, depth + 1) for each in value)
