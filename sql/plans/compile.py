"""Running a plan's query so that the same rows always give the same result, and checking its rules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from featcache.format.errors import SHOWN, PlanError, brief, count
from featcache.format.tensor import named_axes
from featcache.sql.engine import Engine, quoted
from featcache.sql.plans.references import FetchRequest, ResolvedFetch, resolve
from featcache.sql.plans.results import Result, collected
from featcache.sql.query.scope import Scope, SnapshotTable
from featcache.sql.query.syntax import parse

SHOWN_COLUMNS = 12


def compile_plan(
    sql: str,
    tables: Mapping[str, SnapshotTable | pa.Table],
    fetches: Sequence[FetchRequest],
    rules: Sequence[str],
    params: Mapping[str, Any] | None,
) -> tuple[Result, list[ResolvedFetch]]:
    """The rows of `sql`, and the addresses of `fetches` and of the tensors that it selects, all checked.

    Ties, lists, window functions and float sums vary with threads, and with the order and the chunks of the input.
    So the query runs on one thread, and sees each snapshot in key order and each other table as one chunk.
    """
    text = "\n".join([sql, *rules])
    snapshots = {name: table for name, table in tables.items() if isinstance(table, SnapshotTable)}
    with Engine() as engine:
        scope = Scope(engine, text, params)
        with scope.explaining():
            selects = [parse(engine, sql), *(parse(engine, f"SELECT (\n{rule}\n)") for rule in rules)]
            threads = engine.value("SELECT current_setting('threads')")
            engine.run("SET threads = 1; SET arrow_large_buffer_size = true")
            for name, table in tables.items():
                if not isinstance(table, SnapshotTable):
                    scope.add(name, table.combine_chunks())
            for number, (name, stored) in enumerate(snapshots.items()):
                fetched = [fetch.column for fetch in fetches if fetch.table == name]
                visible = stored.visible(text)
                scope.describe(name, visible, stored.header.schema.tensors)
                read = [c for c in visible if c in stored.header.schema.key or any(s.reads(c) for s in selects)]
                _load(engine, name, number, stored, read, fetched)
            result = collected(scope.reader(sql))
            scope.describe_result(result.rows.schema.names)
            with engine.seeing("_plan", result.rows.table):
                for rule in rules:
                    _require(scope, rule, result)
        # What follows gives the same answer on any number of threads.
        engine.run("SET threads = $1", [threads])
        resolved: list[ResolvedFetch] = []
        for fetch in _with_selected(fetches, result, snapshots):
            loaded = _loaded(list(snapshots).index(fetch.table))
            before = resolved[-1] if resolved else None
            resolved.append(resolve(engine, fetch, result, snapshots[fetch.table], loaded, before))
        return result, resolved


def _loaded(number: int) -> str:
    """The temporary table of a snapshot's scalars and addresses."""
    return f"_stored_{number}"


def _load(
    engine: Engine,
    name: str,
    number: int,
    stored: SnapshotTable,
    columns: Sequence[str],
    fetched: Sequence[str],
) -> None:
    """Load a snapshot's scalars, and make from them the table `name`, in key order and with tensors as handles."""
    schema = stored.header.schema
    axes = [axis for column in fetched for axis in named_axes(schema.tensors[column])]
    fields = stored.needed([*columns, *fetched, *axes])
    engine.load(_loaded(number), fields, stored.scan(fields))
    engine.run(
        f"CREATE TEMP TABLE {quoted(name)} AS SELECT {stored.selecting(columns, number)} "
        f"FROM {_loaded(number)} ORDER BY {', '.join(map(quoted, schema.key))}"
    )


def _with_selected(
    fetches: Sequence[FetchRequest], result: Result, snapshots: Mapping[str, SnapshotTable]
) -> list[FetchRequest]:
    """`fetches`, and a whole fetch for each selected tensor that has no fetch of its name."""
    found = {fetch.name: fetch for fetch in fetches}
    for name, handle in result.handles.items():
        table = list(snapshots)[handle.table]
        column = list(snapshots[table].header.schema.tensors)[handle.column]
        fetch = found.setdefault(name, FetchRequest(name, table, column))
        if (fetch.table, fetch.column) != (table, column):
            raise PlanError(
                f"The query selects {column!r} of {table!r} as {name!r}, but the fetch {name!r} reads "
                f"{fetch.column!r} of {fetch.table!r}. Leave one out, or rename it."
            )
    return list(found.values())


def _require(scope: Scope, rule: str, result: Result) -> None:
    """Raise `PlanError`, with the first few examples, unless `rule` holds for all rows of the result."""
    numbered = "SELECT *, row_number() OVER () - 1 AS _at FROM _plan"
    broken = f"FROM (SELECT *, (\n{rule}\n) AS _holds FROM ({numbered})) WHERE _holds IS NOT TRUE"
    total = scope.reader(f"SELECT count(*) {broken}").read_all()[0][0].as_py()
    if not total:
        return
    first = scope.reader(f"SELECT _at {broken} ORDER BY _at LIMIT {SHOWN}").read_all()[0]
    named_first = sorted(result.scalars.names, key=lambda column: column.lower() not in rule.lower())
    shown = [column for column in result.scalars.names if column in named_first[:SHOWN_COLUMNS]]
    lines = []
    for at in first.to_pylist():
        values = (f"{brief(name)[1:-1]}={brief(result.rows.table[name][at].as_py(), 40)}" for name in shown)
        lines.append(f"example {at:,}: {', '.join(values)}")
    raise PlanError(
        f"The rule {brief(rule, 200)} is false or NULL for {total:,} of {count(len(result.rows), 'example')}:\n  "
        + "\n  ".join(lines + (["..."] if total > len(lines) else []))
        + "\nCorrect the data, or leave these examples out in the query."
    )
