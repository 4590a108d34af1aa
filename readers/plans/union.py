"""The columns, sources and fetches that serve several plans at once."""

from __future__ import annotations

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import PlanError, some
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.plan_file import (
    FetchColumn,
    FetchSpec,
    PlanHeader,
    reference_array,
    reference_columns,
)
from featcache.format.memory.mapped_table import large_type
from featcache.format.memory.rows import bounds_of, one_array
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.snapshot.fetches import check_names
from featcache.readers.snapshot.gather import references, split
from featcache.readers.snapshot.reader import SnapshotReader

LABELS = ("_source", "_stage")


class Union:
    """A column that is NULL throughout one plan takes its type from the others, or stands for their fetch."""

    def __init__(self, plans: Mapping[str, PlanExamples], label: str) -> None:
        """The column `label` will hold the plans' names."""
        self.plans = plans
        self._label = label
        self.sources: list[SnapshotReader] = []
        self.names: list[str] = []
        self._adopted: dict[tuple[str, int, str, str], int] = {}
        self._taken: set[str] = set()
        self._suffixes: defaultdict[str, Iterator[int]] = defaultdict(lambda: itertools.count(2))
        self._numbers = {name: list(map(self._adopt, plan.sources, plan.names)) for name, plan in plans.items()}
        (first, model), *_ = plans.items()
        for name, plan in plans.items():
            if odd := sorted(_outputs(plan) ^ _outputs(model)):
                raise PlanError(
                    f"The plans {first!r} and {name!r} differ in {some(odd)}. Give all plans the same columns "
                    "and fetches; select NULL where one has nothing."
                )
        fetched = dict.fromkeys(name for plan in plans.values() for name in plan.header.fetches)
        fetches = {name: self._spec(name) for name in fetched}
        self._firsts = {name: self._first_addresses(spec) for name, spec in fetches.items()}
        names = [name for name in model.header.scalars.names if name not in (*LABELS, *fetches)]
        # Stages keep the sources of their mixtures. A mixture has no stages, whatever its plans had.
        mixed = any("_source" in plan.header.scalars.names for plan in plans.values())
        labels = LABELS if label == "_stage" and mixed else (label,)
        fields = [*((name, self._type(name)) for name in names), *((name, pa.string()) for name in labels)]
        check_names(names, fetches)
        self.header = PlanHeader(pa.schema(fields), fetches, [])

    def adapted(self, name: str, table: pa.Table) -> pa.Table:
        """Some rows of one plan's table, as rows of the union's."""
        columns = dict(zip(table.column_names, table.columns, strict=True))
        labels = pa.repeat(pa.scalar(name, pa.string()), len(table))
        if self._label in columns:
            nested = pc.binary_join_element_wise(labels, columns[self._label].cast(pa.string()), "/")
            labels = pc.coalesce(nested, labels)
        columns[self._label] = labels
        for fetch in self.plans[name].header.fetches:
            columns |= self._references(name, fetch, table)
        schema = self.header.stored
        return pa.table([_fitted(name, columns.get(f.name), f, len(table)) for f in schema], schema.names)

    def mixed_identities(self) -> dict[str, list[CacheHeader]]:
        """For each fetch that joins identities which no one plan had joined already, a cache of each."""
        found = {}
        for name, spec in self.header.fetches.items():
            caches = _identities(spec, self.sources)
            own = [(plan.header.fetches.get(name), plan.sources) for plan in self.plans.values()]
            if all(len(_identities(one, sources)) < len(caches) for one, sources in own if one):
                found[name] = caches
        return found

    def _adopt(self, source: SnapshotReader, name: str) -> int:
        """The number of a source in the union. A new source gets a name that no other has."""
        snapshot = source.snapshot
        key = source.header.url, snapshot.version, source.content, snapshot.order
        if key not in self._adopted:
            free = name
            while free in self._taken:
                free = f"{name}_{next(self._suffixes[name])}"
            self._adopted[key] = len(self.sources)
            self._taken.add(free)
            self.names.append(free)
            self.sources.append(source)
        return self._adopted[key]

    def _type(self, column: str) -> pa.DataType:
        plans = list(self.plans.values())
        if len({plan.header.scalars.field(column).type for plan in plans}) > 1:
            plans = [plan for plan in plans if not _is_all_null(plan, column)] or plans[:1]
        schemas = [pa.schema([plan.header.scalars.field(column)]) for plan in plans]
        try:
            return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        except pa.ArrowException:
            kinds = some(list(dict.fromkeys(str(schema.field(0).type) for schema in schemas)))
            raise PlanError(f"The plans hold {column!r} in several types: {kinds}. CAST it to one.") from None

    def _parts(self, plan: str, fetch: str) -> list[FetchColumn]:
        parts = self.plans[plan].header.fetches[fetch].parts
        return [replace(part, source=self._numbers[plan][part.source]) for part in parts]

    def _spec(self, fetch: str) -> FetchSpec:
        having = {
            n: plan.header.fetches[fetch] for n, plan in self.plans.items() if fetch in plan.header.fetches
        }
        for name, plan in self.plans.items():
            if name not in having and not _is_all_null(plan, fetch):
                raise PlanError(
                    f"{fetch!r} is a tensor in the plan {next(iter(having))!r} and a scalar in {name!r}. Rename one."
                )
        fetches = list(having.values())
        parts = tuple(dict.fromkeys(part for name in having for part in self._parts(name, fetch)))
        shapes = [self.sources[part.source].header.schema.tensors[part.column].shape for part in parts]
        edges = [spec.edge for spec in fetches if spec.edge]
        for trait, values, remedy in (
            ("dtypes", [r.dtype for r in fetches], "Give each an fc.Fetch with the same dtype="),
            ("pads", [str(r.pad + 0.0) for r in fetches], "Give each an fc.Fetch with the same pad="),
            ("edges", edges, "Give each an fc.Fetch with the same edge=, or with none"),
            ("numbers of axes", [len(shape) for shape in shapes], "Give them different names"),
            (
                "forms",
                list(map(_form, fetches)),
                "Fetch lists, or unnest, in all of them or in none, with the same concat=",
            ),
        ):
            if len(distinct := list(dict.fromkeys(values))) > 1:
                raise PlanError(f"The plans fetch {fetch!r} with several {trait}: {some(distinct)}. {remedy}.")
        unlike = len(set(shapes)) > 1 or len({part.stride for part in parts}) > 1
        if fetches[0].single:
            unlike = len({shape[1:] for shape in shapes}) > 1
        ragged = unlike or len(having) < len(self.plans) or any(r.ragged for r in fetches)
        spanned = any(r.spanned for r in fetches)
        edge = edges[0] if edges else None
        return replace(fetches[0], parts=parts, ragged=ragged, spanned=spanned, edge=edge)

    def _first_addresses(self, spec: FetchSpec) -> dict[FetchColumn, int]:
        """Where each part starts, as the fetch's references count rows."""
        bounds = bounds_of([self.sources[part.source].files.rows for part in spec.parts])
        return dict(zip(spec.parts, bounds.tolist(), strict=False))

    def _references(self, name: str, fetch: str, table: pa.Table) -> dict[str, pa.Array]:
        """One plan's hidden columns, counting rows through the union's parts."""
        plan = self.plans[name]
        spec = self.header.fetches[fetch]
        own = plan.header.fetches[fetch]
        parts = self._parts(name, fetch)
        addresses, _, bounds = references(fetch, own, table)
        moved = np.full(len(addresses), -1)
        lists = bounds if spec.listed else None
        for part, at, local in split(own, plan.sources, addresses):
            moved[at] = local + self._firsts[fetch][parts[part]]
        flats = [moved]
        if spec.spanned and not own.spanned:
            # Among spans, a whole tensor runs from 0 to a null stop.
            flats += [np.zeros_like(moved), np.full_like(moved, -1)]
        absent = one_array(table[f"_row:{fetch}"]).is_null()
        return {
            column: reference_array(flat, lists, absent)
            for column, flat in zip(reference_columns(fetch, spec), flats, strict=False)
        }


