"""`lists/<id>.parquet`: the immutable tables that versions point to."""

from __future__ import annotations

import io
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from featcache.format.errors import RESTORE
from featcache.format.manifests.documents import inner_path, typed
from featcache.format.parquet.damage import as_corrupt_error
from featcache.format.parquet.file_reader import open_parquet
from featcache.format.parquet.footer import Footer, parse_footer
from featcache.format.parquet.hidden_items import without_hidden_items
from featcache.format.storage.store import Store, StoredFile, new_id

GROUP_ROWS = 65_536
FLUSH_BYTES = 8 << 20
CHECKSUM_BYTES = 16 << 20


@dataclass(frozen=True, slots=True)
class ListFile:
    path: str
    size: int
    checksum: str
    rows: int

    @staticmethod
    def from_json(document: Any, folder: str = "lists") -> ListFile:
        size = document["size"]
        checksum = document["checksum"]
        rows = document["rows"]
        return ListFile(
            inner_path(document["path"], folder), typed(size, int), typed(checksum, str), typed(rows, int)
        )


class Sink(io.RawIOBase):
    """The file that pyarrow writes a list to. It hashes the bytes, and hands them to the store in large pieces."""

    def __init__(self, store: Store, path: str) -> None:
        self.upload = store.upload(path)
        self.hash = xxhash.xxh3_128()
        self.size = 0
        self.held = bytearray()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.held += data
        return len(data)

    def drain(self) -> None:
        self.hash.update(self.held)
        self.upload.write([self.held])
        self.size += len(self.held)
        self.held = bytearray()


def regrouped(batches: Iterable[pa.RecordBatch | pa.Table], rows: int) -> Iterator[pa.Table]:
    """The same rows in tables of exactly `rows` rows. Only the last table may be shorter."""
    held: list[pa.Table] = []
    total = 0
    for batch in batches:
        held.append(pa.table(batch) if isinstance(batch, pa.RecordBatch) else batch)
        total += len(batch)
        if total >= rows:
            table = pa.concat_tables(held)
            yield from (table.slice(at, rows) for at in range(0, total - rows + 1, rows))
            held = [table.slice(total - total % rows)]
            total %= rows
    if total:
        yield pa.concat_tables(held)


def write_list(
    store: Store,
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch | pa.Table],
    *,
    folder: str = "lists",
    group_rows: int = GROUP_ROWS,
) -> ListFile:
    """Stream rows into a new, durable list."""
    path = f"{folder}/{new_id()}.parquet"
    rows = 0
    sink = Sink(store, path)
    # Sorted integers and runs of addresses shrink to almost nothing as differences.
    deltas = {f.name: "DELTA_BINARY_PACKED" for f in schema if pa.types.is_integer(f.type) and f.name[0] == "_"}
    options = {"use_dictionary": False, "column_encoding": deltas, "write_page_checksum": True}
    try:
        with pq.ParquetWriter(sink, schema, compression="zstd", **options) as writer:
            for table in regrouped(batches, group_rows):
                writer.write_table(without_hidden_items(table.select(schema.names).cast(schema)))
                rows += len(table)
                if len(sink.held) >= FLUSH_BYTES:
                    sink.drain()
        sink.drain()
        sink.upload.finish()
    except BaseException:
        sink.upload.abort()
        raise
    return ListFile(path, sink.size, sink.hash.hexdigest(), rows)


def read_list(store: Store, file: ListFile, schema: pa.Schema, optional: Collection[str] = ()) -> pa.Table:
    """A small list, whole, with its checksum verified. An `optional` column that it lacks is null."""
    with as_corrupt_error(store, file.path):
        content = store.read(file.path)
        if xxhash.xxh3_128_hexdigest(content) != file.checksum:
            raise ValueError("its checksum is not the one recorded")
        parquet = pq.ParquetFile(pa.BufferReader(content))
        # pyarrow 18 cannot read a file that has no row group.
        table = (
            parquet.read(use_threads=False) if parquet.num_row_groups else parquet.schema_arrow.empty_table()
        )
        for name in set(optional) - set(table.column_names):
            table = table.append_column(name, pa.nulls(len(table)))
        return table.select(schema.names).cast(schema)


class ListReader:
    """A large list, one row group at a time, with page checksums verified."""

    def __init__(self, store: Store, file: ListFile, schema: pa.Schema, remedy: str = RESTORE) -> None:
        self._store = store
        self._file = file
        self._remedy = remedy
        self.schema = schema
        with as_corrupt_error(store, file.path, remedy):
            self.metadata = pq.read_metadata(StoredFile(store, file.path, file.size))
            self.rows: list[int] = [
                self.metadata.row_group(g).num_rows for g in range(self.metadata.num_row_groups)
            ]
            if sum(self.rows) != file.rows:
                raise ValueError(f"it has {sum(self.rows):,} rows, not {file.rows:,}")

    def __reduce__(self) -> tuple[Any, ...]:
        return ListReader, (self._store, self._file, self.schema, self._remedy)

    @cached_property
    def _footer(self) -> Footer:
        """The footer by our own parser, since pyarrow aborts the process when asked about a damaged chunk's place."""
        self.metadata.write_metadata_file(file := io.BytesIO())
        return parse_footer(file.getvalue()[4:-8], self._file.size + file.tell())

    def read(self, group: int) -> pa.Table:
        with as_corrupt_error(self._store, self._file.path, self._remedy):
            source = StoredFile(self._store, self._file.path, self._file.size)
            if self._store.remote:
                source.preload((chunk.start, chunk.size) for chunk in self._footer.chunks[group])
            table = open_parquet(source, self.metadata).read_row_group(group, use_threads=False)
            if len(table) != self.rows[group]:
                raise ValueError("a row group is short")
            return table.select(self.schema.names).cast(self.schema)

    def __iter__(self) -> Iterator[pa.Table]:
        return self._store.each(self.read, range(len(self.rows)))


def checksum_of(store: Store, path: str, size: int) -> str:
    """XXH3-128 of a stored file, in bounded memory."""
    digest = xxhash.xxh3_128()
    buffer = memoryview(bytearray(min(size, CHECKSUM_BYTES)))
    for offset in range(0, size, CHECKSUM_BYTES):
        store.read_into(path, [(offset, [part := buffer[: size - offset]])])
        digest.update(part)
    return digest.hexdigest()
