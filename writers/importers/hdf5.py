"""HDF5 files: a row for each file, group or dataset, or the datasets as parallel arrays."""

from __future__ import annotations

import contextlib
import functools
import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from featcache.format.errors import SchemaError, brief, import_extra
from featcache.format.memory.rows import Flags
from featcache.format.tensor import DTYPES
from featcache.writers.importers.interface import (
    GO_ON,
    VALUE,
    Format,
    Parallel,
    ReadOptions,
    Request,
    batched,
    named_row,
    rows_per_batch,
)
from featcache.writers.importers.npy import check_dtype, check_size, native
from featcache.writers.tables.inputs import Input

SUFFIXES = (".h5", ".hdf5", ".hdf")
VARYING_BYTES = 1 << 16


@contextlib.contextmanager
def _file(source: Input) -> Iterator[Any]:
    with source.on_disk() as path, import_extra("h5py", "hdf5").File(path, "r", locking=False) as file:
        yield file


@contextlib.contextmanager
def opened(source: Input, request: Request) -> Iterator[Any]:
    """The file, whose own attributes become metadata."""
    with _file(source) as file:
        if attributes := _attributes(file, source, request):
            plain = {name: np.asarray(value).tolist() for name, value in attributes.items()}
            described = json.loads(json.dumps(plain), parse_constant=str)
            if request.metadata.setdefault("hdf5", described) != described:
                request.notes.append(
                    "The files' attributes differ. The cache's metadata has those of the first."
                )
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
    h5py = import_extra("h5py", "hdf5")
    place = f"{brief(dataset.name)} in {source.location}"
    if dataset.shape is None:
        return None
    index = () if part is None else part
    _check_filters(dataset, place)
    if h5py.check_string_dtype(dataset.dtype):
        try:
            return np.asarray(dataset.asstr("utf-8")[index], object).tolist()
        except UnicodeError:
            raise SchemaError(
                f"{place} holds text that is not UTF-8. Write it again, or leave it out with rename={{name: None}}."
            ) from None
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


