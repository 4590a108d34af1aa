"""NumPy's .npy and .npz, read without pickle; and one large .npy or raw array, cut into rows by index or by offsets."""

from __future__ import annotations

import io
import math
import os
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa

from featcache.format.errors import CacheError, SchemaError, brief
from featcache.format.memory.rows import Array, Ints
from featcache.format.tensor import DTYPES, MOST_VALUE_BYTES
from featcache.writers.importers import interface
from featcache.writers.importers.interface import VALUE, Format, Request, SourceBatch, decoding, rows_per_batch
from featcache.writers.tables.casts import to_array
from featcache.writers.tables.inputs import Input, beside

PIECE = 16 << 20
RAW_REMEDY = (
    "For a raw array, give the dtype and shape of the whole file, with -1 for the number of rows: "
    'dtype="uint16", shape=(-1, 1024), or --dtype uint16 --shape=-1,1024.'
)
RowReader = Callable[[int, int], Array]
_HEADERS = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}


def fill(file: IO[bytes], array: Array) -> Array:
    """Read the bytes of a C-ordered `array`, in pieces so that a decompressor never holds a second copy."""
    view = array.reshape(-1).view(np.uint8)
    for start in range(0, len(view), PIECE):
        piece = view[start : start + PIECE]
        if file.readinto(piece) != len(piece):  # type: ignore[attr-defined]
            raise EOFError("it is cut short")
    return array


def check_size(size: int, place: str) -> None:
    if size > MOST_VALUE_BYTES:
        raise SchemaError(
            f"{place} has {size:,} bytes, and one value may have {MOST_VALUE_BYTES:,}. Split it into several."
        )


def read_npy(file: IO[bytes], size: int, place: str) -> Any:
    """The array in a .npy file of `size` bytes; text comes as Python strings."""
    with decoding(place):
        shape, fortran, dtype = read_header(file, size, place)
        check_dtype(dtype, place, "US")
        check_size(math.prod(shape) * dtype.itemsize, place)
        array = fill(file, np.empty(shape[::-1] if fortran else shape, dtype))
    array = array.T if fortran else array
    return array.tolist() if dtype.kind in "US" else native(array)


def npz_members(archive: zipfile.ZipFile, place: str) -> Iterator[tuple[str, zipfile.ZipInfo]]:
    seen = set[str]()
    for entry in archive.infolist():
        name = entry.filename.removesuffix(".npy")
        if name in seen:
            raise ValueError(f"{brief(name)} occurs twice")
        if entry.flag_bits & 1 or name == entry.filename:
            problem = "is encrypted" if entry.flag_bits & 1 else "is not a .npy file"
            raise SchemaError(f"{brief(name)} in {place} {problem}. Save the arrays again with np.savez.")
        seen.add(name)
        yield name, entry


def npz_entries(file: IO[bytes], place: str) -> Iterator[tuple[str, Any]]:
    with decoding(place), zipfile.ZipFile(file) as archive:
        for name, entry in npz_members(archive, place):
            with archive.open(entry) as member:
                yield name, read_npy(member, entry.file_size, f"Column {brief(name)} of {place}")


