"""The options of an import, checked before any file is opened."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from featcache.format.errors import SchemaError, brief, choices, one_of, some, whole_number
from featcache.format.scalars import scalar_type
from featcache.format.schema import Names, as_names
from featcache.format.tensor import ENCODINGS, INT8_DTYPES, LIST_DTYPES, Tensor, dtype_name
from featcache.writers.importers.interface import ON_MISSING, ReadOptions
from featcache.writers.importers.npy import RAW_REMEDY
from featcache.writers.tables.text_file import TextOptions

TensorEncoding = str | Mapping[str, str] | None
NARROWEST_INT8 = 4
"""With fewer values on the last axis, their scale takes up what int8 saves."""


@dataclass(frozen=True, slots=True)
class ImportOptions:
    """As `fc.convert` describes them."""

    format: str | None
    key: tuple[str, ...]
    reading: ReadOptions
    offsets: Any
    index: Any
    index_on: tuple[str, ...]
    columns: Mapping[str, Any]
    rename: Mapping[str, str | None]
    identity: Any
    metadata: Mapping[str, Any] | None
    partition_by: tuple[str, ...]
    tensor_encoding: TensorEncoding

    def only_encode_tensors(self) -> bool:
        """Whether `tensor_encoding` is given, and no other option."""
        absent = all(
            each is None for each in (self.format, self.offsets, self.index, self.identity, self.metadata)
        )
        empty = not (self.key or self.columns or self.rename or self.partition_by or self.reading.given())
        return bool(self.tensor_encoding) and absent and empty

    def source_names(self) -> dict[str, str]:
        """For each column that is renamed, what the source calls it."""
        return {new: old for old, new in self.rename.items() if new is not None}


def import_options(
    *,
    key: Names,
    columns: Any,
    rename: Any,
    partition_by: Names,
    metadata: Any,
    index: Any,
    index_on: Names,
    on_missing: str,
    dtype: Any,
    shape: Sequence[int] | None,
    tensor_encoding: TensorEncoding,
    format: str | None,
    identity: Any,
    offsets: Any,
    **text: Any,
) -> ImportOptions:
    """`text` has the options that `fc.read_table` takes too."""
    if text["encoding"] in ENCODINGS:
        raise SchemaError(
            f"encoding is that of the text in a CSV or JSON file. To store tensors as {text['encoding']}, give "
            f'tensor_encoding="{text["encoding"]}" (--tensor-encoding {text["encoding"]}).'
        )
    if not isinstance(metadata, Mapping | None) or "import" in (metadata or {}):
        raise SchemaError(f"metadata is {brief(metadata)}. Give a dict that has no field 'import'.")
    if index_on and index is None:
        raise SchemaError("index_on says how an index is matched with the rows. Give index= too.")
    reading = ReadOptions(
        TextOptions(**text),
        _checked_dtype(dtype),
        _checked_shape(shape),
        on_missing=one_of(on_missing, "on_missing", ON_MISSING, SchemaError),
    )
    return ImportOptions(
        format=format,
        key=as_names(key),
        reading=reading,
        offsets=offsets,
        index=index,
        index_on=as_names(index_on),
        columns=checked_columns(columns, "columns"),
        rename=_checked_rename(rename),
        identity=identity,
        metadata=metadata,
        partition_by=as_names(partition_by),
        tensor_encoding=_checked_encoding(tensor_encoding),
    )


def checked_columns(columns: Any, option: str) -> dict[str, Any]:
    """Declared types, in their stored form."""
    if not isinstance(columns, Mapping | None) or not all(isinstance(name, str) for name in columns or {}):
        raise SchemaError(f"{option} is {brief(columns)}. Give a dict from some columns' names to their types.")
    return {
        name: kind if isinstance(kind, Tensor) else scalar_type(kind) for name, kind in (columns or {}).items()
    }


def _checked_rename(rename: Any) -> dict[str, str | None]:
    if not isinstance(rename, Mapping | None) or not all(
        isinstance(old, str) and isinstance(new, str | None) for old, new in (rename or {}).items()
    ):
        raise SchemaError(
            f"rename is {brief(rename)}. Give a dict from the source's names to new ones, or to None to leave a "
            "column out."
        )
    return dict(rename or {})


def _checked_dtype(dtype: Any) -> str | None:
    if getattr(dtype, "byteorder", "") == ">":
        raise SchemaError("A raw array must be little-endian. Swap its bytes, or save it with np.save.")
    return None if dtype is None else dtype_name(dtype)


def _checked_shape(shape: Sequence[int] | None) -> tuple[int, ...] | None:
    if shape is None:
        return None
    if not isinstance(shape, list | tuple) or not shape:
        raise SchemaError(f"shape cannot be {brief(shape)}. {RAW_REMEDY}")
    rows = whole_number(shape[0], "The number of rows in shape", -1, SchemaError)
    return rows, *(whole_number(size, "A size in shape", 1, SchemaError) for size in shape[1:])


def _checked_encoding(encoding: TensorEncoding) -> TensorEncoding:
    """The option as a JSON value."""
    if isinstance(encoding, Mapping):
        return {
            name: one_of(each, "tensor_encoding", ENCODINGS, SchemaError) for name, each in encoding.items()
        } or None
    return None if encoding is None else one_of(encoding, "tensor_encoding", ENCODINGS, SchemaError)


def encoded(columns: Mapping[str, Any], encoding: TensorEncoding, notes: list[str]) -> dict[str, Any]:
    """`columns` with the encoding on the tensors that it names or, if it names none, on all that it suits."""
    tensors = {name: kind for name, kind in columns.items() if isinstance(kind, Tensor)}
    if isinstance(encoding, str):
        chosen = {name: encoding for name, tensor in tensors.items() if _suits(encoding, tensor)}
        if not chosen:
            found = [f"{name}: {tensor.dtype}{list(tensor.shape)}" for name, tensor in tensors.items()]
            raise SchemaError(
                f"tensor_encoding={encoding!r} suits none of the source's tensors ({some(found) or 'it has none'}). "
                "Leave it out."
                + (f" It is for arrays of {', '.join(INT8_DTYPES)}." if encoding == "int8" else "")
            )
    else:
        chosen = dict(encoding or {})
    result = dict(columns)
    for name, each in chosen.items():
        if (tensor := tensors.get(name)) is None:
            raise SchemaError(
                f"tensor_encoding names {brief(name)}, which is not a tensor. {choices(name, tensors)}"
            )
        if tensor.encoding == "int8" != each:
            raise SchemaError(
                f"Column {brief(name)} is int8, whose rounding cannot be undone. Leave it as it is."
            )
        finite = tensor.finite or each == "int8"
        try:
            result[name] = Tensor(
                tensor.dtype, tensor.shape, nullable=tensor.nullable, finite=finite, encoding=each
            )
        except SchemaError as error:
            raise SchemaError(f"Column {brief(name)}: {error}") from None
    if rounded := [name for name, each in chosen.items() if each == "int8" != tensors[name].encoding]:
        notes.append(
            f"The values of {', '.join(map(brief, rounded))} are rounded to 8 bits, as tensor_encoding asks."
        )
    return result


def _suits(encoding: str, tensor: Tensor) -> bool:
    if encoding != "int8":
        return tensor.encoding != "int8" and (encoding != "list" or tensor.dtype in LIST_DTYPES)
    last = tensor.shape[-1] if tensor.shape else 0
    return tensor.dtype in INT8_DTYPES and (isinstance(last, str) or last >= NARROWEST_INT8)
