"""A Polars LazyFrame where Polars' own scan will not do: for a bucket's credentials and disk cache, or unlike files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import pyarrow.parquet as pq

from featcache.format.file_reader import REPAIR
from featcache.format.lists import reading
from featcache.format.storage import Store
from featcache.readers.shelf import Shelf

if TYPE_CHECKING:
    import polars as pl


def one_schema(store: Store, paths: Sequence[str]) -> bool:
    """Whether local files have the same columns, which those of different programs need not. It reads each footer."""
    first = None
    for path in paths:
        with reading(store, path, REPAIR), open(store.location(path), "rb") as file:
            schema = pq.read_schema(file)
        if not schema.equals(first := first or schema):
            return False
    return True


def lazy_frame(polars: ModuleType, shelf: Shelf) -> pl.LazyFrame:
    """All stored columns. A row group's other columns are read only if the filter keeps some of its rows."""
    empty = polars.from_arrow(shelf.home.schema.stored.empty_table())

    def read(group: int, names: Sequence[str]) -> pl.DataFrame:
        reader, at = shelf.open(group)
        frame: pl.DataFrame = polars.from_arrow(reader.columns(at, names))
        return frame

    def scan(
        columns: list[str] | None, predicate: pl.Expr | None, limit: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        names = empty.columns if columns is None else columns or [shelf.home.schema.key[0]]
        tested = [] if predicate is None else list(dict.fromkeys(predicate.meta.root_names()))

        def part(group: int) -> pl.DataFrame:
            rows = slice(None if limit is None else limit - int(shelf.bounds[group]))
            if predicate is None:
                return read(group, names)[rows]
            first = read(group, tested or names)[rows]
            if first.filter(predicate).is_empty():
                return empty.select(names)  # type: ignore[no-any-return]
            if others := [name for name in names if name not in first.columns]:
                first = first.hstack(read(group, others)[rows])
            return first.filter(predicate)[names]

        groups = [group for group, start in enumerate(shelf.bounds[:-1]) if limit is None or start < limit]
        return shelf.home.store.each(part, groups)

    frame: pl.LazyFrame = polars.io.plugins.register_io_source(scan, schema=empty.schema)
    return frame
