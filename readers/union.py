"""The columns, sources and fetches that serve several plans at once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import PlanError, some
from featcache.format.mapped import Mapped, roomy
from featcache.format.plan_file import Drawn, Outline, Part, Reading, Stage, reference_array, reference_columns
from featcache.format.rows import bounds_of, whole
from featcache.readers.examples import Examples
from featcache.readers.gather import references, split
from featcache.readers.readings import check_names
from featcache.readers.source import Source

LABELS = ("_source", "_stage")


class Union:
    """A column that is NULL throughout one plan takes its type from the others, or stands for their fetch."""

    def __init__(self, plans: Mapping[str, Examples], label: str) -> None:
        """The column `label` will hold the plans' names."""
        self._plans, self._label = plans, label
        self._sources: list[Source] = []
        self._names: list[str] = []
        self._numbers = {name: list(map(self._adopt, plan.sources, plan.names)) for name, plan in plans.items()}
        (first, model), *_ = plans.items()
        for name, plan in plans.items():
            if odd := sorted(_outputs(plan) ^ _outputs(model)):
                raise PlanError(
                    f"The plans {first!r} and {name!r} differ in {some(odd)}. Give all plans the same columns "
                    "and fetches; select NULL where one has nothing."
                )
        readings = {name: self._reading(name) for plan in plans.values() for name in plan.outline.readings}
        names = [name for name in model.outline.scalars.names if name not in (*LABELS, *readings)]
        # Stages keep the sources of their mixtures. A mixture has no stages, whatever its plans had.
        mixed = any("_source" in plan.outline.scalars.names for plan in plans.values())
        labels = LABELS if label == "_stage" and mixed else (label,)
        fields = [*((name, self._type(name)) for name in names), *((name, pa.string()) for name in labels)]
        check_names(names, readings)
        self._outline = Outline(pa.schema(fields), readings, [])

    def adapted(self, name: str, table: pa.Table) -> pa.Table:
        """Some rows of one plan's table, as rows of the union's."""
        columns = dict(zip(table.column_names, table.columns, strict=True))
        labels = pa.repeat(pa.scalar(name, pa.string()), len(table))
        if self._label in columns:
            nested = pc.binary_join_element_wise(labels, columns[self._label].cast(pa.string()), "/")
            labels = pc.coalesce(nested, labels)
        columns[self._label] = labels
        for fetch in self._plans[name].outline.readings:
            columns |= self._references(name, fetch, table)
        schema = self._outline.stored
        return pa.table([_fitted(name, columns.get(f.name), f, len(table)) for f in schema], schema.names)

    def examples(self, pieces: Iterator[pa.Table], stages: list[Stage], drawn: dict[str, Drawn]) -> Examples:
        """The plan whose rows are `pieces`, each from `adapted`."""
        outline = replace(self._outline, stages=stages, drawn=drawn)
        return Examples(outline, self._sources, self._names, Mapped.of(outline.stored, pieces))

    def _adopt(self, source: Source, name: str) -> int:
        for number, known in enumerate(self._sources):
            if known is source or (known.home.url == source.home.url and known.snapshot == source.snapshot):
                return number
        names = (name, *(f"{name}_{suffix}" for suffix in range(2, len(self._names) + 2)))
        self._names.append(next(free for free in names if free not in self._names))
        self._sources.append(source)
        return len(self._sources) - 1

    def _type(self, column: str) -> pa.DataType:
        plans = list(self._plans.values())
        if len({plan.outline.scalars.field(column).type for plan in plans}) > 1:
            plans = [plan for plan in plans if not _is_all_null(plan, column)] or plans[:1]
        schemas = [pa.schema([plan.outline.scalars.field(column)]) for plan in plans]
        try:
            return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        except pa.ArrowException:
            kinds = some(list(dict.fromkeys(str(schema.field(0).type) for schema in schemas)))
            raise PlanError(f"The plans hold {column!r} in several types: {kinds}. CAST it to one.") from None

    def _parts(self, plan: str, fetch: str) -> list[Part]:
        parts = self._plans[plan].outline.readings[fetch].parts
        return [replace(part, source=self._numbers[plan][part.source]) for part in parts]

    def _reading(self, fetch: str) -> Reading:
        having = {
            n: plan.outline.readings[fetch] for n, plan in self._plans.items() if fetch in plan.outline.readings
        }
        for name, plan in self._plans.items():
            if name not in having and not _is_all_null(plan, fetch):
                raise PlanError(
                    f"{fetch!r} is a tensor in the plan {next(iter(having))!r} and a scalar in {name!r}. Rename one."
                )
        readings = list(having.values())
        parts = tuple(dict.fromkeys(part for name in having for part in self._parts(name, fetch)))
        shapes = [self._sources[part.source].home.schema.tensors[part.column].shape for part in parts]
        for trait, values, remedy in (
            ("dtypes", [r.dtype for r in readings], "Give each an fc.Fetch with the same dtype="),
            ("pads", [str(r.pad + 0.0) for r in readings], "Give each an fc.Fetch with the same pad="),
            ("numbers of axes", [len(shape) for shape in shapes], "Give them different names"),
            (
                "forms",
                list(map(_form, readings)),
                "Fetch lists in all of them or in none, with the same concat=",
            ),
        ):
            if len(distinct := list(dict.fromkeys(values))) > 1:
                raise PlanError(f"The plans fetch {fetch!r} with several {trait}: {some(distinct)}. {remedy}.")
        unlike = len(set(shapes)) > 1 or len({part.stride for part in parts}) > 1
        ragged = unlike or len(having) < len(self._plans) or any(r.ragged for r in readings)
        return replace(readings[0], parts=parts, ragged=ragged, spanned=any(r.spanned for r in readings))

    def _references(self, name: str, fetch: str, table: pa.Table) -> dict[str, pa.Array]:
        """One plan's hidden columns, counting rows through the union's parts."""
        plan, reading = self._plans[name], self._outline.readings[fetch]
        own, parts = plan.outline.readings[fetch], self._parts(name, fetch)
        firsts = bounds_of([self._sources[part.source].files.rows for part in reading.parts])
        addresses, span, bounds = references(fetch, own, table)
        moved = np.full(len(addresses), -1)
        for part, at, local in split(own, plan.sources, addresses):
            moved[at] = local + firsts[reading.parts.index(parts[part])]
        # Among spans, a whole tensor runs from 0 to a null stop.
        flats = [moved, *(span or (np.zeros_like(moved), np.full_like(moved, -1)))]
        absent = whole(table[f"_row:{fetch}"]).is_null()
        return {
            column: reference_array(flat, bounds if reading.listed else None, absent)
            for column, flat in zip(reference_columns(fetch, reading), flats, strict=False)
        }


def _outputs(plan: Examples) -> set[str]:
    return {*plan.outline.scalars.names, *plan.outline.readings} - {*LABELS}


def _is_all_null(plan: Examples, column: str) -> bool:
    return all(table[column].null_count == len(table) for table in plan.table.scan())


def _form(reading: Reading) -> str:
    return "a joined list" if reading.concat else "a list" if reading.listed else "one tensor"


def _fitted(plan: str, column: pa.Array | pa.ChunkedArray | None, field: pa.Field, rows: int) -> pa.Array:
    if column is None or column.null_count == rows:
        return pa.nulls(rows, roomy(field.type))
    try:
        return column.cast(roomy(field.type))
    except pa.ArrowException as error:
        raise PlanError(
            f"{field.name!r} of the plan {plan!r} does not fit {field.type}, the type that the plans share "
            f"({error}). CAST it to one type in all of them."
        ) from None
