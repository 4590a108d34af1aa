"""What other tools mean by the values in their Parquet files: Spark's timestamps, and pandas' indexes and periods."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from featcache.format.errors import SchemaError, brief
from featcache.format.scalars import fits_nanoseconds

_PERIOD = "pandas.period"
_PERIOD_UNITS = {"D": "D", "M": "M", "Y-DEC": "Y", "A-DEC": "Y"}


def open_parquet(file: Any, name: str, **options: int) -> pq.ParquetFile:
    """Spark's old INT96 timestamps are read as nanoseconds, unless some lie where those would wrap round."""
    coarse = pq.ParquetFile(file, coerce_int96_timestamp_unit="us", **options)
    fine = pq.ParquetFile(file, metadata=coarse.metadata, **options)
    old = [column.path for column in coarse.schema if column.physical_type == "INT96"]
    if all(fits_nanoseconds(times) for path in old for times in _leaves(coarse, path)):
        return fine
    for path in old:
        for micro, nano in zip(_leaves(coarse, path), _leaves(fine, path), strict=True):
            # The product wraps round just as the nanoseconds did.
            if not pc.multiply(micro.cast(pa.int64()), 1000).equals(nano.cast(pa.int64())):
                raise SchemaError(
                    f"Column {brief(path)} of {name} has nanoseconds, and the file also has times before 1677 or "
                    "after 2262. No timestamp holds both: round them to microseconds."
                )
    return coarse


def range_index(file: pq.ParquetFile) -> dict[str, range]:
    """A named index that pandas has stored not as a column, but as a range in the metadata."""
    with contextlib.suppress(LookupError, TypeError, ValueError):
        [index] = json.loads(file.metadata.metadata[b"pandas"])["index_columns"]
        name = index["name"]
        whole = range(index["start"], index["stop"], index["step"])
        if (
            isinstance(name, str)
            and name not in file.schema_arrow.names
            and len(whole) == file.metadata.num_rows
        ):
            return {name: whole}
    return {}


def _leaves(file: pq.ParquetFile, path: str) -> Iterator[pa.Array]:
    """The values of one Parquet column, out of the lists and structs that hold them."""
    for batch in file.iter_batches(columns=[path], use_threads=False):
        values = batch[0]
        while pa.types.is_nested(values.type):
            values = (
                values.field(values.type.num_fields - 1) if pa.types.is_struct(values.type) else values.values
            )
        yield values


def periods_as_text(field: pa.Field, column: Any, place: str) -> Any:
    """pandas stores a period as a count since 1970. It becomes text such as 2020-01, and any other column stays."""
    metadata = field.metadata or {}
    # pyarrow knows the type only once pandas has registered it.
    if getattr(field.type, "extension_name", None) == _PERIOD:
        frequency = field.type.freq
    elif metadata.get(b"ARROW:extension:name") == _PERIOD.encode():
        frequency = json.loads(metadata[b"ARROW:extension:metadata"])["freq"]
    else:
        return column
    if frequency not in _PERIOD_UNITS:
        raise SchemaError(
            f"{place} holds pandas periods of the frequency {brief(frequency)}. Convert it first, with "
            ".astype(str) or .dt.to_timestamp()."
        )
    counts = column.cast(pa.int64())
    times = np.asarray(counts.fill_null(0)).astype(f"datetime64[{_PERIOD_UNITS[frequency]}]")
    texts = pa.array(times.astype(str).tolist(), pa.string(), mask=np.asarray(counts.is_null()))
    return pa.chunked_array([texts]) if isinstance(column, pa.ChunkedArray) else texts
