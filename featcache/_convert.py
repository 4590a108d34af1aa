"""`fc.read_table` and `fc.convert`: files that other tools wrote."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import pyarrow as pa

from featcache._snapshot import Snapshot
from featcache.format.schema import Names
from featcache.format.storage.locations import Location, Options
from featcache.writers.convert import run
from featcache.writers.convert.options import import_options
from featcache.writers.tables import read
from featcache.writers.tables.text_file import TextOptions


def read_table(
    path: Location,
    *,
    delimiter: str | None = None,
    quote: str | Literal[False] | None = None,
    header: bool | Sequence[str] | None = None,
    encoding: str | None = None,
) -> pa.Table:
    """Read a CSV, TSV, JSON Lines, JSON or Parquet file into memory, as an Arrow table.

    Work lists and the tables of a query are read in the same way when you give their paths. Call this function when
    a warning or an error says that a file can be read in two ways, and pass on the table in place of the path.
    An option that is left out is found from the file. One that the file's format has no use for is ignored.

    Args:
        path: The file, which may be gzipped, or its URL.
        delimiter: The character between columns, such as `";"`, `"\\t"` or `" "`.
        quote: The character that encloses values, `'"'` or `"'"`. With `""` or `False`, quotes are ordinary text.
        header: `True` if the first line names the columns. If the file has no such line, a list of names, or `False`
            for `column0`, `column1` and so on.
        encoding: The encoding of the text, such as `"utf-8"` or `"cp1251"`.
    """
    return read.read_table(path, options=TextOptions(delimiter, quote, header, encoding))


def convert(
    source: Location | Sequence[Location] | Snapshot,
    destination: Location,
    *,
    format: str | None = None,
    key: Names = None,
    delimiter: str | None = None,
    quote: str | Literal[False] | None = None,
    header: bool | Sequence[str] | None = None,
    encoding: str | None = None,
    dtype: Any = None,
    shape: Sequence[int] | None = None,
    tensor_encoding: str | Mapping[str, str] | None = None,
    storage_options: Options = None,
) -> Snapshot:
    """Make a cache from files that other tools wrote, or from another cache, and return its snapshot.

    All files are checked before anything is written. If the import is interrupted, make the same call again to
    resume it. A different source for the same destination raises `IdentityError`.

    Args:
        source: A file, a folder, a pattern such as `"shards/*.tar"`, a URL, or a list of them. With
            `tensor_encoding` it may also be a cache's folder or a snapshot, whose identity and stamps are kept.
        destination: The new cache's folder, or its URL.
        format: How the files are cut into rows. These are detected: `"webdataset"`, `"tensors"` (a row for each
            file), `"array"` (for each index of a .npy), `"parquet"`, `"arrow"`, `"megatron"`, `"jsonl"`, `"csv"` and
            `"hdf5"` (for each group or dataset). These must be named: `"dict"` (a row for each entry of a .pt, .npz,
            .safetensors or HDF5 file) and `"columns"` (for each index of the datasets in an HDF5 file).
        key: The column or columns that identify a row. Without it, rows that have names are keyed by them, in the
            column `key`, and others are numbered from 0, in `index`.
        delimiter: For CSV files, as in `read_table`.
        quote: For CSV files, as in `read_table`.
        header: For CSV files, as in `read_table`.
        encoding: The encoding of the text in CSV and JSON files. For int8, see `tensor_encoding`.
        dtype: For a raw array with no header, such as a `.bin` of tokens: its dtype.
        shape: For a raw array: the shape of the whole file, whose first axis is the rows. That axis may be -1.
        tensor_encoding: How tensors are stored, as in `Tensor`: `"int8"` or `"zstd"` for every column that it suits,
            or a dict from columns to encodings. `"int8"` rounds the values.
        storage_options: Settings for the bucket that holds the source or the destination.
    """
    options = import_options(format, key, (delimiter, quote, header, encoding), dtype, shape, tensor_encoding)
    given = source._source if isinstance(source, Snapshot) else source
    return Snapshot(run.convert(given, destination, options, storage_options))