def read_header(file: IO[bytes], size: int, place: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether it is in Fortran's order, and the dtype. The file is left at the first value."""
    version = np.lib.format.read_magic(file)
    if version not in _HEADERS:
        raise SchemaError(
            f"{place} is in version {version[0]} of the .npy format, which is not read. If the names of its fields "
            "are not ASCII, rename them and save it again."
        )
    try:
        shape, fortran, dtype = _HEADERS[version](file)
    except Exception as error:  # NumPy lets the errors of Python's tokenizer and parser through.
        raise ValueError(f"its header is damaged ({error})") from None
    if dtype.hasobject:
        raise SchemaError(
            f"{place} holds pickled Python objects, which could run code and are never loaded. "
            "Save each as an array of numbers or text."
        )
    first = file.tell()
    if (described := first + math.prod(shape) * dtype.itemsize) != size or min(shape, default=0) < 0:
        # np.save can be called twice on one open file, and np.load would return only the first array.
        file.seek(min(max(described, first), size))
        if file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX:
            raise SchemaError(
                f"{place} holds several arrays, one after another. Save each in a file of its own."
            )
        raise ValueError(f"it has {size:,} bytes, but its header describes {described:,}")
    return shape, fortran, dtype


def check_dtype(dtype: np.dtype[Any], place: str, kinds: str) -> None:
    if dtype.name not in DTYPES and dtype.kind not in kinds:
        remedy = (
            "NumPy does not record bfloat16 and float8: save those as .safetensors or .pt."
            if dtype.kind == "V" and not dtype.names
            else "Save it as arrays of real numbers or text."
        )
        raise SchemaError(f"{place} has the dtype {brief(str(dtype))}, which a cache cannot hold. {remedy}")


def native(array: Array) -> Array:
    return array.astype(array.dtype.newbyteorder("="), order="C", copy=False)


def _read(source: Input, request: Request) -> Iterator[SourceBatch]:
    with source.open() as file:
        shape, fortran, dtype = read_header(file, source.size, source.location)
        if not shape:
            raise SchemaError(
                f'{source.location} holds one value and no rows. Import it with format="tensors".'
            )
        yield from _rows(file, source, request, shape, dtype, fortran)


def _read_raw(source: Input, request: Request) -> Iterator[SourceBatch]:
    shape = request.options.shape or ((-1,) if request.options.offsets else None)
    if request.options.dtype is None or shape is None:
        raise SchemaError(f"{source.location} does not say what it holds. {RAW_REMEDY}")
    if source.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX:
        raise SchemaError(
            f"{source.location} is a .npy file, whose header is not data. Leave out dtype and shape, and reshape "
            "the array before you save it."
        )
    dtype = DTYPES[request.options.dtype]
    rows, *row = shape
    whole, left = divmod(source.size, math.prod(row) * dtype.itemsize)
    # A stream of tokens seldom fills its last row. Any other array that does not has another shape, or is cut short.
    short = left and rows < 0 and len(row) == 1 and dtype.kind in "iu" and not left % dtype.itemsize
    if rows not in (whole, -1) or (left and (request.options.offsets or not short)):
        raise SchemaError(
            f"{source.location} has {source.size:,} bytes, which is not an array of {dtype.name} with the shape "
            f"{shape}. Check the file. {RAW_REMEDY}"
        )
    with source.open() as file:
        yield from _rows(file, source, request, (whole, *row), dtype, fortran=False)
        if short:
            file.seek(source.size - left)
            last = fill(file, np.empty((1, left // dtype.itemsize), dtype))
            request.notes.append(
                f"The last row of {source.location} has only {last.size:,} of {row[0]:,} values."
            )
            yield SourceBatch(whole, 1, {VALUE: last})


def _rows(
    file: IO[bytes],
    source: Input,
    request: Request,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    fortran: bool,
) -> Iterator[SourceBatch]:
    """The array that starts at the file's position."""
    places = {name: f"Column {brief(name)} of {source.location}" for name in dtype.names or [VALUE]}
    for name, place in places.items():
        check_dtype(dtype[name].base if dtype.names else dtype, place, "USM")
    read = row_reader(file, source.location, shape, dtype, request, fortran)
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    if request.options.offsets:
        check_dtype(dtype, source.location, "")
        bounds = _read_offsets(offsets_file(source, request.options.offsets), source, shape[0])
        check_size(int(np.diff(bounds).max(initial=0)) * row_bytes, f"A row of {source.location}")
        yield from _ragged_rows(bounds, row_bytes, lambda start, rows: native(read(start, rows)), request)
        return
    step = rows_per_batch(row_bytes)
    for start in range(0, shape[0], step):
        if not request.skips(start, rows := min(step, shape[0] - start)):
            block = read(start, rows)
            yield SourceBatch(
                start, rows, {n: as_field(block[n] if dtype.names else block, places[n]) for n in places}
            )


def row_reader(
    file: IO[bytes],
    place: str,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    request: Request,
    fortran: bool = False,
) -> RowReader:
    """A function from a first row and a count to those rows of the array that starts at the file's position."""
    first = file.tell()
    values = math.prod(shape[1:])
    check_size(values * dtype.itemsize, f"A row of {place}")
    is_tensor = dtype.name in DTYPES and (len(shape) > 1 or bool(request.options.offsets))

    def read(start: int, rows: int) -> Array:
        if request.wanted is None and is_tensor:
            return np.empty((rows, *shape[1:]), DTYPES[dtype.name])
        if not fortran:
            file.seek(first + start * values * dtype.itemsize)
            return fill(file, np.empty((rows, *shape[1:]), dtype))
        block = np.empty((values, rows), dtype)
        for at, line in enumerate(block):
            file.seek(first + (at * shape[0] + start) * dtype.itemsize)
            fill(file, line)
        return block.reshape(*shape[:0:-1], rows).T

    return read


def as_field(block: Array, place: str) -> Any:
    """Numbers stay an array. Text and times become Arrow's."""
    block = native(block)
    return block if block.dtype.name in DTYPES else to_array(block, place)


def offsets_file(source: Input, offsets: Input | str) -> Input:
    """`offsets` is the file itself, or the suffix that it has in place of the source's."""
    if isinstance(offsets, Input):
        return offsets
    base = os.path.splitext(source.base)[0] + offsets
    try:
        return beside(source, base)
    except FileNotFoundError:
        raise CacheError(f"{source.location} needs {base} beside it. Put both files in one folder.") from None


def _read_offsets(file: Input, source: Input, length: int) -> Ints:
    """Where each row starts, and then `length`. Only a reading that fits the source from end to end is accepted."""
    content = file.read()
    if content.startswith(np.lib.format.MAGIC_PREFIX):
        with decoding(file.location):
            readings = [np.load(io.BytesIO(content), allow_pickle=False)]
    else:
        readings = [np.frombuffer(content, f"<u{size}") for size in (8, 4) if not len(content) % size]
    for found in readings:
        if found.ndim == 1 and len(found) and found.dtype.kind in "iu":
            bounds: Ints = found.astype(np.int64)
            if bounds[0] == 0 and bounds[-1] == length and (np.diff(bounds) >= 0).all():
                return bounds
    ends = f"go from {readings[0].flat[0]} to {readings[0].flat[-1]}" if readings and readings[0].size else ""
    raise SchemaError(
        f"The offsets in {file.location} {ends or 'cannot be read'}, but must rise from 0 to {length:,}, the length of "
        f"{source.base}. They count items, not bytes, and include the end of the last row. Check the dtype, and that "
        "neither file is cut short."
    )


def _ragged_rows(bounds: Ints, step_bytes: int, read: RowReader, request: Request) -> Iterator[SourceBatch]:
    """The array that `read` gives, cut at `bounds`. Each index of its first axis takes `step_bytes`."""
    start = 0
    rows = len(bounds) - 1
    while start < rows:
        room = bounds[start] + interface.BATCH_BYTES // max(step_bytes, 1)
        stop = int(np.searchsorted(bounds, room, "right")) - 1
        stop = min(max(stop, start + 1), start + interface.BATCH_ROWS)
        if not request.skips(start, stop - start):
            cuts = bounds[start : stop + 1] - bounds[start]
            steps = read(int(bounds[start]), int(cuts[-1]))
            # Arrow's lists cost no Python object for each row, but do not have every dtype.
            tokens = steps.ndim == 1 and steps.dtype.kind in "iu"
            values = pa.LargeListArray.from_arrays(cuts, steps) if tokens else np.split(steps, cuts[1:-1])
            yield SourceBatch(start, stop - start, {VALUE: values})
        start = stop


ARRAY = Format((".npy",), _read, options=("offsets",))
RAW = Format((".bin", ".raw", ".dat", ".mmap", ".memmap"), _read_raw, options=("dtype", "shape", "offsets"))
