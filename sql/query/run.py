"""`fc.query`: any SQL over snapshots, tensors included, which DuckDB reads from their Parquet files."""

from __future__ import annotations

import glob
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import CorruptError, PlanError, brief
from featcache.format.parquet.damage import as_corrupt_error
from featcache.format.parquet.file_reader import REPAIR, FileReader
from featcache.sql.engine import Engine, quoted
from featcache.sql.query.scope import Scope, SnapshotTable

if TYPE_CHECKING:
    from featcache.sql.query.bucket_files import BucketFiles

OPTIONS = "hive_partitioning = false, can_have_nan = true"
"""A folder above the cache may look like a Hive partition, and statistics say nothing of NaN."""


def run_query(
    sql: str, tables: Mapping[str, SnapshotTable | pa.Table], params: Mapping[str, Any] | None
) -> pa.Table:
    with Engine(bounded=False) as engine:
        scope, buckets = Scope(engine, sql, params), _serve_buckets(engine, tables)
        try:
            with scope.explaining():
                for number, (name, table) in enumerate(tables.items()):
                    if isinstance(table, SnapshotTable):
                        _add_view(scope, name, number, table, table.visible(sql), buckets)
                    else:
                        scope.add(name, table)
                relation = engine.call(lambda: engine.connection.sql(sql, params=scope.bound(sql)))
                if relation is None:
                    raise PlanError("This statement gives no rows. End the SQL with a SELECT.")
                return _unwrapped(engine.call(relation.to_arrow_table), relation.types)
        except PlanError as error:
            for cause in itertools.chain(
                buckets.failures if buckets else [], _damage(tables, error.cause or "")
            ):
                raise cause from None
            raise


def _unwrapped(result: pa.Table, types: Sequence[Any]) -> pa.Table:
    """DuckDB hands Arrow a UHUGEINT as a signed number, which the upper half of its range wraps round."""
    for name, column, type in zip(result.column_names, result.columns, types, strict=True):
        if str(type) == "UHUGEINT" and (pc.min(column).as_py() or 0) < 0:
            raise PlanError(
                f"The column {brief(name)} has numbers of 2^127 or more, which Arrow cannot hold. Cast it to VARCHAR."
            )
    return result


def _serve_buckets(engine: Engine, tables: Mapping[str, SnapshotTable | pa.Table]) -> BucketFiles | None:
    if not any(isinstance(table, SnapshotTable) and table.header.store.remote for table in tables.values()):
        return None
    from featcache.sql.query.bucket_files import BucketFiles

    engine.connection.register_filesystem(buckets := BucketFiles())
    return buckets


def _add_view(
    scope: Scope, name: str, number: int, stored: SnapshotTable, names: list[str], buckets: BucketFiles | None
) -> None:
    engine, columns, store = scope.engine, ", ".join(map(quoted, names)), stored.header.store
    if not len(used := stored.used_files()):
        scope.add(name, stored.header.schema.stored.empty_table().select(names))
        return
    scope.describe(name, names)
    if buckets and store.remote:
        paths = buckets.add(store, stored.files)
    else:
        paths = list(map(glob.escape, store.locations(stored.files.paths)))
    engine.run(f"SET VARIABLE _files_{number} = $1", [[paths[at] for at in used.tolist()]])
    rows = f"read_parquet(getvariable('_files_{number}'), {OPTIONS})"
    if stored.kept is not None:
        files = np.searchsorted(stored.files.starts, stored.kept, "right") - 1
        kept = pa.table(
            {"_file": np.searchsorted(used, files), "_row": stored.kept - stored.files.starts[files]}
        )
        engine.connection.register(f"_kept_{number}", kept)
        rows += f" SEMI JOIN _kept_{number} ON file_index = _file AND file_row_number = _row"
    engine.run(f"CREATE TEMP VIEW {quoted(name)} AS SELECT {columns} FROM {rows}")


def _damage(tables: Mapping[str, SnapshotTable | pa.Table], message: str) -> Iterator[CorruptError]:
    """An error of DuckDB's that names a data file is the file's fault, not the query's."""
    for stored in tables.values():
        for at, path in enumerate(stored.files.paths if isinstance(stored, SnapshotTable) else []):
            if path in message:
                try:
                    FileReader(stored.header.store, stored.header.schema, stored.files[at])
                    with as_corrupt_error(stored.header.store, path, REPAIR):
                        raise ValueError(message.splitlines()[0])
                except CorruptError as error:
                    yield error
