"""`fc.query` and `fc.plan`: SQL over snapshots, plans and any other tables."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from featcache._cache import Cache
from featcache._fetch import Fetch
from featcache._plan import Plan
from featcache._planning import for_sql, plan_of_query
from featcache._snapshot import Snapshot
from featcache.format.errors import PlanError, brief
from featcache.format.manifests.header import HEADER
from featcache.format.manifests.plan_file import MANIFEST
from featcache.format.schema import as_names
from featcache.format.storage.store import Store
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.sql.query.run import run_query
from featcache.writers.tables.read import is_text_file, read_table


def query(
    sql: str, *, tables: Mapping[str, Any] | None = None, params: Mapping[str, Any] | None = None
) -> pa.Table:
    """Run DuckDB SQL over snapshots, plans and other tables, and return the result as an Arrow table.

    Args:
        sql: One or more statements, of which the last gives the rows.
        tables: What the SQL can name: snapshots, plans, tables in memory, and Parquet, CSV or JSON files. A
            snapshot's tensors are flat lists, or bytes, and the keys that its build skipped are the table
            `<name>_skipped`. A plan has its scalar columns and `_position`.
        params: The value of each `$name` in the SQL.
    """
    return run_query(sql, for_sql(_tables(sql, tables, {}), sql), params)


def plan(
    sql: str,
    *,
    tables: Mapping[str, Any] | None = None,
    fetch: Mapping[str, Fetch] | None = None,
    require: str | Sequence[str] = (),
    params: Mapping[str, Any] | None = None,
    allow_partial: bool = False,
) -> Plan:
    """A plan with one example for each row of a SELECT, in its order. The same rows always give the same plan.

    All rules, keys and spans are checked now. Tensors are read only when an example is.

    Args:
        sql: One DuckDB SELECT. A tensor column in its select list is fetched whole.
        tables: What the SQL can name, as in `fc.query`.
        fetch: More tensors for each example, by name, each described by an `fc.Fetch`.
        require: SQL conditions on the result's columns. The plan is refused unless all hold for every example.
        params: The value of each `$name` in the SQL and in `require`.
        allow_partial: Accept a snapshot that was opened with `partial=True`. Such a plan cannot be saved.
    """
    rules: list[Any] = []
    if require is not None:
        rules += require if isinstance(require, list | tuple) else [require]
    if not isinstance(fetch or {}, Mapping) or not all(isinstance(rule, str) for rule in rules):
        raise PlanError("fetch is a dict from names to fc.Fetch, and require is a list of SQL conditions.")
    return Plan(
        plan_of_query(sql, _tables(sql, tables, fetch or {}), fetch or {}, rules, params, allow_partial)
    )


def _tables(
    sql: str, tables: Mapping[str, Any] | None, fetch: Mapping[str, Fetch]
) -> dict[str, SnapshotReader | pa.Table]:
    if not isinstance(sql, str) or not sql.strip():
        raise PlanError(f"The query is {brief(sql)}. Give SQL text.")
    if not isinstance(tables or {}, Mapping):
        raise PlanError(f"tables is {brief(tables)}. Give a dict from names to snapshots and tables.")
    tables = tables or {}
    sources = {name: table._source for name, table in tables.items() if isinstance(table, Snapshot)}
    # In a text file, a column that holds keys is read as the key is declared: 007 is not 7.
    types: dict[str, pa.DataType] = {}
    for source in sources.values():
        for field in source.header.schema.key_fields:
            types.setdefault(field.name, field.type)
    for given in fetch.values():
        if isinstance(given, Fetch) and given.table in list(sources):
            types |= zip(as_names(given.on), sources[given.table].header.schema.key_fields.types, strict=False)
    near = [source.header.store for source in sources.values()]
    found = {
        name: sources[name] if name in sources else _table(name, t, types, near) for name, t in tables.items()
    }
    for name, source in sources.items():
        skips = f"{name}_skipped"
        if skips.lower() in sql.lower() and skips.lower() not in (str(given).lower() for given in tables):
            found[skips] = source.skipped
    return found


def _table(name: str, table: Any, types: Mapping[str, pa.DataType], near: list[Store]) -> pa.Table:
    if isinstance(table, Plan):
        return table._examples.scalars()
    is_folder = isinstance(table, str | os.PathLike) and os.path.isdir(table)
    if isinstance(table, Cache) or (is_folder and {HEADER, MANIFEST} & set(os.listdir(table))):
        raise PlanError(
            f"The table {brief(name)} is a cache or a plan. Give fc.open(path) or fc.Plan.load(path)."
        )
    return read_table(table, types if is_text_file(table) else None, what=f"the table {brief(name)}", near=near)
