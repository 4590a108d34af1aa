"""A snapshot in a bucket as a Polars LazyFrame, read through its store: same credentials, same disk cache."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

from featcache.readers.shelf import Shelf

if TYPE_CHECKING:
    import polars as pl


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
