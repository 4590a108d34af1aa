"""Joins what sql/ finds and what readers/ needs into a plan's examples."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from featcache._fetch import Fetch
from featcache.format.digest import record_bytes
from featcache.format.errors import PlanError, brief, choices, whole_number
from featcache.format.plan_file import Outline, Part, Reading, Stage
from featcache.format.rows import bounds_of, ints_of, whole
from featcache.format.scalars import is_list
from featcache.format.schema import Names, as_names
from featcache.readers.examples import Examples
from featcache.readers.readings import check_names, chosen_columns, hashed, whole_reading, with_dtype
from featcache.readers.selection import Selection
from featcache.readers.source import Source
from featcache.sql import selections
from featcache.sql.engine import Engine
from featcache.sql.plans import Compiler
from featcache.sql.references import Wanted
from featcache.sql.results import Result
from featcache.sql.scope import Stored


def stored(source: Source) -> Stored:
    return Stored(source.home, source.files, source.kept)


def plan_of_snapshot(
    source: Source,
    columns: Names,
    where: str | None,
    order_by: selections.Ordering,
    params: Mapping[str, Any] | None,
    allow_partial: bool,
) -> Examples:
    _check_whole(source, allow_partial)
    scalars, readings = chosen_columns(source, columns)
    check_names(scalars.names, readings)
    outline = Outline(scalars, readings, [])
    if where is None and order_by is None:
        table = Selection.everything(source, outline.stored)
    else:
        table = Selection.of(
            source, outline.stored, selections.addresses(stored(source), where, order_by, params)
        )
    digest = xxhash.xxh3_128()
    if order_by is None:
        digest.update(source.snapshot.order.encode())
        for name in ("position", "address"):
            digest.update(table.runs.ints(name).data)
    else:
        # By key, so that it is the same for a cache that was built in another order.
        for keys in table.showing(source.home.schema.key).scan():
            digest.update(record_bytes([whole(column) for column in keys.columns]))
    fingerprint = hashed("rows", source.snapshot.content, digest.hexdigest(), len(table), outline.stored.names)
    outline = replace(outline, stages=[Stage(None, len(table), fingerprint)])
    return Examples(outline, [source], [source.home.url.rpartition("/")[2]], table)


def plan_of_query(
    sql: str,
    tables: Mapping[str, Source | pa.Table],
    fetch: Mapping[str, Fetch],
    rules: Sequence[str],
    params: Mapping[str, Any] | None,
    allow_partial: bool,
) -> Examples:
    sources = {name: table for name, table in tables.items() if isinstance(table, Source)}
    for source in sources.values():
        _check_whole(source, allow_partial)
    readings = {name: _reading(name, given, sources) for name, given in fetch.items()}
    fetched = {table: [given.column for given in fetch.values() if given.table == table] for table in sources}
    with Engine() as engine:
        compiler = Compiler(engine, sql, rules, params)
        result = compiler.run(
            {n: stored(t) if isinstance(t, Source) else t for n, t in tables.items()}, fetched
        )
        wanted = {name: _wanted(name, given, sources[given.table], result) for name, given in fetch.items()}
        for name, handle in result.handles.items():
            if name not in fetch:
                table = list(tables)[handle.table]
                column = list(sources[table].home.schema.tensors)[handle.column]
                readings[name] = whole_reading(sources[table], list(sources).index(table), column)
                wanted[name] = Wanted(name, table, column, functools.partial(_handle_keys, name), False)
        resolved = {name: compiler.resolve(one, result) for name, one in wanted.items()}
    described = []
    for name, found in resolved.items():
        reading = readings[name]
        if reading.concat and not found.listed:
            raise PlanError(
                f"The fetch {name!r} has concat=True, but its `on` and `span` hold no lists to join."
            )
        readings[name] = replace(
            reading, listed=found.listed, ragged=reading.ragged or found.listed or found.optional
        )
        given = fetch.get(name, Fetch(wanted[name].table, wanted[name].column))
        how = [
            as_names(given.on),
            given.span and list(map(str, given.span)),
            reading.parts[0].stride,
            reading.concat,
        ]
        described.append(
            [name, sources[given.table].snapshot.content, given.column, reading.dtype, reading.pad, *how]
        )
    check_names(result.scalars.names, readings)
    rows = len(result.rows)
    fingerprint = hashed("query", result.rows.schema.names, rows, result.content, sorted(described))
    columns = functools.reduce(
        operator.or_, (r.columns for r in resolved.values()), result.rows.select(result.scalars.names)
    )
    return Examples(
        Outline(result.scalars, readings, [Stage(None, rows, fingerprint)], sql=sql),
        list(sources.values()),
        list(sources),
        columns,
    )


def _check_whole(source: Source, allow_partial: bool) -> None:
    if source.kept is not None and not allow_partial:
        raise PlanError(
            f"{source.home.url} was opened with partial=True, and may lack keys. Finish its build, or pass "
            "allow_partial=True for a plan that is only to be inspected."
        )


def _reading(name: str, fetch: Fetch, sources: Mapping[str, Source]) -> Reading:
    if not isinstance(name, str) or not isinstance(fetch, Fetch):
        raise PlanError(f"fetch maps names to fc.Fetch, not {brief(name)} to {brief(fetch)}.")
    if fetch.table not in sources:
        raise PlanError(
            f"The fetch {name!r} reads {brief(fetch.table)}, which is no snapshot in tables=. "
            f"{choices(fetch.table, sources)}"
        )
    source = sources[fetch.table]
    tensors, number = source.home.schema.tensors, list(sources).index(fetch.table)
    if fetch.column not in tensors:
        raise PlanError(
            f"The fetch {name!r} reads {brief(fetch.column)}, which is no tensor of {source.home.url}; a scalar "
            f"goes in the SELECT list. {choices(fetch.column, tensors)}"
        )
    stride, spanned = (
        whole_number(fetch.stride, f"The stride of {name!r}", 1, PlanError),
        fetch.span is not None,
    )
    if spanned and not (isinstance(fetch.span, tuple | list) and len(fetch.span) == 2):
        raise PlanError(
            f'The fetch {name!r} has span={brief(fetch.span)}. Give a pair, like ("start", "stop").'
        )
    if (spanned or stride > 1 or fetch.concat) and not tensors[fetch.column].shape:
        raise PlanError(
            f"The fetch {name!r} cuts or joins {fetch.column!r}, which has no axes. Fetch it whole."
        )
    reading = with_dtype(name, whole_reading(source, number, fetch.column), fetch.dtype, fetch.pad)
    parts = (Part(number, fetch.column, stride),)
    return replace(
        reading, parts=parts, spanned=spanned, concat=bool(fetch.concat), ragged=reading.ragged or spanned
    )


def _wanted(name: str, fetch: Fetch, source: Source, result: Result) -> Wanted:
    key, known = source.home.schema.key, result.scalars.names
    on = as_names(fetch.on) or key
    if len(on) != len(key):
        raise PlanError(
            f"The fetch {name!r} has on={fetch.on!r}, but the key of {fetch.table!r} is {key}. Name a column for each."
        )
    edges = [
        e if isinstance(e, str) else whole_number(e, f"The span of {name!r}", 0, PlanError)
        for e in fetch.span or ()
    ]
    for column in (*on, *edges):
        if isinstance(column, str) and column not in known:
            raise PlanError(
                f"The fetch {name!r} needs {column!r}, which the query does not select. {choices(column, known)}"
            )

    def values(rows: pa.Table) -> list[pa.Array]:
        return [whole(rows[c]) if isinstance(c, str) else pa.repeat(c, len(rows)) for c in (*on, *edges)]

    return Wanted(name, fetch.table, fetch.column, values, bool(edges))


def _handle_keys(name: str, rows: pa.Table) -> list[pa.Array]:
    """The key columns inside a handle, or inside each of a list of them."""
    column = whole(rows[name])
    if not is_list(column.type):
        return list(column.flatten())
    bounds = bounds_of(ints_of(pc.list_value_length(column)))
    return [
        pa.LargeListArray.from_arrays(bounds, part, mask=column.is_null())
        for part in column.flatten().flatten()
    ]
