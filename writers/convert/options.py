"""The options of an import, checked before any file is opened."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from featcache.format.errors import SchemaError, brief, whole_number
from featcache.format.schema import Names, as_names
from featcache.format.tensor import ENCODINGS, dtype_name
from featcache.writers.convert.encodings import TensorEncoding, checked
from featcache.writers.importers.interface import ReadOptions
from featcache.writers.importers.npy import RAW_REMEDY
from featcache.writers.tables.text_file import TextOptions


@dataclass(frozen=True, slots=True)
class ImportOptions:
    format: str | None
    key: tuple[str, ...]
    reading: ReadOptions
    tensor_encoding: TensorEncoding


def import_options(
    format: str | None,
    key: Names,
    text: tuple[Any, Any, Any, str | None],
    dtype: Any,
    shape: Sequence[int] | None,
    tensor_encoding: TensorEncoding,
) -> ImportOptions:
    """`text` is the delimiter, quote, header and encoding."""
    if text[-1] in ENCODINGS:
        raise SchemaError(
            f"encoding is that of the text in a CSV or JSON file. To store tensors as {text[-1]}, give "
            f'tensor_encoding="{text[-1]}" (--tensor-encoding {text[-1]}).'
        )
    if getattr(dtype, "byteorder", "") == ">":
        raise SchemaError("A raw array must be little-endian. Swap its bytes, or save it with np.save.")
    if shape is not None:
        if not isinstance(shape, list | tuple) or not shape:
            raise SchemaError(f"shape cannot be {brief(shape)}. {RAW_REMEDY}")
        rows = whole_number(shape[0], "The number of rows in shape", -1, SchemaError)
        shape = (rows, *(whole_number(size, "A size in shape", 1, SchemaError) for size in shape[1:]))
    reading = ReadOptions(TextOptions(*text), None if dtype is None else dtype_name(dtype), shape)
    return ImportOptions(format, as_names(key), reading, checked(tensor_encoding))
