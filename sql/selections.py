"""One snapshot's rows, filtered or ordered by a user's SQL expressions, as addresses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from featcache.format.errors import PlanError, brief
from featcache.format.lists import regrouped
from featcache.format.rows import Ints, ints_of
from featcache.sql.engine import BATCH_ROWS, Engine, quoted
from featcache.sql.pruning import Filter
from featcache.sql.scope import Scope, Stored
from featcache.sql.syntax import parse

Ordering = str | Sequence[str] | None


def addresses(
    stored: Stored,
    where: str | None,
    order_by: Ordering = None,
    params: Mapping[str, Any] | None = None,
    *,
    first: Sequence[str] = (),
) -> Iterator[Ints]:
    """In storage order, in constant memory; or sorted by the columns `first`, by `order_by`, and then by key.

    Only the columns named are read, from the files and row groups that `where` does not rule out.
    """
    schema, sql = stored.home.schema, "SELECT _address FROM rows"
    if where is not None:
        sql += f" WHERE (\n{_expression(where, 'where')}\n)"
    if order_by is not None:
        given = [order_by] if isinstance(order_by, str) or not isinstance(order_by, Sequence) else order_by
        terms = [quoted(t) if t in schema.plain.names else _expression(t, "order_by") for t in given]
        sql += " ORDER BY\n" + "\n, ".join([*map(quoted, first), *terms, *map(quoted, schema.key)])
    with Engine() as engine:
        scope, visible = Scope(engine, sql, params), stored.visible(sql)
        scope.describe(stored.home.url, visible, schema.tensors)
        with scope.explaining():
            select = parse(engine, sql)
            names = [name for name in visible if select.names is None or name.lower() in select.names]
            fields = stored.needed(names)
            tables = stored.scan(fields, Filter(select.root.get("where_clause"), scope.params, schema.plain))
            # An order or a subquery must see all rows at once; a plain filter needs only a piece at a time.
            piecewise = order_by is None and not select.subqueries
            engine.load(
                "_stored", fields, [] if piecewise else stored.scan(fields) if select.subqueries else tables
            )
            engine.run(
                f"CREATE TEMP VIEW rows AS SELECT {stored.selecting([*names, '_address'], 0)} FROM _stored"
            )
            for batch in scope.reader(sql if piecewise or order_by is not None else f"{sql} ORDER BY _address"):
                yield ints_of(batch.column(0))
            if piecewise:
                engine.run("DROP TABLE _stored")
                for table in regrouped(tables, BATCH_ROWS):
                    with engine.seeing("_stored", table):
                        found = ints_of(scope.reader(f"{sql} ORDER BY _address").read_all().column(0))
                    yield found


def _expression(text: Any, option: str) -> str:
    if not isinstance(text, str) or not text.strip():
        raise PlanError(f"{option} is {brief(text)}. Give an SQL expression over the cache's columns.")
    return text
