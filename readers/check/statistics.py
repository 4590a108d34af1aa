"""`plan.stats`: moments and extremes of what a plan selects, in one pass and bounded memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from featcache.format.errors import PlanError, brief, choices
from featcache.format.manifests.plan_file import FetchSpec
from featcache.format.memory.rows import Array
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.snapshot.gather import LocatedFetch

PIECE_BYTES = 8 << 20
PIECE_VALUES = 1 << 20


def statistics(examples: PlanExamples, name: str) -> dict[str, Any]:
    moments = None
    for values in _observations(examples, name):
        step = max(1, PIECE_VALUES // math.prod(values.shape[1:]))
        for at in range(0, len(values), step):
            with np.errstate(invalid="ignore", over="ignore"):
                own = _Moments.of(values[at : at + step].astype(np.float64))
                moments = own if moments is None else moments.joined(own)
    if moments is None:
        raise PlanError(f"The plan selects no values of {name!r}, so it has no statistics. Check its filter.")
    count, mean, squares, least, greatest = moments
    return {"count": count, "mean": mean, "std": np.sqrt(squares / count), "min": least, "max": greatest}


class _Moments(NamedTuple):
    """Each piece's deviations are taken from its own mean, which keeps precision where that is far from zero."""

    observations: int
    mean: Array
    squares: Array
    least: Array
    greatest: Array

    @staticmethod
    def of(values: Array) -> _Moments:
        mean = values.mean(axis=0)
        return _Moments(
            len(values), mean, ((values - mean) ** 2).sum(axis=0), values.min(axis=0), values.max(axis=0)
        )

    def joined(self, other: _Moments) -> _Moments:
        total, step = self.observations + other.observations, other.mean - self.mean
        return _Moments(
            total,
            self.mean + step * (other.observations / total),
            self.squares + other.squares + step**2 * (self.observations * other.observations / total),
            np.minimum(self.least, other.least),
            np.maximum(self.greatest, other.greatest),
        )


def _observations(examples: PlanExamples, name: str) -> Iterator[Array]:
    """Arrays whose first axis runs over observations, and whose other axes are the features."""
    header = examples.header
    if name in list(header.fetches):
        return _of_fetch(examples, name)
    if name not in header.scalars.names:
        raise PlanError(
            f"The plan has no {brief(name)}. {choices(name, [*header.scalars.names, *header.fetches])}"
        )
    kind = header.scalars.field(name).type
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        raise PlanError(f"{name!r} is {kind}. Statistics need numbers.")
    return (table[name].drop_null().to_numpy() for table in examples.table.scan())


def _of_fetch(examples: PlanExamples, name: str) -> Iterator[Array]:
    spec = examples.header.fetches[name]
    shapes = [examples.sources[part.source].header.schema.tensors[part.column].shape for part in spec.parts]
    features = {
        at: size
        for at, size in enumerate(shapes[0])
        if isinstance(size, int) and all(shape[at] == size for shape in shapes) and not (at == 0 and spec.cut)
    }
    varying = [at for at in range(len(shapes[0])) if at not in features]
    for gathered in _runs(examples, name, replace(spec, concat=False)):
        for start, stop in gathered.pieces(PIECE_BYTES):
            if varying == list(range(len(varying))):
                yield gathered.flat(start, stop).reshape(-1, *features.values())
                continue
            for array in gathered.arrays(start, stop):
                if array is not None:
                    yield array.transpose(*varying, *features).reshape(-1, *features.values())


def _runs(examples: PlanExamples, name: str, spec: FetchSpec) -> Iterator[LocatedFetch]:
    """Sizes are known only once examples are located, so each run's length follows from the one before."""
    start, length = 0, 1
    while start < len(examples):
        rows = examples.table.take(np.arange(start, min(start + length, len(examples))))
        yield (gathered := LocatedFetch(name, spec, examples.sources, rows, "once"))
        start, length = start + length, max(1, min(4 * length, length * PIECE_BYTES // max(1, gathered.size)))