def _check_filters(dataset: Any, place: str) -> None:
    """HDF5 reports a compression that it lacks as it reports damage."""
    h5py = import_extra("h5py", "hdf5")
    properties = dataset.id.get_create_plist()
    for code, _, _, name in map(properties.get_filter, range(properties.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            raise SchemaError(
                f"{place} is compressed with {brief(name.decode(errors='replace') or code)}, which h5py lacks. "
                "Install hdf5plugin, and import it before calling fc.convert."
            )


def _fields(item: Any, source: Input, request: Request) -> dict[str, Any] | None:
    """A dataset or a group, with all that is in it under dotted names. None if it is left out as unfinished."""
    fields: dict[str, Any] = {}
    for part in [item] if _is_dataset(item) else [item, *_below(item, source)]:
        path = [step for step in part.name.removeprefix(item.name).split("/") if step]
        found = [(".".join([*path, n]), value) for n, value in _attributes(part, source, request).items()]
        if _is_dataset(part) and not request.options.drops(name := ".".join(path) or VALUE):
            if written_rows(part, source, request, as_column=False) is not None:
                return None
            found.insert(0, (name, _values(part, source, request)))
        for name, value in found:
            if name in fields:
                raise SchemaError(
                    f"{brief(item.name)} in {source.location} has two datasets or attributes called {brief(name)}. "
                    "Rename one."
                )
            fields[name] = value
    return fields


def _rows(items: Iterable[Any], source: Input, request: Request) -> Iterator[dict[str, Any]]:
    for item in items:
        if (fields := _fields(item, source, request)) is not None:
            yield named_row(item.name.lstrip("/"), fields, f"{brief(item.name)} in {source.location}")


def _row_items(group: Any, source: Input, request: Request) -> Iterator[Any]:
    """A group that holds only groups is part of their names, as h5py makes one for each slash in a key."""
    for item in _members(group, source):
        folder = not _is_dataset(item) and len(item) and not any(map(_is_dataset, _members(item, source)))
        if folder and len(item.attrs):
            request.notes.append(f"The attributes of {brief(item.name)} in {source.location} are left out.")
        yield from _row_items(item, source, request) if folder else [item]


def _groups(source: Input, request: Request) -> Iterator[dict[str, Any]]:
    with opened(source, request) as file:
        yield from _rows(_row_items(file, source, request), source, request)


def datasets(source: Input, request: Request) -> Iterator[dict[str, Any]]:
    """A row for each dataset, however deep, named by its path."""
    with opened(source, request) as file:
        yield from _rows(filter(_is_dataset, _below(file, source)), source, request)


def whole_file(source: Input, request: Request) -> dict[str, Any] | None:
    """The file as one row, whose attributes are columns too."""
    with _file(source) as file:
        return _fields(file, source, request)


def row_names(source: Input) -> set[str]:
    """The names that the file's groups and datasets would have as rows."""
    with _file(source) as file:
        return {item.name for item in _row_items(file, source, Request((), ReadOptions()))}


def parallel_datasets(file: Any, source: Input, request: Request) -> Iterator[tuple[str, Any]]:
    """Each dataset as a `Parallel` or, if it has no axes, as its value."""

    def read(dataset: Any, name: str, start: int, rows: int) -> dict[str, Any]:
        return {name: _values(dataset, source, request, slice(start, start + rows))}

    for item in filter(_is_dataset, _below(file, source)):
        if request.options.drops(name := item.name[1:].replace("/", ".")):
            continue
        if not item.shape:
            yield name, _values(item, source, request)
            continue
        _check_filters(item, f"{brief(item.name)} in {source.location}")
        # The size of rows of varying length is not known before they are read.
        row_bytes = VARYING_BYTES if item.dtype.hasobject else item.nbytes / max(len(item), 1)
        written = written_rows(item, source, request, as_column=True)
        yield name, Parallel(len(item), row_bytes, functools.partial(read, item), written)


def written_rows(dataset: Any, source: Input, request: Request, *, as_column: bool) -> Flags | None:
    """Which indexes of the first axis hold data, or None if all count. Raises unless the others may be left out."""
    if request.options.on_missing == "fill" or not dataset.shape or not dataset.size:
        return None
    written = _allocated(dataset)
    if as_column:
        _clear_blank_ends(dataset, written)
    if written.all():
        return None
    problem = (
        f"{(~written).sum():,} of the {len(written):,} rows of {brief(dataset.name)} in {source.location} were never "
        f"written, the first at {written.argmin():,}."
    )
    if request.options.on_missing == "error":
        raise SchemaError(
            f'{problem} {GO_ON} If they are meant to hold {dataset.fillvalue!s}, give on_missing="fill".'
        )
    request.notes.append(f"{problem} {'They are' if as_column else 'The row that holds it is'} left out.")
    return written


def _allocated(dataset: Any) -> Flags:
    """HDF5 makes room for a chunk, or for a dataset that has no chunks, when something is first written to it."""
    if dataset.chunks is None:
        return np.full(len(dataset), dataset.id.get_storage_size() > 0)
    counts = [math.ceil(size / chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True)]
    if dataset.id.get_num_chunks() == math.prod(counts):
        return np.ones(len(dataset), bool)
    step = dataset.chunks[0]
    written = np.zeros(len(dataset), bool)
    dataset.id.chunk_iter(
        lambda chunk: written[chunk.chunk_offset[0] : chunk.chunk_offset[0] + step].fill(True)
    )
    return written


def _clear_blank_ends(dataset: Any, written: Flags) -> None:
    """A job that was killed leaves the rest of its last chunk blank, or the rest of a dataset with no chunks."""
    edges = np.flatnonzero(np.diff(written, prepend=False, append=False)).reshape(-1, 2)
    for first, last in edges.tolist() if dataset.ndim > 1 and dataset.dtype.kind in "fiu" else ():
        before_gap = last < len(written)
        if before_gap or dataset.dtype.kind == "f":
            end = _end_of_data(dataset, first, last)
            # One row of zeros at the very end may be data, such as an episode's last action. So may all rows.
            if before_gap or first < end < last - 1:
                written[end:last] = False


def _end_of_data(dataset: Any, first: int, last: int) -> int:
    """One past the last row that holds anything but the fill value."""
    fill = dataset.fillvalue
    step = 1
    while last > first:
        block = dataset[(start := max(first, last - step)) : last].reshape(last - start, -1)
        if len(filled := np.flatnonzero(~(np.isnan(block) if np.isnan(fill) else block == fill).all(axis=1))):
            return start + int(filled[-1]) + 1
        last = start
        step = min(2 * step, rows_per_batch(dataset.nbytes / len(dataset)))
    return first


GROUPS = Format(SUFFIXES, lambda source, request: batched(_groups(source, request)))
