"""One snapshot's rows, filtered or ordered by a user's SQL expressions, as addresses."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from featcache.format.errors import PlanError, brief
from featcache.format.manifests.lists import regrouped
from featcache.format.memory.rows import Ints, ints_of
from featcache.format.schema import Schema
from featcache.sql.engine import BATCH_ROWS, Engine, quoted
from featcache.sql.query.pruning import Filter
from featcache.sql.query.scope import Scope, SnapshotTable
from featcache.sql.query.syntax import parse

Ordering = str | Sequence[str] | None


def addresses(
    stored: SnapshotTable,
    where: str | None,
    order_by: Ordering = None,
    params: Mapping[str, Any] | None = None,
    *,
    first: Sequence[str] = (),
) -> Iterator[Ints]:
    """The addresses of the rows for which `where` holds, in pieces.

    Without `order_by` they come in storage order, in constant memory. With it they are sorted by the columns `first`,
    by `order_by`, and then by key. Only the columns named are read, from the files and row groups that `where` does
    not rule out.
    """
    schema = stored.header.schema
    condition = "true" if where is None else _expression(where, "where")
    order = ["_address"] if order_by is None else _sort_keys(schema, order_by, first)
    # Each piece of the user's text ends its line, so that a comment in it ends there too.
    sql = f"SELECT _address FROM rows WHERE (\n{condition}\n) ORDER BY\n" + "\n, ".join(order)
    with Engine() as engine:
        scope = Scope(engine, sql, params, "rows")
        visible = stored.visible(sql)
        scope.describe("rows", visible, schema.tensors)
        with scope.explaining():
            # Parsing the condition both with and without parentheses shows that it is a single expression.
            parse(engine, f"SELECT 1 WHERE\n{condition}\n")
            select = parse(engine, sql)
            names = [name for name in visible if select.reads(name)]
            fields = stored.needed(names)
            ruling_out = Filter(select.root["where_clause"], scope.params, schema.plain)
            view = (
                f"CREATE OR REPLACE TEMP VIEW rows AS SELECT {stored.selecting([*names, '_address'], 0)} FROM "
            )
            if select.rowwise and order_by is None:
                yield from _piece_by_piece(scope, sql, view, fields, stored.scan(fields, ruling_out))
                return
            engine.load("_stored", fields, stored.scan(fields, ruling_out if select.rowwise else None))
            engine.run(view + "_stored")
            if not select.rowwise:
                engine.run("SET threads = 1")
            for batch in scope.reader(sql):
                yield ints_of(batch.column(0))


def _piece_by_piece(
    scope: Scope, sql: str, view: str, fields: pa.Schema, tables: Iterator[pa.Table]
) -> Iterator[Ints]:
    # The empty piece shows a mistake in the SQL even if every file is ruled out.
    for table in itertools.chain([fields.empty_table()], regrouped(tables, BATCH_ROWS)):
        with scope.engine.seeing("_piece", table):
            scope.engine.run(view + "_piece")
            found = ints_of(scope.reader(sql).read_all().column(0))
        yield found


def _sort_keys(schema: Schema, order_by: Any, first: Sequence[str]) -> list[str]:
    given = order_by if isinstance(order_by, Sequence) and not isinstance(order_by, str) else [order_by]
    terms = [quoted(term) if term in schema.plain.names else _expression(term, "order_by") for term in given]
    return [*map(quoted, first), *terms, *map(quoted, schema.key)]


def _expression(text: Any, option: str) -> str:
    if not isinstance(text, str) or not text.strip():
        raise PlanError(f"{option} is {brief(text)}. Give an SQL expression over the cache's columns.")
    return text
