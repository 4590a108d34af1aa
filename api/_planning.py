"""Joins what sql/ finds and what readers/ needs into a plan's examples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from featcache._fetch import Fetch, checked
from featcache.format.errors import PlanError
from featcache.format.plan_file import Outline, Stage
from featcache.format.schema import Names
from featcache.readers.examples import Examples
from featcache.readers.fingerprints import fetch_terms, query_fingerprint, selection_fingerprint
from featcache.readers.readings import check_names, chosen_columns, whole_reading
from featcache.readers.selection import Selection
from featcache.readers.source import Source
from featcache.sql.plans import compile_plan
from featcache.sql.scope import Stored
from featcache.sql.selections import Ordering, addresses


def stored(source: Source) -> Stored:
    return Stored(source.home, source.files, source.kept)


def for_sql(tables: Mapping[str, Source | pa.Table]) -> dict[str, Stored | pa.Table]:
    return {name: stored(table) if isinstance(table, Source) else table for name, table in tables.items()}


def plan_of_snapshot(
    source: Source,
    columns: Names,
    where: str | None,
    order_by: Ordering,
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
        table = Selection.of(source, outline.stored, addresses(stored(source), where, order_by, params))
    stage = Stage(None, len(table), selection_fingerprint(table, by_key=order_by is not None))
    return Examples(replace(outline, stages=[stage]), [source], [source.home.url.rpartition("/")[2]], table)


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
    asked = {name: checked(name, given, sources) for name, given in fetch.items()}
    result, resolved = compile_plan(sql, for_sql(tables), [w for w, _ in asked.values()], rules, params)
    table, readings, terms = result.rows.select(result.scalars.names), {}, []
    for found in resolved:
        wanted, source = found.wanted, sources[found.wanted.table]
        as_stored = whole_reading(source, list(sources).index(wanted.table), wanted.column)
        reading = asked[wanted.name][1] if wanted.name in asked else as_stored
        ragged = reading.ragged or found.listed or found.optional
        readings[wanted.name] = replace(reading, listed=found.listed, ragged=ragged)
        terms.append(fetch_terms(wanted.name, source, reading, wanted.on, wanted.span))
        table |= found.columns
    check_names(result.scalars.names, readings)
    stage = Stage(None, len(table), query_fingerprint(result.scalars, len(table), result.content, terms))
    return Examples(
        Outline(result.scalars, readings, [stage], sql=sql), list(sources.values()), list(sources), table
    )


def _check_whole(source: Source, allow_partial: bool) -> None:
    if source.kept is not None and not allow_partial:
        raise PlanError(
            f"{source.home.url} was opened with partial=True, and may lack keys. Finish its build, or pass "
            "allow_partial=True for a plan that is only to be inspected."
        )
