"""Parallel arrays in an HDF5, NumPy, safetensors or torch file: a row for each index of their first axis."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np

from featcache.format.errors import SchemaError, brief, import_extra
from featcache.format.memory.rows import Flags
from featcache.writers.importers import hdf5, npy, tensor_files
from featcache.writers.importers.interface import (
    VALUE,
    Format,
    Parallel,
    Request,
    SourceBatch,
    rows_per_batch,
    weight,
)
from featcache.writers.tables.inputs import Input

_Columns = dict[str, Parallel]


def _read(source: Input, request: Request) -> Iterator[SourceBatch]:
    with contextlib.ExitStack() as stack:
        columns, constants = _opened(source, request, stack)
        if len({column.rows for column in columns.values()}) != 1:
            raise _unlike(source, columns)
        written = _written(source, request, columns)
        step = rows_per_batch(sum(column.row_bytes for column in columns.values()))
        done = 0
        for first, last in (
            np.flatnonzero(np.diff(written, prepend=False, append=False)).reshape(-1, 2).tolist()
        ):
            for start in range(first, last, step):
                rows = min(step, last - start)
                if not request.skips(done, rows):
                    fields = {name: [value] * rows for name, value in constants.items()}
                    for name, column in columns.items():
                        fields |= column.read(name, start, rows)
                    yield SourceBatch(done, rows, fields)
                done += rows


def _opened(source: Input, request: Request, stack: contextlib.ExitStack) -> tuple[_Columns, dict[str, Any]]:
    """The file's arrays, and its single values, which every row gets."""
    file = stack.enter_context(source.open())
    match tensor_files.kind_of(source, file):
        case ".h5":
            entries = hdf5.parallel_datasets(stack.enter_context(hdf5.opened(source, request)), source, request)
        case ".npz":
            entries = _npz_arrays(stack.enter_context(zipfile.ZipFile(file)), source, request)
        case ".safetensors":
            entries = _safetensors_arrays(file, source, request)
        case ".npy":
            raise SchemaError(f'{source.location} holds one array. Import it with format="array".')
        case _:
            saved = tensor_files.load_mapped(stack.enter_context(source.on_disk()), source.location)
            entries = _torch_entries(saved, (), source, request)
    found = {name: entry for name, entry in entries if not request.options.drops(name)}
    columns = {name: entry for name, entry in found.items() if isinstance(entry, Parallel)}
    return columns, {name: entry for name, entry in found.items() if name not in columns}


def _unlike(source: Input, columns: _Columns) -> SchemaError:
    examples = {column.rows: name for name, column in columns.items()}
    lengths = ", ".join(f"{brief(name)} has the length {rows:,}" for rows, name in list(examples.items())[:2])
    return SchemaError(
        f"The arrays of {source.location} do not share a first axis: {lengths or 'it has none'}. To leave one out, "
        'give rename={name: None}. For a row for each entry, give format="dict"; for each file, format="tensors".'
    )


def _written(source: Input, request: Request, columns: _Columns) -> Flags:
    """The rows that every column has. If some are left out, the request is told which."""
    written = np.ones(next(iter(columns.values())).rows, bool)
    for column in columns.values():
        if column.written is not None:
            written &= column.written
    if not written.all():
        request.written[source.location] = written
    return written


def _npz_arrays(archive: zipfile.ZipFile, source: Input, request: Request) -> Iterator[tuple[str, Any]]:
    for name, entry in npy.npz_members(archive, source.location):
        if request.options.drops(name):
            continue
        place = f"Column {brief(name)} of {source.location}"
        member = archive.open(entry)
        shape, fortran, dtype = npy.read_header(member, entry.file_size, place)
        npy.check_dtype(dtype, place, "USM" if shape else "US")
        if shape and not fortran:
            yield name, _stored(npy.row_reader(member, place, shape, dtype, request), shape, dtype, place)
        else:
            # A member can be read only forwards, and a row in Fortran's order lies all over it.
            member.seek(0)
            whole = npy.read_npy(member, entry.file_size, place)
            yield name, _held(whole) if shape else whole


def _safetensors_arrays(file: IO[bytes], source: Input, request: Request) -> Iterator[tuple[str, Any]]:
    metadata, tensors = tensor_files.safetensors_header(file, source)
    if metadata:
        request.metadata.setdefault("safetensors", metadata)
    for name, (offset, shape, dtype) in tensors.items():
        file.seek(offset)
        place = f"Column {brief(name)} of {source.location}"
        if shape:
            yield name, _stored(npy.row_reader(file, place, shape, dtype, request), shape, dtype, place)
        else:
            yield name, npy.fill(file, np.empty((), dtype))


def _stored(read: npy.RowReader, shape: tuple[int, ...], dtype: np.dtype[Any], place: str) -> Parallel:
    return Parallel(
        shape[0],
        math.prod(shape[1:]) * dtype.itemsize,
        lambda name, start, rows: {name: npy.as_field(read(start, rows), place)},
    )


def _held(values: Any) -> Parallel:
    """An array, or a list of plain values."""
    row_bytes = weight(values) / max(len(values), 1)
    return Parallel(len(values), row_bytes, lambda name, start, rows: {name: values[start : start + rows]})


def _torch_entries(
    saved: Any, path: tuple[Any, ...], source: Input, request: Request
) -> Iterator[tuple[str, Any]]:
    """A list has an item for each row. A dict has columns, and so has a tuple of tensors that is the whole file."""
    name = ".".join(map(str, path)) or VALUE
    torch = import_extra("torch", "torch")
    if path and request.options.drops(name):
        return
    if path and isinstance(saved, Mapping) and tensor_files.is_plain(saved):
        described = json.loads(json.dumps(saved, default=repr), parse_constant=str)
        if request.metadata.setdefault(name, described) != described:
            request.notes.append(
                f"The files differ in {brief(name)}. The cache's metadata has that of the first."
            )
    elif isinstance(saved, Mapping):
        for step, item in saved.items():
            yield from _torch_entries(item, (*path, step), source, request)
    elif isinstance(saved, tuple) and not path:
        for step, item in enumerate(saved):
            yield from _torch_entries(item, (VALUE, step), source, request)
    elif isinstance(saved, list | tuple):
        row_bytes = weight(saved) / max(len(saved), 1)
        yield name, Parallel(len(saved), row_bytes, functools.partial(_items, saved, source.location))
    elif isinstance(saved, torch.Tensor) and saved.ndim:
        array = tensor_files.as_array(saved, f"Column {brief(name)} of {source.location}")
        npy.check_size(array[:1].nbytes, f"A row of {brief(name)} in {source.location}")
        yield name, _held(array)
    else:
        yield from tensor_files.flattened({name: saved}, source.location).items()


def _items(items: Any, place: str, name: str, start: int, rows: int) -> dict[str, Any]:
    """The dicts of a list that is the whole file keep their own names."""
    found = [
        tensor_files.flattened(item if name == VALUE else {name: item}, place)
        for item in items[start : start + rows]
    ]
    return {field: [row.get(field) for row in found] for field in {f: None for row in found for f in row}}


COLUMNS = Format(tensor_files.DICT.suffixes, _read)
