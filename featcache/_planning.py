"""Making a plan's examples: `sql/` finds the rows, and `readers/` describes how to read them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from featcache._fetch import Fetch, checked
from featcache.format.errors import PlanError
from featcache.format.manifests.plan_file import PlanHeader, Stage, reference_columns
from featcache.format.memory.mapped_table import MappedTable
from featcache.format.schema import Names
from featcache.readers.plans.dataset_rows import DatasetRows
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.plans.fingerprints import fetch_terms, query_fingerprint, selection_fingerprint
from featcache.readers.plans.selection import Selection
from featcache.readers.snapshot.fetches import check_names, chosen_columns, whole_fetch
from featcache.readers.snapshot.reader import PartialView, SnapshotReader
from featcache.sql.plans.compile import compile_plan
from featcache.sql.plans.selections import Ordering, addresses
from featcache.sql.query.scope import SnapshotTable
from featcache.writers.upkeep.lineage import check_in_step


def stored(source: SnapshotReader) -> SnapshotTable:
    return SnapshotTable(source.header, source.files, source.kept)


def for_sql(
    tables: Mapping[str, SnapshotReader | pa.Table], sql: str = ""
) -> dict[str, SnapshotTable | pa.Table]:
    """The tables as `sql/` takes them. Snapshots that are out of step with each other are refused.

    A UNION without a JOIN matches no rows by key, so its snapshots may have seen different items.
    """
    stacked = re.search(r"\bUNION\b", sql, re.IGNORECASE) and not re.search(r"\bJOIN\b", sql, re.IGNORECASE)
    check_in_step([table for table in tables.values() if isinstance(table, SnapshotReader)], by_key=not stacked)
    return {
        name: stored(table) if isinstance(table, SnapshotReader) else table for name, table in tables.items()
    }


def plan_of_snapshot(
    source: SnapshotReader,
    columns: Names,
    where: str | None,
    order_by: Ordering,
    params: Mapping[str, Any] | None,
    allow_partial: bool,
) -> PlanExamples:
    check_whole(source, allow_partial)
    scalars, fetches = chosen_columns(source, columns)
    check_names(scalars.names, fetches)
    header = PlanHeader(scalars, fetches, [])
    table = _selection(source, header.stored, where, order_by, params)
    stage = Stage(None, len(table), _fingerprint(table))
    return PlanExamples(
        replace(header, stages=[stage]), [source], [source.header.url.rpartition("/")[2]], table
    )


def _selection(
    source: SnapshotReader,
    schema: pa.Schema,
    where: str | None,
    order_by: Ordering,
    params: Mapping[str, Any] | None,
) -> Selection:
    if where is None and order_by is None:
        if isinstance(source, DatasetRows):
            return Selection(source, schema, source.runs, len(source), "dataset")
        return Selection.everything(source, schema, "storage")
    found = addresses(stored(source), where, order_by, params)
    if order_by is not None:
        return Selection.of(source, schema, found)
    if isinstance(source, DatasetRows):
        return Selection.of(source, schema, source.in_order(found), "dataset")
    return Selection.of(source, schema, found, "storage")


def _fingerprint(table: Selection) -> str:
    if isinstance(table.source, DatasetRows) and table.order == "dataset":
        return table.source.fingerprint(table)
    return selection_fingerprint(table, by_key=table.order == "asked")


def plan_of_query(
    sql: str,
    tables: Mapping[str, SnapshotReader | pa.Table],
    fetch: Mapping[str, Fetch],
    rules: Sequence[str],
    params: Mapping[str, Any] | None,
    allow_partial: bool,
) -> PlanExamples:
    sources = {name: table for name, table in tables.items() if isinstance(table, SnapshotReader)}
    for source in sources.values():
        check_whole(source, allow_partial)
    asked = {name: checked(name, given, sources) for name, given in fetch.items()}
    result, resolved = compile_plan(sql, for_sql(tables, sql), [w for w, _ in asked.values()], rules, params)
    columns = {name: (result.rows, name) for name in result.scalars.names}
    fetches = {}
    terms = []
    for found in resolved:
        wanted = found.wanted
        source = sources[wanted.table]
        as_stored = whole_fetch(source, list(sources).index(wanted.table), wanted.column)
        spec = asked[wanted.name][1] if wanted.name in asked else as_stored
        ragged = spec.ragged or found.listed or found.optional
        fetches[wanted.name] = replace(spec, listed=found.listed, ragged=ragged)
        terms.append(fetch_terms(wanted.name, source, spec, wanted.on, wanted.span))
        hidden = zip(reference_columns(wanted.name, spec), found.columns.schema.names, strict=True)
        columns |= {name: (found.columns, role) for name, role in hidden}
    table = MappedTable.beside(columns)
    check_names(result.scalars.names, fetches)
    stage = Stage(None, len(table), query_fingerprint(result.scalars, len(table), result.content, terms))
    return PlanExamples(
        PlanHeader(result.scalars, fetches, [stage], sql=sql), list(sources.values()), list(sources), table
    )


def check_whole(source: SnapshotReader, allow_partial: bool) -> None:
    if isinstance(source.snapshot, PartialView) and not isinstance(source, DatasetRows) and not allow_partial:
        raise PlanError(
            f"{source.header.url} was opened with partial=True, and may lack keys. Finish its build, or pass "
            "allow_partial=True for a plan that is only to be inspected."
        )
