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
from featcache.format.schema import as_names
from featcache.format.storage.store import Store
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.sql.query.run import run_query
from featcache.writers.tables.read import is_text_file, read_table


def query(
    sql: str, *, tables: Mapping[str, Any] | None = None, params: Mapping[str, Any] | None = None
) -> pa.Table:
    """Run DuckDB SQL. `tables` names snapshots, plans, tables and files; `params` are bound as `$name`.

    A snapshot's tensors are flat lists, or bytes. A plan has its scalar columns and `_position`.
    """
    return run_query(sql, for_sql(_tables(sql, tables, {})), params)


def plan(
    sql: str,
    *,
    tables: Mapping[str, Any] | None = None,
    fetch: Mapping[str, Fetch] | None = None,
    require: str | Sequence[str] = (),
    params: Mapping[str, Any] | None = None,
    allow_partial: bool = False,
) -> Plan:
    """One example for each row of a SELECT, in its order. The same rows always give the same plan.

    Tensors in the SELECT list and in `fetch` are read when an example is. Each rule in `require` is SQL that must
    be true of every example. Rules, references and spans are all checked now.
    """
    rules: list[Any] = (
        list(require) if isinstance(require, list | tuple) else [] if require is None else [require]
    )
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
    types = {field.name: field.type for s in reversed(sources.values()) for field in s.header.schema.key_fields}
    for given in fetch.values():
        if isinstance(given, Fetch) and given.table in list(sources):
            types |= zip(as_names(given.on), sources[given.table].header.schema.key_fields.types, strict=False)
    near = [source.header.store for source in sources.values()]
    return {
        name: sources[name] if name in sources else _table(name, t, types, near) for name, t in tables.items()
    }


def _table(name: str, table: Any, types: Mapping[str, pa.DataType], near: list[Store]) -> pa.Table:
    if isinstance(table, Plan):
        return table._examples.scalars()
    if isinstance(table, Cache) or (isinstance(table, str | os.PathLike) and os.path.isdir(table)):
        raise PlanError(
            f"The table {brief(name)} is a cache or a folder. Give fc.open(path) or fc.Plan.load(path)."
        )
    if not is_text_file(table):
        return read_table(table, what=f"the table {brief(name)}", near=near)
    found = read_table(table, types, near=near)
    # SQL ignores case, so a header may spell a key in another.
    folded = {key.lower(): kind for key, kind in types.items()}
    spelled = {column: folded[column.lower()] for column in found.column_names if column.lower() in folded}
    return found if spelled.keys() <= types.keys() else read_table(table, spelled | dict(types), near=near)
