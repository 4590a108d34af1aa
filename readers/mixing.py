"""Plans made of plans: mixtures and stages."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from featcache.format.errors import PlanError, some
from featcache.format.mapped import CHUNK_ROWS, Mapped
from featcache.format.plan_file import Drawn, Outline, Part, Reading, Stage, reference_array, reference_columns
from featcache.format.rows import bounds_of
from featcache.readers.examples import Examples
from featcache.readers.gather import references, split
from featcache.readers.permutation import key_of, permute
from featcache.readers.readings import hashed
from featcache.readers.source import Source

LABELS = ("_source", "_stage")


def mixed(
    plans: Mapping[str, tuple[Examples, Fraction]], rows: int, seed: int, before: Mapping[str, Drawn]
) -> Examples:
    counts = dict(zip(plans, _shares([weight for _, weight in plans.values()], rows), strict=True))
    starts = {}
    for name, (plan, _) in plans.items():
        starts[name] = before.get(name, Drawn(0, seed, plan.outline.fingerprint))
        if starts[name].fingerprint != plan.outline.fingerprint:
            raise PlanError(f"{name!r} is another plan than it was in the mixture before. Give it a new name.")
        if counts[name] and not len(plan):
            raise PlanError(f"{name!r} has no examples to draw. Give it a weight of 0, or leave it out.")
    union = _Union({name: plan for name, (plan, _) in plans.items()}, "_source")

    def pieces() -> Iterator[pa.Table]:
        # Draw k of n is due at (k + 1/2) / n. Each piece takes the draws that are due in one interval.
        parts = max(1, -(-rows // CHUNK_ROWS))
        for part in range(parts):
            tables, times = [], []
            for name, (plan, _) in plans.items():
                total, start = counts[name], starts[name]
                draws = np.arange(*((2 * total * edge + parts - 1) // (2 * parts) for edge in (part, part + 1)))
                if len(draws):
                    lap, index = np.divmod(start.rows + draws, len(plan))
                    key = key_of(start.seed, xxhash.xxh3_64_intdigest(name.encode()), lap)
                    tables.append(union.adapted(name, plan.table.take(permute(index, len(plan), key))))
                    times.append((draws + 0.5) / total)
            if tables:
                yield pa.concat_tables(tables).take(np.argsort(np.concatenate(times), kind="stable"))

    described = [
        [name, start.fingerprint, start.seed, start.rows, counts[name]] for name, start in starts.items()
    ]
    drawn = {name: replace(start, rows=start.rows + counts[name]) for name, start in starts.items()}
    return union.examples(pieces(), [Stage(None, rows, hashed("mix", described))], {**before, **drawn})


def _shares(weights: Sequence[Fraction], rows: int) -> list[int]:
    """Whole numbers that add up to `rows`: the largest remainders are rounded up, the earlier among equals."""
    exact = [weight * rows / sum(weights) for weight in weights]
    counts = [math.floor(share) for share in exact]
    for at in sorted(range(len(exact)), key=lambda at: counts[at] - exact[at])[: rows - sum(counts)]:
        counts[at] += 1
    return counts


def staged(plans: Mapping[str, Examples]) -> Examples:
    union, stages, drawn, fingerprint = _Union(plans, "_stage"), [], dict[str, Drawn](), ""
    for name, plan in plans.items():
        for inner in plan.outline.stages:
            label = name if inner.name is None else f"{name}/{inner.name}"
            fingerprint = hashed("stage", fingerprint, label, inner.fingerprint)
            stages.append(Stage(label, inner.rows, fingerprint))
        drawn |= plan.outline.drawn
    pieces = (union.adapted(name, table) for name, plan in plans.items() for table in plan.table.scan())
    return union.examples(pieces, stages, drawn)


class _Union:
    """The columns, sources and fetches that serve several plans at once."""

    def __init__(self, plans: Mapping[str, Examples], label: str) -> None:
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
        try:
            schemas = [plan.outline.scalars for plan in plans.values()]
            scalars = pa.unify_schemas(schemas, promote_options="permissive")
        except pa.ArrowException as error:
            raise PlanError(f"The plans' columns differ in type ({error}). CAST them to one type.") from None
        # A mixture has no stages, whatever its plans had.
        labels = [n for n in LABELS if n == label or (n == "_source" and n in scalars.names)]
        fields = [*(f for f in scalars if f.name not in LABELS), *((name, pa.string()) for name in labels)]
        self._outline = Outline(pa.schema(fields), {n: self._reading(n) for n in model.outline.readings}, [])

    def _adopt(self, source: Source, name: str) -> int:
        for number, known in enumerate(self._sources):
            if known is source or (known.home.url == source.home.url and known.snapshot == source.snapshot):
                return number
        names = (name, *(f"{name}_{suffix}" for suffix in range(2, len(self._names) + 2)))
        self._names.append(next(free for free in names if free not in self._names))
        self._sources.append(source)
        return len(self._sources) - 1

    def _parts(self, plan: str, fetch: str) -> list[Part]:
        parts = self._plans[plan].outline.readings[fetch].parts
        return [replace(part, source=self._numbers[plan][part.source]) for part in parts]

    def _reading(self, fetch: str) -> Reading:
        readings = [plan.outline.readings[fetch] for plan in self._plans.values()]
        parts = tuple(dict.fromkeys(part for plan in self._plans for part in self._parts(plan, fetch)))
        shapes = [self._sources[part.source].home.schema.tensors[part.column].shape for part in parts]
        traits: dict[str, list[object]] = {
            "number of axes": [len(shape) for shape in shapes],
            "pad": [str(r.pad + 0.0) for r in readings],
        }
        traits |= {name: [getattr(r, name) for r in readings] for name in ("dtype", "listed", "concat")}
        for trait, values in traits.items():
            if len(distinct := list(dict.fromkeys(values))) > 1:
                raise PlanError(
                    f"The plans fetch {fetch!r} with another {trait}: {some(distinct)}. Make them agree."
                )
        ragged = any(reading.ragged for reading in readings) or len(set(shapes)) > 1
        return replace(readings[0], parts=parts, ragged=ragged, spanned=any(r.spanned for r in readings))

    def adapted(self, name: str, table: pa.Table) -> pa.Table:
        """Some rows of one plan's table, as rows of the union's."""
        plan, columns = self._plans[name], dict(zip(table.column_names, table.columns, strict=True))
        columns.setdefault("_source", pa.nulls(len(table), pa.string()))
        labels = pa.repeat(pa.scalar(name, pa.string()), len(table))
        if self._label in plan.outline.scalars.names:
            inner = columns[self._label].cast(pa.string())
            labels = pc.coalesce(pc.binary_join_element_wise(labels, inner, "/"), labels)
        columns[self._label] = labels
        for fetch, reading in self._outline.readings.items():
            own, firsts = (
                plan.outline.readings[fetch],
                bounds_of([self._sources[p.source].files.rows for p in reading.parts]),
            )
            addresses, span, bounds = references(fetch, own, table)
            moved, parts = np.full(len(addresses), -1), self._parts(name, fetch)
            for part, at, local in split(own, plan.sources, addresses):
                moved[at] = local + firsts[reading.parts.index(parts[part])]
            values = [moved, *(span or (np.zeros_like(moved), np.full_like(moved, -1)))]
            absent = columns[f"_row:{fetch}"].is_null().combine_chunks()
            for column, flat in zip(reference_columns(fetch, reading), values, strict=False):
                columns[column] = reference_array(flat, bounds if reading.listed else None, absent)
        schema = self._outline.stored
        return pa.table([columns[column] for column in schema.names], schema.names).cast(schema)

    def examples(self, pieces: Iterator[pa.Table], stages: list[Stage], drawn: dict[str, Drawn]) -> Examples:
        outline = replace(self._outline, stages=stages, drawn=drawn)
        return Examples(outline, self._sources, self._names, Mapped.of(outline.stored, pieces))


def _outputs(plan: Examples) -> set[str]:
    scalars = {name for name in plan.outline.scalars.names if name not in LABELS}
    return scalars | {f"fetch {name}" for name in plan.outline.readings}
