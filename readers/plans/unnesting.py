"""`Plan.unnest`: the plan whose examples are the steps of another's tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from featcache.format.errors import PlanError, brief, choices
from featcache.format.manifests.plan_file import INDEX, STEPS, FetchSpec, Stage
from featcache.format.memory.mapped_table import MappedTable
from featcache.format.memory.rows import Ints, bounds_of, ints_of
from featcache.readers.plans.examples import ABSENT, PlanExamples
from featcache.readers.plans.fingerprints import unnest_fingerprint
from featcache.readers.plans.steps import Steps, strides_of
from featcache.readers.snapshot.gather import references


def unnested(plan: PlanExamples, names: Sequence[str]) -> PlanExamples:
    """The steps of these tensors, with those of every fetch that has the same steps of the same rows as the first."""
    if not names:
        raise PlanError("unnest needs the name of a tensor.")
    _check(plan, names)
    name, *others = names
    specs = {name: _single(plan, name, optional=False)} | _companions(plan, name, others)
    fetches = plan.header.fetches | specs
    header = replace(
        plan.header, scalars=plan.header.scalars.append(pa.field(INDEX, pa.int64())), fetches=fetches
    )
    ends = bounds_of([stage.rows for stage in plan.header.stages])
    steps_before = np.zeros(len(ends), np.int64)

    def rows() -> Iterator[pa.Table]:
        first = 0
        for table in plan.table.scan():
            steps = np.maximum(_lengths(plan, name, table), 0)
            steps_before[:] += bounds_of(steps)[np.clip(ends - first, 0, len(table))]
            first += len(table)
            columns = dict(zip(table.column_names, table.columns, strict=True))
            columns |= {INDEX: np.zeros_like(steps), STEPS: steps}
            for each in specs:
                start = ints_of(columns.get(f"_start:{each}", pa.array(columns[INDEX])))
                columns |= {f"_start:{each}": start, f"_stop:{each}": start + 1}
            yield pa.table(columns).select(header.counted.names).filter(steps > 0)

    table = MappedTable.of(header.counted, rows(), len(plan))
    stages = [
        Stage(stage.name, steps, unnest_fingerprint(stage.fingerprint, name, sorted(specs)))
        for stage, steps in zip(header.stages, np.diff(steps_before).tolist(), strict=True)
    ]
    header = replace(header, stages=stages)
    return replace(plan, header=header, table=Steps(header, plan.sources, table))


def _check(plan: PlanExamples, names: Sequence[str]) -> None:
    fetches = plan.header.fetches
    if any(spec.single for spec in fetches.values()):
        raise PlanError(
            "This plan is unnested already. To unnest several tensors together, name all in one call."
        )
    if taken := {INDEX, STEPS} & {*plan.header.scalars.names, *fetches}:
        raise PlanError(
            f"unnest needs the name {min(taken)!r}, which the plan uses. Rename that column with AS."
        )
    for name in names:
        if name not in list(fetches):
            raise PlanError(f"The plan has no tensor {brief(name)} to unnest. {choices(name, fetches)}")
        if fetches[name].listed or fetches[name].edge:
            kind = "a list of tensors" if fetches[name].listed else "fetched with edge="
            raise PlanError(
                f"{name!r} is {kind}, and cannot be unnested. Unnest a plan that fetches it plainly."
            )
        if not plan.shapes(name)[0]:
            raise PlanError(f"{name!r} has no axes, so it has no steps. Unnest a tensor that has an axis.")


def _companions(plan: PlanExamples, name: str, others: Sequence[str]) -> dict[str, FetchSpec]:
    """The other fetches to unnest. They may be null where `name` is not."""
    optional = {
        other: False
        for other in plan.header.fetches
        if other != name and (other in others or _share_an_axis(plan, name, other))
    }
    first = 0
    for table in plan.table.scan() if optional else ():
        lengths = _lengths(plan, name, table)
        rows = ints_of(table[f"_row:{name}"], null=-1)
        for other in list(optional):
            own = _lengths(plan, other, table)
            optional[other] |= bool(((own == ABSENT) & (lengths > 0)).any())
            both = (own != ABSENT) & (lengths != ABSENT)
            unequal = np.flatnonzero(both & (own != lengths))
            if other in others and len(unequal):
                raise PlanError(
                    f"{name!r} has {lengths[unequal[0]]:,} steps in example {first + unequal[0]:,}, and {other!r} has "
                    f"{own[unequal[0]]:,}. To unnest them together, cut them to one length with fc.Fetch(span=...)."
                )
            if other not in others and (len(unequal) or (ints_of(table[f"_row:{other}"]) != rows)[both].any()):
                del optional[other]
        first += len(table)
    return {other: _single(plan, other, optional=absent) for other, absent in optional.items()}


def _share_an_axis(plan: PlanExamples, name: str, other: str) -> bool:
    """Whether both are read along the same named axis of the same snapshots."""

    def axes(fetch: str) -> list[tuple[int, int, tuple[int | str, ...]]]:
        parts = zip(plan.header.fetches[fetch].parts, plan.shapes(fetch), strict=True)
        return [(part.source, part.stride, shape[:1]) for part, shape in parts]

    spec = plan.header.fetches[other]
    named = all(isinstance(shape[0], str) for shape in plan.shapes(name))
    return named and not spec.listed and not spec.edge and axes(name) == axes(other)


def _single(plan: PlanExamples, name: str, *, optional: bool) -> FetchSpec:
    shapes = {shape[1:] for shape in plan.shapes(name)}
    ragged = optional or len(shapes) > 1 or any(isinstance(axis, str) for axis in shapes.pop())
    return replace(plan.header.fetches[name], spanned=True, single=True, ragged=ragged)


def _lengths(plan: PlanExamples, name: str, table: pa.Table) -> Ints:
    """How many steps each example of `table` fetches."""
    spec = plan.header.fetches[name]
    addresses, span, _ = references(name, spec, table)
    stored = plan.stored_lengths(name, addresses)
    start, stop = (0, stored) if span is None else (span[0], np.where(span[1] < 0, stored, span[1]))
    steps = -((start - stop) // strides_of(spec, plan.sources, addresses))
    return np.where(stored == ABSENT, ABSENT, steps)
