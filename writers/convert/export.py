"""A snapshot as files for other tools: WebDataset tars, or plain Parquet with tensors as nested lists."""

from __future__ import annotations

import contextlib
import io
import json
import re
import tarfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from featcache.format.errors import CacheError, brief, log, one_of, some
from featcache.format.manifests.lists import FLUSH_BYTES, Sink
from featcache.format.memory.int8 import numbers_of
from featcache.format.memory.json_values import json_values
from featcache.format.memory.rows import Array, Rows, bounds_of, shapes_of
from featcache.format.schema import Schema
from featcache.format.storage.store import Store
from featcache.format.tensor import DTYPES, EXTENDED_DTYPES, Tensor, is_regular
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.writers.importers.arrow_tensors import nested_lists, spread
from featcache.writers.importers.interface import KEY
from featcache.writers.importers.webdataset import DECODED
from featcache.writers.progress import Progress

ABOUT = "_featcache.json"
SAMPLE_NAME = r"^[\pL\pN-][\pL\pN_ -]*(/[\pL\pN_ -]+)*$"
"""WebDataset ends a sample's name at the first dot, and an archive must unpack inside its folder."""
Write = Callable[[Sink, Iterator[tuple[int, Rows]]], None]


def export(source: SnapshotReader, store: Store, format: str, file_bytes: int) -> list[str]:
    """Returns the files' names, which say how many there are. Every row is checked against its digest."""
    header = source.header
    one_of(format, "The format", ("parquet", "webdataset"))
    if present := [name for name in store.names("") if not name.startswith(".")]:
        raise CacheError(f"{store.url} holds other files ({some(sorted(present))}). Export to a new folder.")
    for name, tensor in header.schema.tensors.items():
        if tensor.dtype in EXTENDED_DTYPES:
            log.warning(
                "Column %s is written as float32, which holds every %s value.", brief(name), tensor.dtype
            )
    about = json.dumps({"key": header.schema.key, "identity": header.identity, "metadata": header.metadata})
    write = _parquet(header.schema, about) if format == "parquet" else _webdataset(source)
    stored = source.files.size
    files = max(1, min(len(source), -(-stored // file_bytes)))
    names = [
        f"part-{at:05d}-of-{files:05d}.{'parquet' if format == 'parquet' else 'tar'}" for at in range(files)
    ]

    def pieces(start: int, stop: int) -> Iterator[tuple[int, Rows]]:
        for rows in source.verified_rows(np.arange(start, stop)):
            yield start, rows
            start += len(rows)
            progress.advance(len(rows))

    with contextlib.ExitStack() as undo, Progress(f"Exporting to {store.url}", len(source)) as progress:
        for at, name in enumerate(names):
            sink = Sink(store, name)
            undo.callback(store.delete, name)
            undo.callback(sink.upload.abort)
            write(sink, pieces(len(source) * at // files, len(source) * (at + 1) // files))
            sink.drain()
            sink.upload.finish()
        if format == "webdataset":
            store.put(ABOUT, about.encode())
        undo.pop_all()
    return names


def _dtype(tensor: Tensor) -> np.dtype[Any]:
    return DTYPES["float32" if tensor.dtype in EXTENDED_DTYPES else tensor.dtype]


def _flat(rows: Rows, name: str, tensor: Tensor) -> Array:
    numbers = numbers_of(tensor, rows.tensors[name], shapes_of(tensor, rows.scalars))
    return numbers.astype(_dtype(tensor), copy=False)


def _list_type(tensor: Tensor) -> pa.DataType:
    kind = pa.from_numpy_dtype(_dtype(tensor))
    for axis in reversed(tensor.shape):
        kind = pa.list_(kind, axis if is_regular(tensor) else -1)
    return kind


def _lists(rows: Rows, name: str, tensor: Tensor) -> pa.Array:
    valid = rows.tensors[name].valid
    array = pa.array(_flat(rows, name, tensor))
    shapes = shapes_of(tensor, rows.scalars)[valid]
    return spread(nested_lists(array, shapes), valid).cast(_list_type(tensor))


def _parquet(schema: Schema, about: str) -> Write:
    kinds = {**schema.columns, **{name: _list_type(tensor) for name, tensor in schema.tensors.items()}}
    fields = pa.schema([*kinds.items(), *((axis, pa.int64()) for axis in schema.axes)], {"featcache": about})

    def write(sink: Sink, pieces: Iterator[tuple[int, Rows]]) -> None:
        with pq.ParquetWriter(sink, fields, compression="zstd", use_dictionary=schema.plain.names) as writer:
            for _, rows in pieces:
                columns = [
                    _lists(rows, name, schema.tensors[name]) if name in schema.tensors else rows.scalars[name]
                    for name in fields.names
                ]
                writer.write_table(pa.table(columns, schema=fields))
                sink.drain()

    return write


def _members(schema: Schema) -> dict[str, str]:
    """The suffix of each column that is a file of its own. The other columns are fields of the .json file."""
    members: dict[str, str] = {}
    for name, kind in schema.columns.items():
        suffix = re.sub(r"[/\\]", "_", name)
        if isinstance(kind, Tensor):
            suffix += ".npy" if name != "npy" else ""
        elif kind == pa.binary():
            suffix += ".bin" if name.rpartition(".")[2].lower() in DECODED else ""
        elif not (name == "cls" and pa.types.is_integer(kind)) and not (name == "txt" and kind == pa.string()):
            continue
        while suffix.lower() in map(str.lower, members.values()):
            suffix = f"_{suffix}"
        members[name] = suffix
    return members


def _names_samples(source: SnapshotReader) -> bool:
    key, *others = source.header.schema.key_fields
    if others or key.type == pa.binary():
        return False
    return pa.types.is_integer(key.type) or all(
        pc.all(pc.match_substring_regex(table[key.name], SAMPLE_NAME), min_count=0).as_py()
        for table in source.index.scan()
    )


def _webdataset(source: SnapshotReader) -> Write:
    schema = source.header.schema
    named = _names_samples(source)
    members = _members(schema)
    fields = [
        name
        for name in schema.scalars
        if name not in members and not (named and (name,) == schema.key == (KEY,))
    ]
    if not named:
        log.warning("The samples are numbered, since the keys cannot name files. Each sample holds its key.")

    def write(sink: Sink, pieces: Iterator[tuple[int, Rows]]) -> None:
        for start, rows in pieces:
            files = {suffix: _contents(schema, rows, name) for name, suffix in members.items()}
            values = {name: json_values(rows.scalars[name]) for name in fields}
            numbers = (f"{number:010d}" for number in range(start, start + len(rows)))
            for row, name in enumerate(rows.scalars[schema.key[0]].to_pylist() if named else numbers):
                sample = {suffix: found for suffix, each in files.items() if (found := next(each)) is not None}
                if fields or not sample:
                    sample["json"] = json.dumps({field: values[field][row] for field in fields}).encode()
                for suffix, content in sample.items():
                    header = tarfile.TarInfo(f"{name}.{suffix}")
                    header.size = len(content)
                    for part in (
                        header.tobuf(encoding="utf-8"),
                        content,
                        bytes(-len(content) % tarfile.BLOCKSIZE),
                    ):
                        sink.write(part)
                if len(sink.held) >= FLUSH_BYTES:
                    sink.drain()
        sink.write(bytes(2 * tarfile.BLOCKSIZE))

    return write


def _contents(schema: Schema, rows: Rows, name: str) -> Iterator[bytes | None]:
    if name in schema.scalars:
        for value in rows.scalars[name].to_pylist():
            yield value if isinstance(value, bytes | None) else str(value).encode()
        return
    tensor = schema.tensors[name]
    valid = rows.tensors[name].valid
    shapes = shapes_of(tensor, rows.scalars)
    flat = _flat(rows, name, tensor)
    bounds = bounds_of(shapes.prod(axis=1) * valid)
    for row, shape in enumerate(shapes):
        if valid[row]:
            np.save(file := io.BytesIO(), flat[bounds[row] : bounds[row + 1]].reshape(shape))
        yield file.getvalue() if valid[row] else None
