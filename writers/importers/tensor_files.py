"""NumPy, safetensors and torch files: a row for each file, or for each entry of the dict in it."""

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
from featcache.format.tensor import DTYPES
from featcache.writers.importers import hdf5
from featcache.writers.importers.inputs import Input
from featcache.writers.importers.interface import NAME, VALUE, Batch, Format, Request, batched, named_row
from featcache.writers.importers.npy import check_size, fill, npz_entries, read_npy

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


def _kind(source: Input, file: IO[bytes]) -> str:
    suffix, head = os.path.splitext(source.name)[1].lower(), file.read(9)
    file.seek(0)
    if suffix == ".npy" or head.startswith(b"\x93NUMPY"):
        return ".npy"
    return suffix if suffix in (".npz", ".safetensors") else ".safetensors" if head[8:] == b"{" else ".pt"


def _read_file(source: Input, request: Request) -> Iterator[Batch]:
    with source.open() as file:
        match _kind(source, file):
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
                row = _flattened(_load(file, source.location), source.location)
    row = named_row(os.path.splitext(source.name)[0], row, source.location)
    yield Batch(0, 1, {name: [value] for name, value in row.items()})


def _entries(source: Input, request: Request) -> Iterator[dict[str, Any]]:
    place = source.location
    with source.open() as file:
        if source.base.lower().endswith(hdf5.SUFFIXES):
            yield from hdf5.datasets(source, request)
        elif (kind := _kind(source, file)) == ".npz":
            yield from ({NAME: name, VALUE: array} for name, array in npz_entries(file, place))
        elif kind == ".safetensors":
            for name, value in _safetensors(file, source):
                if name == _ABOUT:
                    request.metadata.setdefault("safetensors", value)
                else:
                    yield {NAME: name, VALUE: value}
        else:
            with source.on_disk() as path:
                # Mapped, so that the file may be larger than memory. Torch's format from before 1.6 cannot be.
                saved = None if kind == ".npy" else _load(path, place, mmap=zipfile.is_zipfile(path))
                if not isinstance(saved, Mapping):
                    raise SchemaError(f'{place} does not hold a dict. Import it without format="dict".')
                for key, value in saved.items():
                    entry = f"{brief(key)} in {place}"
                    yield named_row(key, _flattened(value, entry), entry)


def _safetensors(file: IO[bytes], source: Input) -> Iterator[tuple[str, Any]]:
    """Read here, because the safetensors package gives NumPy no bfloat16 or float8."""
    length = int.from_bytes(file.read(8), "little")
    if length > min(source.size - 8, MOST_HEADER_BYTES):
        raise ValueError("it does not start with a safetensors header")
    try:
        header, end = dict(json.loads(file.read(length))), 0
        if metadata := header.pop(_ABOUT, None):
            yield _ABOUT, metadata
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            place = f"Column {brief(name)} of {source.location}"
            if entry["dtype"] not in _SAFETENSORS:
                raise _unfit(place, f"has the dtype {brief(entry['dtype'])}")
            dtype = DTYPES[_SAFETENSORS[entry["dtype"]]]
            size = math.prod(map(int, entry["shape"])) * dtype.itemsize
            if entry["data_offsets"] != [end, end + size] or 8 + length + end + size > source.size:
                raise ValueError(f"the bytes of {brief(name)} are not where its header puts them")
            check_size(size, place)
            yield name, fill(file, np.empty(entry["shape"], dtype))
            end += size
    except TypeError:
        raise ValueError("its header is not that of a safetensors file") from None
    if 8 + length + end != source.size:
        raise ValueError("it has bytes that its header does not describe")


def _load(file: IO[bytes] | str, place: str, mmap: bool = False) -> Any:
    torch = import_extra("torch", "torch")
    try:
        return torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)
    except MemoryError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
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


def _flattened(saved: Any, place: str) -> dict[str, Any]:
    """What `torch.load` gave, as fields with dotted names."""
    torch = import_extra("torch", "torch")

    def plain(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return all(map(plain, value))
        if isinstance(value, dict):
            return all(isinstance(name, str) and plain(item) for name, item in value.items())
        return isinstance(value, str | bytes | int | float | None)

    row: dict[str, Any] = {}

    def add(path: tuple[Any, ...], value: Any) -> None:
        name = ".".join(map(str, path)) or VALUE
        where = f"Column {brief(name)} of {place}"
        if isinstance(value, Mapping) or (isinstance(value, list | tuple) and not plain(value)):
            for step, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                add((*(path or ([] if isinstance(value, Mapping) else [VALUE])), step), item)
        elif name in row:
            raise SchemaError(f"{where} occurs twice once nested names are joined with dots. Rename one.")
        elif isinstance(value, torch.Tensor):
            dtype = str(value.dtype).removeprefix("torch.")
            if dtype not in DTYPES or value.layout != torch.strided or value.is_nested or value.is_meta:
                raise _unfit(where, f"is a {dtype} tensor" if dtype not in DTYPES else "is not a dense tensor")
            check_size(value.numel() * value.element_size(), where)
            row[name] = to_numpy(value)
        elif plain(value):
            row[name] = value
        else:
            raise _unfit(where, f"is a {type(value).__name__}")

    add((), saved)
    return row


def _unfit(place: str, problem: str) -> SchemaError:
    return SchemaError(
        f"{place} {problem}, which a cache cannot hold. Save it as a dense tensor of real numbers."
    )


TENSORS = Format((".npy", ".npz", ".safetensors", ".pt", ".pth"), _read_file)
DICT = Format(
    (*TENSORS.suffixes[1:], *hdf5.SUFFIXES), lambda source, request: batched(_entries(source, request))
)