def _identities(spec: FetchSpec, sources: Sequence[SnapshotReader]) -> list[CacheHeader]:
    """One cache for each identity that a fetch reads."""
    caches: dict[str, CacheHeader] = {}
    for part in spec.parts:
        header = sources[part.source].header
        caches.setdefault(json.dumps(header.identity, sort_keys=True), header)
    return list(caches.values())


def _outputs(plan: PlanExamples) -> set[str]:
    return {*plan.header.scalars.names, *plan.header.fetches} - {*LABELS}


def _is_all_null(plan: PlanExamples, column: str) -> bool:
    return all(table[column].null_count == len(table) for table in plan.table.scan())


def _form(spec: FetchSpec) -> str:
    if spec.single:
        return "one step"
    return "a joined list" if spec.concat else "a list" if spec.listed else "one tensor"


def _fitted(plan: str, column: pa.Array | pa.ChunkedArray | None, field: pa.Field, rows: int) -> pa.Array:
    if column is None or column.null_count == rows:
        return pa.nulls(rows, large_type(field.type))
    try:
        return column.cast(large_type(field.type))
    except pa.ArrowException as error:
        raise PlanError(
            f"{field.name!r} of the plan {plan!r} does not fit {field.type}, the type that the plans share "
            f"({error}). CAST it to one type in all of them."
        ) from None
