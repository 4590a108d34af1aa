"""NumPy, safetensors, torch and HDF5 files: a row for each file, or for each entry of the dict in it."""

from __future__ import annotations

import contextlib
import json
import math
import os
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np

from featcache.format.errors import SchemaError, brief, import_extra, some
from featcache.format.memory.arrays import to_numpy
from featcache.format.memory.rows import Array
from featcache.format.tensor import DTYPES
from featcache.writers.importers import hdf5
from featcache.writers.importers.interface import NAME, VALUE, Format, Request, SourceBatch, batched, named_row
from featcache.writers.importers.npy import check_size, fill, npz_entries, read_npy
from featcache.writers.tables.inputs import Input

MOST_HEADER_BYTES = 100_000_000
_ABOUT = "__metadata__"
_SAFETENSORS = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}


def kind_of(source: Input, file: IO[bytes]) -> str:
    """The suffix that such a file usually has."""
    suffix = os.path.splitext(source.name)[1].lower()
    head = file.read(9)
    file.seek(0)
    if suffix in hdf5.SUFFIXES or head.startswith(b"\x89HDF"):
        return ".h5"
    if suffix == ".npy" or head.startswith(b"\x93NUMPY"):
        return ".npy"
    return suffix if suffix in (".npz", ".safetensors") else ".safetensors" if head[8:] == b"{" else ".pt"


def _read_file(source: Input, request: Request) -> Iterator[SourceBatch]:
    with source.open() as file:
        match kind_of(source, file):
            case ".h5":
                if (fields := hdf5.whole_file(source, request)) is None:
                    return
                row = fields
            case ".npy":
                row = {VALUE: read_npy(file, source.size, source.location)}
            case ".npz":
                row = dict(npz_entries(file, source.location))
            case ".safetensors":
                row = dict(_safetensors(file, source))
                if _ABOUT in row:
                    row = {
                        "metadata" if n == _ABOUT and "metadata" not in row else n: v for n, v in row.items()
                    }
            case _:
                row = flattened(_load(file, source.location), source.location)
    row = named_row(os.path.splitext(source.name)[0], row, source.location)
    yield SourceBatch(0, 1, {name: [value] for name, value in row.items()})


def _entries(source: Input, request: Request) -> Iterator[dict[str, Any]]:
    place = source.location
    with source.open() as file:
        if (kind := kind_of(source, file)) == ".h5":
            yield from hdf5.datasets(source, request)
        elif kind == ".npz":
            yield from ({NAME: name, VALUE: array} for name, array in npz_entries(file, place))
        elif kind == ".safetensors":
            for name, value in _safetensors(file, source):
                if name == _ABOUT:
                    request.metadata.setdefault("safetensors", value)
                else:
                    yield {NAME: name, VALUE: value}
        else:
            with source.on_disk() as path:
                saved = None if kind == ".npy" else load_mapped(path, place)
                if not isinstance(saved, Mapping):
                    raise SchemaError(f'{place} does not hold a dict. Import it without format="dict".')
                for key, value in saved.items():
                    entry = f"{brief(key)} in {place}"
                    yield named_row(key, flattened(value, entry), entry)


def _safetensors(file: IO[bytes], source: Input) -> Iterator[tuple[str, Any]]:
    metadata, tensors = safetensors_header(file, source)
    if metadata:
        yield _ABOUT, metadata
    for name, (_, shape, dtype) in tensors.items():
        check_size(math.prod(shape) * dtype.itemsize, f"Column {brief(name)} of {source.location}")
        yield name, fill(file, np.empty(shape, dtype))


