"""`fc.open` and the snapshot that it returns."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from featcache._plan import Plan
from featcache._planning import plan_of_snapshot
from featcache.format.errors import IncompleteError, import_extra, whole_number
from featcache.format.header import read_home
from featcache.format.locations import Location, Options, open_store
from featcache.format.schema import Names, as_names
from featcache.readers.frames import lazy_frame, one_schema
from featcache.readers.lookup import Lookup
from featcache.readers.picking import picked
from featcache.readers.source import Source
from featcache.sql.selections import Ordering
from featcache.writers.opening import open_source
from featcache.writers.work_list import given_keys

if TYPE_CHECKING:
    import polars as pl


def open(
    path: Location, *, version: int | None = None, partial: bool = False, storage_options: Options = None
) -> Snapshot:
    """The newest snapshot, or the one of `version`. It needs no encoder, sources or write access.

    While keys are missing it raises `IncompleteError`. `partial=True` gives what there is, in whole groups.
    """
    number = None if version is None else whole_number(version, "version")
    return Snapshot(open_source(read_home(open_store(path, storage_options)), number, bool(partial)))


class Snapshot:
    """Rows that never change, each key once. It holds no open file, and pickles small."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def __len__(self) -> int:
        return len(self._source)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        partial = ", partial" * (self._source.kept is not None)
        return f"<Snapshot of {self._source.home.url!r}, version {self.version}, {len(self):,} rows{partial}>"

    @property
    def version(self) -> int:
        return self._source.snapshot.version

    @property
    def files(self) -> list[str]:
        """Parquet files that hold exactly these rows, as paths or URLs that any engine can open."""
        source = self._source
        if len(source) != source.files.rows:
            raise IncompleteError(
                f"The files of this partial view of {source.home.url} also hold rows that do not count. "
                "Read it with fc.query or to_polars, or finish the build.",
                source.home.schema.key_fields.empty_table(),
            )
        return [source.home.store.location(path) for path in source.files.paths]

    @property
    def identity(self) -> Any:
        return copy.deepcopy(self._source.home.identity)

    @property
    def metadata(self) -> Any:
        return copy.deepcopy(self._source.home.metadata)

    def get(
        self,
        key: Any,
        *,
        columns: Names = None,
        span: tuple[int, int] | None = None,
        rows: Sequence[int] | None = None,
    ) -> dict[str, Any]:
        """One row, as NumPy arrays and scalars. An absent key raises an error that is also a `KeyError`.

        `span=(start, stop)` or `rows=[...]` reads only that much of the first axis of each tensor.
        """
        keys = given_keys(self._source.home, [key])
        row = picked(self._source, self._lookup.found(keys), columns, span, rows).examples(0, 1)[0]
        return {name: row[name] for name in as_names(columns) or self._source.home.schema.columns}

    def take(self, keys: Any, *, columns: Names = None) -> dict[str, Any]:
        """The rows of a list or table of keys, in that order, as a batch."""
        addresses = self._lookup.found(given_keys(self._source.home, keys))
        return picked(self._source, addresses, columns).batch(0, len(addresses))

    def plan(
        self,
        *,
        columns: Names = None,
        where: str | None = None,
        order_by: Ordering = None,
        params: Mapping[str, Any] | None = None,
        allow_partial: bool = False,
    ) -> Plan:
        """The rows for which the SQL `where` holds, in storage order or sorted by the SQL `order_by` and by key.

        Only the columns named are read, and only from the files and row groups that can match.
        """
        return Plan(plan_of_snapshot(self._source, columns, where, order_by, params, allow_partial))

    def to_polars(self) -> pl.LazyFrame:
        """The declared columns and the axes, scanned lazily. Tensors are flat lists, or bytes."""
        polars, source = import_extra("polars", "polars"), self._source
        schema, paths = source.home.schema, [source.home.store.location(path) for path in source.files.paths]
        if not paths:
            frame = polars.from_arrow(schema.stored.empty_table()).lazy()
        elif source.home.store.remote or not one_schema(source.home.store, source.files.paths):
            frame = lazy_frame(polars, source.shelf)
        else:
            frame = polars.scan_parquet(paths, glob=False, hive_partitioning=False)
        if source.kept is not None:
            frame = frame.with_row_index("_address").filter(polars.col("_address").is_in(source.kept.tolist()))
        selected: pl.LazyFrame = frame.select(
            polars.nth([frame.collect_schema().names().index(n) for n in (*schema.columns, *schema.axes)])
        )
        return selected

    @cached_property
    def _lookup(self) -> Lookup:
        return Lookup(self._source)
