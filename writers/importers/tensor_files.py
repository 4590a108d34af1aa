"""A row for each .npy, .npz, .safetensors or .pt file, named by its path."""

from __future__ import annotations

import json
import math
import os
import pickle
import re
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np

from featcache.format.errors import SchemaError, brief, import_extra
from featcache.format.memory.arrays import to_numpy
from featcache.format.tensor import DTYPES
from featcache.writers.importers.inputs import Input
from featcache.writers.importers.interface import NAME, VALUE, Batch, Format, Request
from featcache.writers.importers.npy import check_size, fill, read_npy, read_npz

MOST_HEADER_BYTES = 100_000_000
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


def _read(source: Input, request: Request) -> Iterator[Batch]:
    stem, suffix = os.path.splitext(source.name)
    with source.open() as file:
        head = file.read(9)
        file.seek(0)
        if suffix.lower() == ".npy" or head.startswith(b"\x93NUMPY"):
            row = {VALUE: read_npy(file, source.size, source.location)}
        elif suffix.lower() == ".npz":
            row = read_npz(file, source.location)
        elif suffix.lower() == ".safetensors" or head[8:] == b"{":
            row = _safetensors(file, source)
        else:
            row = _torch(file, source.location)
    if NAME in row:
        raise SchemaError(f"{source.location} has an entry called {NAME!r}, which is reserved. Rename it.")
    yield Batch(0, 1, {name: [value] for name, value in {NAME: stem, **row}.items()})


def _safetensors(file: IO[bytes], source: Input) -> dict[str, Any]:
    """Read here, because the safetensors package gives NumPy no bfloat16 or float8."""
    length = int.from_bytes(file.read(8), "little")
    if length > min(source.size - 8, MOST_HEADER_BYTES):
        raise ValueError("it does not start with a safetensors header")
    row: dict[str, Any] = {}
    try:
        header, end = dict(json.loads(file.read(length))), 0
        if metadata := header.pop("__metadata__", None):
            row["metadata" if "metadata" not in header else "__metadata__"] = metadata
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            place = f"Column {brief(name)} of {source.location}"
            if entry["dtype"] not in _SAFETENSORS:
                raise _unfit(place, f"has the dtype {brief(entry['dtype'])}")
            dtype = DTYPES[_SAFETENSORS[entry["dtype"]]]
            size = math.prod(map(int, entry["shape"])) * dtype.itemsize
            if entry["data_offsets"] != [end, end + size] or 8 + length + end + size > source.size:
                raise ValueError(f"the bytes of {brief(name)} are not where its header puts them")
            check_size(size, place)
            row[name], end = fill(file, np.empty(entry["shape"], dtype)), end + size
    except TypeError:
        raise ValueError("its header is not that of a safetensors file") from None
    if 8 + length + end != source.size:
        raise ValueError("it has bytes that its header does not describe")
    return row


def _torch(file: IO[bytes], place: str) -> dict[str, Any]:
    torch = import_extra("torch", "torch")
    try:
        saved = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise anything.
        found = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if not found:
            raise ValueError("it is not a whole file written by torch.save") from error
        raise SchemaError(
            f"{place} holds a pickled {brief(found[1])}, which could run code and is never loaded. "
            "Save it again with only tensors, numbers and text, in dicts and lists."
        ) from None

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


TENSORS = Format((".npy", ".npz", ".safetensors", ".pt", ".pth"), _read)
