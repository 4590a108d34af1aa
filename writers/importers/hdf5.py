"""HDF5 files: a row for each group, for each dataset, or for each index that the datasets share."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from featcache.format.errors import SchemaError, brief, import_extra
from featcache.format.tensor import DTYPES
from featcache.writers.importers.inputs import Input
from featcache.writers.importers.interface import (
    VALUE,
    Batch,
    Format,
    Request,
    batched,
    named_row,
    rows_per_batch,
)
from featcache.writers.importers.npy import check_dtype, check_size, native

SUFFIXES = (".h5", ".hdf5", ".hdf")
VARYING_BYTES = 1 << 16
LONG = 1_000
"""Datasets that all have one length of at least this, and are fewer, may well be columns."""


@contextlib.contextmanager
def _opened(source: Input, request: Request) -> Iterator[Any]:
    with source.on_disk() as path, import_extra("h5py", "hdf5").File(path, "r", locking=False) as file:
        if attributes := _attributes(file, source, request):
            plain = {name: np.asarray(value).tolist() for name, value in attributes.items()}
            request.metadata.setdefault("hdf5", json.loads(json.dumps(plain), parse_constant=str))
        yield file


def _members(group: Any, source: Input) -> Iterator[Any]:
    """Groups and datasets. What lies in another file is refused, as the source's checksum would not cover it."""
    h5py = import_extra("h5py", "hdf5")
    for name in group:
        outside = isinstance(group.get(name, getlink=True), h5py.ExternalLink)
        if outside or (isinstance(item := group[name], h5py.Dataset) and (item.is_virtual or item.external)):
            raise SchemaError(
                f"{brief(name)} in {source.location} lies in another file. Import that file, or copy it into this one."
            )
        if isinstance(item, h5py.Group | h5py.Dataset):
            yield item


def _is_dataset(item: Any) -> bool:
    return hasattr(item, "dtype")


def _below(group: Any, source: Input) -> Iterator[Any]:
    for item in _members(group, source):
        yield item
        yield from () if _is_dataset(item) else _below(item, source)


def _attributes(item: Any, source: Input, request: Request) -> dict[str, Any]:
    """Those that are numbers or text. Others, such as references, mean nothing outside the file."""
    found = {}
    for name, value in item.attrs.items():
        array = np.asarray(value)
        if array.dtype.name in DTYPES:
            found[name] = native(array)
        elif all(isinstance(each, str | bytes) for each in array.flat):
            with contextlib.suppress(UnicodeDecodeError):
                found[name] = (np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array).tolist()
        if name not in found:
            request.notes.append(
                f"The attribute {brief(name)} in {source.location} is left out: a cache cannot hold it."
            )
    return found


def _values(dataset: Any, source: Input, request: Request, part: slice | None = None) -> Any:
    """A dataset, or a `part` of its first axis. Text comes as Python strings."""
    h5py, place = import_extra("h5py", "hdf5"), f"{brief(dataset.name)} in {source.location}"
    if dataset.shape is None:
        return None
    index = () if part is None else part
    if h5py.check_string_dtype(dataset.dtype):
        return np.asarray(dataset.asstr("utf-8")[index], object).tolist()
    if dataset.ndim == 1 and (inner := h5py.check_vlen_dtype(dataset.dtype)):
        if part is None:
            raise SchemaError(
                f'{place} holds arrays of many lengths. For a row for each, give format="columns".'
            )
        check_dtype(np.dtype(inner), place, "")
        return [native(row) for row in dataset[part]]
    check_dtype(dataset.dtype, place, "")
    shape = dataset.shape if part is None else (part.stop - part.start, *dataset.shape[1:])
    row = dataset.shape if part is None else dataset.shape[1:]
    check_size(math.prod(row) * dataset.dtype.itemsize, place)
    return (
        np.empty(shape, dataset.dtype.name)
        if request.wanted is None and row
        else native(np.asarray(dataset[index]))
    )


def _row(item: Any, source: Input, request: Request) -> dict[str, Any]:
    """A dataset or a group, with all that is in it under dotted names."""
    fields: dict[str, Any] = {}
    place = f"{brief(item.name)} in {source.location}"
    for part in [item] if _is_dataset(item) else [item, *_below(item, source)]:
        path = part.name.removeprefix(item.name).split("/")[1:]
        found = [(".".join(path) or VALUE, _values(part, source, request))] if _is_dataset(part) else []
        found += [
            (".".join([*path, name]), value) for name, value in _attributes(part, source, request).items()
        ]
        for name, value in found:
            if name in fields:
                raise SchemaError(f"{place} has two datasets or attributes called {brief(name)}. Rename one.")
            fields[name] = value
    return named_row(item.name.lstrip("/"), fields, place)


def _groups(source: Input, request: Request) -> Iterator[dict[str, Any]]:
    """A group that holds only groups is part of their names, as h5py makes one for each slash in a key."""

    def rows(group: Any) -> Iterator[Any]:
        for item in _members(group, source):
            folder = not _is_dataset(item) and len(item) and not any(map(_is_dataset, _members(item, source)))
            if folder and len(item.attrs):
                request.notes.append(f"The attributes of {brief(item.name)} in {source.location} are left out.")
            yield from rows(item) if folder else [item]

    with _opened(source, request) as file:
        lengths = set()
        for item in rows(file):
            lengths.add(len(item) if _is_dataset(item) and item.shape else 0)
            yield _row(item, source, request)
        if len(lengths) == 1 and min(lengths) >= max(LONG, len(file)):
            request.notes.append(
                f"Each dataset of {source.location} is one row, but all have the length {min(lengths):,}. "
                'For a row at each index, give format="columns".'
            )


def datasets(source: Input, request: Request) -> Iterator[dict[str, Any]]:
    """A row for each dataset, however deep, named by its path."""
    with _opened(source, request) as file:
        for item in filter(_is_dataset, _below(file, source)):
            yield _row(item, source, request)


def _read_columns(source: Input, request: Request) -> Iterator[Batch]:
    with _opened(source, request) as file:
        columns = {item.name[1:].replace("/", "."): item for item in _below(file, source) if _is_dataset(item)}
        lengths = {(item.shape or (-1,))[0]: name for name, item in columns.items()}
        if len(lengths) > 1 or -1 in lengths:
            shapes = ", ".join(f"{brief(name)} is {columns[name].shape}" for name in list(lengths.values())[:2])
            raise SchemaError(
                f"The datasets of {source.location} do not share a first axis: {shapes}. "
                'For a row for each dataset or group, give format="hdf5".'
            )
        rows = min(lengths, default=0)
        # The size of rows of varying length is not known before they are read.
        sizes = (
            VARYING_BYTES if item.dtype.hasobject else item.nbytes / max(rows, 1) for item in columns.values()
        )
        step = rows_per_batch(sum(sizes))
        for start in range(0, rows, step):
            if not request.skips(start, some := min(step, rows - start)):
                part = slice(start, start + some)
                yield Batch(
                    start, some, {n: _values(item, source, request, part) for n, item in columns.items()}
                )


GROUPS = Format(SUFFIXES, lambda source, request: batched(_groups(source, request)))
COLUMNS = Format(SUFFIXES, _read_columns)
