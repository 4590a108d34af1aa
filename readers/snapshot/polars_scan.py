"""A Polars LazyFrame where Polars' own scan will not do: for a bucket's credentials and disk cache, or unlike files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import pyarrow.parquet as pq

from featcache.format.errors import import_extra
from featcache.format.parquet.damage import as_corrupt_error
from featcache.format.parquet.file_reader import REPAIR
from featcache.format.storage.store import Store
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.readers.tensors.open_files import OpenFiles

if TYPE_CHECKING:
    import polars as pl


def one_schema(store: Store, paths: Sequence[str]) -> bool:
    """Whether local files have the same columns, which those of different programs need not. It reads each footer."""
    first = None
    for path in paths:
        with as_corrupt_error(store, path, REPAIR), open(store.location(path), "rb") as file:
            schema = pq.read_schema(file)
        if not schema.equals(first := first or schema):
            return False
    return True


def lazy_frame(polars: ModuleType, open_files: OpenFiles) -> pl.LazyFrame:
    """All stored columns. A row group's other columns are read only if the filter keeps some of its rows."""
    empty = polars.from_arrow(open_files.header.schema.stored.empty_table())

    def read(group: int, names: Sequence[str]) -> pl.DataFrame:
        reader, at = open_files.open(group)
        frame: pl.DataFrame = polars.from_arrow(reader.columns(at, names))
        return frame

    def scan(
        columns: list[str] | None, predicate: pl.Expr | None, limit: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        names = empty.columns if columns is None else columns or [open_files.header.schema.key[0]]
        tested = [] if predicate is None else list(dict.fromkeys(predicate.meta.root_names()))

        def part(group: int) -> pl.DataFrame:
            rows = slice(None if limit is None else limit - int(open_files.bounds[group]))
            if predicate is None:
                return read(group, names)[rows]
            first = read(group, tested or names)[rows]
            if first.filter(predicate).is_empty():
                return empty.select(names)  # type: ignore[no-any-return]
            if others := [name for name in names if name not in first.columns]:
                first = first.hstack(read(group, others)[rows])
            return first.filter(predicate)[names]

        groups = [group for group, start in enumerate(open_files.bounds[:-1]) if limit is None or start < limit]
        return open_files.header.store.each(part, groups)

    frame: pl.LazyFrame = polars.io.plugins.register_io_source(scan, schema=empty.schema)
    return frame


def polars_scan(source: SnapshotReader) -> pl.LazyFrame:
    """The declared columns and the axes of the rows that count."""
    polars = import_extra("polars", "polars")
    schema, paths = source.header.schema, [source.header.store.location(path) for path in source.files.paths]
    if not paths:
        frame = polars.from_arrow(schema.stored.empty_table()).lazy()
    elif source.header.store.remote or not one_schema(source.header.store, source.files.paths):
        frame = lazy_frame(polars, source.open_files)
    else:
        frame = polars.scan_parquet(paths, glob=False, hive_partitioning=False)
    if source.kept is not None:
        frame = frame.with_row_index("_address").filter(polars.col("_address").is_in(source.kept.tolist()))
    selected: pl.LazyFrame = frame.select(
        polars.nth([frame.collect_schema().names().index(n) for n in (*schema.columns, *schema.axes)])
    )
    return selected