def safetensors_header(
    file: IO[bytes], source: Input
) -> tuple[Any, dict[str, tuple[int, tuple[int, ...], np.dtype[Any]]]]:
    """The metadata, and each tensor's offset, shape and dtype, in the order of the file.

    It is read here, because the safetensors package gives NumPy no bfloat16 or float8.
    """
    length = int.from_bytes(file.read(8), "little")
    if length > min(source.size - 8, MOST_HEADER_BYTES):
        raise ValueError("it does not start with a safetensors header")
    tensors = {}
    end = 0
    try:
        header = dict(json.loads(file.read(length)))
        metadata = header.pop(_ABOUT, None)
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in _SAFETENSORS:
                raise _unfit(
                    f"Column {brief(name)} of {source.location}", f"has the dtype {brief(entry['dtype'])}"
                )
            shape = tuple(map(int, entry["shape"]))
            dtype = DTYPES[_SAFETENSORS[entry["dtype"]]]
            size = math.prod(shape) * dtype.itemsize
            if entry["data_offsets"] != [end, end + size] or 8 + length + end + size > source.size:
                raise ValueError(f"the bytes of {brief(name)} are not where its header puts them")
            tensors[name] = 8 + length + end, shape, dtype
            end += size
    except TypeError:
        raise ValueError("its header is not that of a safetensors file") from None
    if 8 + length + end != source.size:
        raise ValueError("it has bytes that its header does not describe")
    return metadata, tensors


def load_mapped(path: str, place: str) -> Any:
    """Mapped, so that the file may be larger than memory. Torch's format from before 1.6 cannot be."""
    return _load(path, place, mmap=zipfile.is_zipfile(path))


def _load(file: IO[bytes] | str, place: str, mmap: bool = False) -> Any:
    torch = import_extra("torch", "torch")
    try:
        return torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)
    except MemoryError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        if "TorchScript" in str(error) or "Invalid magic number" in str(error):
            raise SchemaError(
                f"{place} was written by torch.jit.save or by pickle, and is not loaded. Save it with torch.save."
            ) from None
        if not isinstance(error, pickle.UnpicklingError):
            raise ValueError("it is not a whole file written by torch.save") from error
    found = []
    with contextlib.suppress(Exception):  # Torch can list them only in its format since 1.6.
        if not isinstance(file, str):
            file.seek(0)
        found = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file))
    raise SchemaError(
        f"{place} holds {'' if found else 'damaged or '}pickled objects{f' ({some(found)})' if found else ''}, which "
        "could run code and are never loaded. Save it again with only tensors, numbers and text, in dicts and lists."
    )


def is_plain(value: Any) -> bool:
    """Whether a value is only text and numbers, in lists and dicts."""
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    if isinstance(value, dict):
        return all(isinstance(name, str) and is_plain(item) for name, item in value.items())
    return isinstance(value, str | bytes | int | float | None)


def as_array(tensor: Any, place: str) -> Array:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype not in DTYPES:
        raise _unfit(place, f"is a {dtype} tensor")
    if tensor.layout != import_extra("torch", "torch").strided or tensor.is_nested or tensor.is_meta:
        raise _unfit(place, "is not a dense tensor")
    return to_numpy(tensor)


def flattened(saved: Any, place: str) -> dict[str, Any]:
    """What `torch.load` gave, as fields with dotted names."""
    torch = import_extra("torch", "torch")
    row: dict[str, Any] = {}

    def add(path: tuple[Any, ...], value: Any) -> None:
        name = ".".join(map(str, path)) or VALUE
        where = f"Column {brief(name)} of {place}"
        if isinstance(value, Mapping) or (isinstance(value, list | tuple) and not is_plain(value)):
            for step, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                add((*(path or ([] if isinstance(value, Mapping) else [VALUE])), step), item)
        elif name in row:
            raise SchemaError(f"{where} occurs twice once nested names are joined with dots. Rename one.")
        elif isinstance(value, torch.Tensor):
            check_size(value.numel() * value.element_size(), where)
            row[name] = as_array(value, where)
        elif is_plain(value):
            row[name] = value
        else:
            raise _unfit(where, f"is a {type(value).__name__}")

    add((), saved)
    return row


def _unfit(place: str, problem: str) -> SchemaError:
    return SchemaError(
        f"{place} {problem}, which a cache cannot hold. Save it as a dense tensor of real numbers."
    )


TENSORS = Format((".npy", ".npz", ".safetensors", ".pt", ".pth", *hdf5.SUFFIXES), _read_file)
DICT = Format(TENSORS.suffixes[1:], lambda source, request: batched(_entries(source, request)))
