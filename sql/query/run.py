"""SQL over snapshots' Parquet files, tensors included: `fc.query`, and views for someone else's DuckDB."""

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
from featcache.format.schema import Schema
from featcache.sql.engine import Engine, quoted, script
from featcache.sql.query.scope import Scope, SnapshotTable

if TYPE_CHECKING:
    from featcache.sql.query.checked_files import CheckedFiles

OPTIONS = "hive_partitioning = false, can_have_nan = true"
"""Options for `read_parquet`: a folder above the cache may look like a Hive partition, and statistics omit NaN."""


def run_query(
    sql: str, tables: Mapping[str, SnapshotTable | pa.Table], params: Mapping[str, Any] | None
) -> pa.Table:
    with Engine(bounded=False) as engine:
        scope = Scope(engine, sql, params)
        served = _serve_files(engine)
        try:
            with scope.explaining():
                for number, (name, table) in enumerate(tables.items()):
                    if isinstance(table, SnapshotTable):
                        _add_view(scope, name, number, table, table.visible(sql), served)
                    else:
                        scope.add(name, table)
                relation = engine.call(lambda: engine.connection.sql(sql, params=scope.bound(sql)))
                if relation is None:
                    raise PlanError("This statement gives no rows. End the SQL with a SELECT.")
                return _unwrapped(engine.call(relation.to_arrow_table), relation.types)
        except PlanError as error:
            for cause in itertools.chain(served.failures, _damage(tables, error.cause or "")):
                raise cause from None
            raise


def _unwrapped(result: pa.Table, types: Sequence[Any]) -> pa.Table:
    """Refuse a UHUGEINT of 2^127 or more, which DuckDB hands to Arrow as a negative number."""
    for name, column, type in zip(result.column_names, result.columns, types, strict=True):
        if str(type) == "UHUGEINT" and (pc.min(column).as_py() or 0) < 0:
            raise PlanError(
                f"The column {brief(name)} has numbers of 2^127 or more, which Arrow cannot hold. Cast it to VARCHAR."
            )
    return result


def _serve_files(engine: Engine) -> CheckedFiles:
    from featcache.sql.query.checked_files import CheckedFiles  # Late, since only a query needs fsspec.

    engine.connection.register_filesystem(served := CheckedFiles())
    return served


def _add_view(
    scope: Scope, name: str, number: int, stored: SnapshotTable, names: list[str], served: CheckedFiles
) -> None:
    engine = scope.engine
    columns = ", ".join(map(quoted, names))
    if not len(used := stored.used_files()):
        scope.add(name, stored.header.schema.stored.empty_table().select(names))
        return
    scope.describe(name, names)
    paths = served.add(stored.header, stored.files)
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
    """The damage to each file that DuckDB's error `message` names. A file of another program may have no checksums."""
    for stored in tables.values():
        for at, path in enumerate(stored.files.paths if isinstance(stored, SnapshotTable) else []):
            if path in message:
                try:
                    FileReader(stored.header.store, stored.header.schema, stored.files[at])
                    with as_corrupt_error(stored.header.store, path, REPAIR):
                        raise ValueError(message.splitlines()[0])
                except CorruptError as error:
                    yield error


def create_view(name: str, schema: Schema, files: Sequence[str], *, macros: bool) -> str:
    """A view of exactly these files, with the columns that `fc.query` shows."""
    columns = [quoted(column) for column in (*schema.columns, *schema.axes)]
    paths = ",\n".join(f"    {_literal(glob.escape(path))}" for path in files)
    rows = f"SELECT {', '.join(columns)}\nFROM read_parquet([\n{paths}\n], {OPTIONS})"
    if not files:
        rows = f"SELECT {', '.join(f'NULL AS {column}' for column in columns)} WHERE false"
    before = (
        script("query/macros").replace("CREATE TEMP MACRO", "CREATE OR REPLACE TEMP MACRO") + "\n"
        if macros
        else ""
    )
    return f"{before}CREATE VIEW {quoted(name)} AS\n{rows};"


def _literal(text: str) -> str:
    """Control characters are spelled out, since the statement passes through a terminal."""
    parts = []
    for printable, run in itertools.groupby(text, str.isprintable):
        found = "".join(run)
        parts += ["'" + found.replace("'", "''") + "'"] if printable else [f"chr({ord(c)})" for c in found]
    return " || ".join(parts)
