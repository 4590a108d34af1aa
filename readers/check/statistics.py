"""`plan.stats`: the moments, extremes and quantiles of what a plan selects, in bounded memory."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from featcache.format.errors import PlanError, brief, choices
from featcache.format.manifests.plan_file import FetchSpec, reference_array, reference_columns
from featcache.format.memory.rows import Array
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.plans.steps import strides_of
from featcache.readers.snapshot.gather import LocatedFetch, references
from featcache.readers.tensors.spans import row_end

PIECE_BYTES = 8 << 20
PIECE_VALUES = 1 << 20
LEVEL_VALUES = 1 << 22
"""The number of values in one level of a sketch, over all its features."""
MOST_KEPT = 1 << 17
MOST_FEATURES = 2_048
"""The features of one pass. More take further passes, since keeping fewer values of each would be too inexact."""


def statistics(examples: PlanExamples, name: str, quantiles: Any) -> dict[str, Any]:
    shares = None if quantiles is None else _shares(quantiles)
    moments = None
    sketch = None
    for values in _pieces(examples, name):
        with np.errstate(invalid="ignore", over="ignore"):
            own = _Moments.of(values.astype(np.float64))
            moments = own if moments is None else moments.joined(own)
        if shares is not None:
            sketch = sketch or Sketch(own.mean.size, values.dtype)
            sketch.add(values.reshape(len(values), -1)[:, :MOST_FEATURES])
    if moments is None:
        raise PlanError(f"The plan selects no values of {name!r}, so it has no statistics. Check its filter.")
    count, mean, squares, least, greatest = moments
    found = {"count": count, "mean": mean, "std": np.sqrt(squares / count), "min": least, "max": greatest}
    if shares is None or sketch is None:
        return found
    parts = [sketch.quantiles(shares.ravel())]
    error = sketch.error()
    dtype = sketch.dtype
    for first in range(MOST_FEATURES, mean.size, MOST_FEATURES):
        sketch = Sketch(mean.size, dtype)
        for values in _pieces(examples, name):
            sketch.add(values.reshape(len(values), -1)[:, first : first + MOST_FEATURES])
        parts.append(sketch.quantiles(shares.ravel()))
    estimates = np.concatenate(parts, axis=1).reshape((*shares.shape, *mean.shape))
    # The extremes are known exactly, and a NaN spoils a quantile as it does a mean.
    estimates[shares == 0] = least
    estimates[shares == 1] = greatest
    return found | {"quantiles": np.where(np.isnan(least), np.nan, estimates)[()], "quantile_error": error}


def _shares(quantiles: Any) -> Array:
    with contextlib.suppress(TypeError, ValueError):
        shares = np.asarray(quantiles)
        if (
            shares.dtype.kind in "iuf"
            and shares.ndim < 2
            and shares.size
            and ((shares >= 0) & (shares <= 1)).all()
        ):
            return shares.astype(np.float64)
    raise PlanError(f"quantiles is {brief(quantiles)}. Give shares from 0 to 1, like [0.01, 0.99].")


def _pieces(examples: PlanExamples, name: str) -> Iterator[Array]:
    for values in _observations(examples, name):
        step = max(1, PIECE_VALUES // math.prod(values.shape[1:]))
        yield from (values[at : at + step] for at in range(0, len(values), step))


class _Moments(NamedTuple):
    """The moments of some observations. `squares` sums deviations from their own mean, which keeps precision."""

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
        total = self.observations + other.observations
        step = other.mean - self.mean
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
    # A single step is read as a span of one. Each is one observation either way.
    spec = replace(spec, concat=False, single=False)
    shapes = examples.shapes(name)
    features = {
        at: size
        for at, size in enumerate(shapes[0])
        if isinstance(size, int)
        and all(shape[at] == size for shape in shapes)
        and not (at == 0 and examples.header.fetches[name].cut)
    }
    varying = [at for at in range(len(shapes[0])) if at not in features]
    for gathered in _runs(examples, name, spec):
        for start, stop in gathered.pieces(PIECE_BYTES):
            if varying == list(range(len(varying))):
                yield gathered.flat(start, stop).reshape(-1, *features.values())
                continue
            for array in gathered.arrays(start, stop):
                if array is not None:
                    yield array.transpose(*varying, *features).reshape(-1, *features.values())


def _runs(examples: PlanExamples, name: str, spec: FetchSpec) -> Iterator[LocatedFetch]:
    """Runs of examples of about `PIECE_BYTES`. The size of each run decides how many examples the next run has."""
    start = 0
    length = 1
    while start < len(examples):
        rows = examples.table.take(np.arange(start, min(start + length, len(examples))))
        if spec.edge:
            rows = _inside(examples, name, spec, rows)
        own = replace(spec, listed=False, edge=None) if spec.edge else spec
        yield (gathered := LocatedFetch(name, own, examples.sources, rows, "once"))
        start += length
        length = max(1, min(4 * length, length * PIECE_BYTES // max(1, gathered.size)))


def _inside(examples: PlanExamples, name: str, spec: FetchSpec, rows: pa.Table) -> pa.Table:
    """The references of `rows`, one to a row, with their spans cut to the steps that are stored."""
    addresses, span, _ = references(name, spec, rows)
    assert span is not None
    stored = np.maximum(examples.stored_lengths(name, addresses), 0)
    start, stop = span[0], np.where(span[1] == row_end(spec.edge), stored, span[1].clip(0, stored))
    start = np.minimum(np.where(start < 0, start % strides_of(spec, examples.sources, addresses), start), stop)
    return pa.table([reference_array(addresses), start, stop], reference_columns(name, spec))


class Sketch:
    """Estimates quantiles. Whenever twice `kept` values wait, they are sorted and every second one goes up a level.

    A value at level n stands for 2 ** n observations. Two runs that meet at a level are merged and halved in the same
    way. Halving at level n moves any rank by at most 2 ** n, and the sum of those moves bounds the error.
    """

    def __init__(self, features: int, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype
        # float32 holds all the narrower dtypes exactly, and is the one that NumPy sorts fastest everywhere.
        self._held = np.dtype(np.float32) if dtype.itemsize < 4 else dtype
        self._kept = min(MOST_KEPT, LEVEL_VALUES // min(features, MOST_FEATURES))
        self._waiting: Array | None = None
        self._levels: dict[int, Array] = {}
        self._halvings: dict[int, int] = {}
        self._count = 0

    def add(self, values: Array) -> None:
        """`values` has a row for each observation, and a column for each feature."""
        room = 2 * self._kept
        if self._waiting is None:
            self._waiting = np.empty((values.shape[1], room), self._held)
        while len(values):
            first = self._count % room
            some = values[: room - first]
            values = values[room - first :]
            self._waiting[:, first : first + len(some)] = some.T
            self._count += len(some)
            if not self._count % room:
                self._halve(self._waiting, 0)

    def _halve(self, values: Array, level: int) -> None:
        values.sort(axis=1)
        self._halvings[level] = self._halvings.get(level, 0) + 1
        # Taking odd and even places in turn makes most of the error cancel.
        half = values[:, (self._halvings[level] + level) % 2 :: 2]
        if level + 1 in self._levels:
            self._halve(np.concatenate([self._levels.pop(level + 1), half], axis=1), level + 1)
        else:
            self._levels[level + 1] = half.copy()

    def error(self) -> float:
        """The most by which the rank of a quantile can be off, as a share of all observations."""
        return sum(times << level for level, times in self._halvings.items()) / max(1, self._count - 1)

    def quantiles(self, shares: Array) -> Array:
        """A row for each share. Between two ranks the value is interpolated, as `np.quantile` does it."""
        assert self._waiting is not None
        runs = self._levels | {0: self._waiting[:, : self._count % (2 * self._kept)]}
        weights = np.concatenate([np.full(run.shape[1], 1 << level) for level, run in runs.items()])
        ranks = shares * (self._count - 1)
        wanted = np.stack([np.floor(ranks), np.ceil(ranks)])
        found = []
        for feature in range(len(self._waiting)):
            values = np.concatenate([run[feature] for run in runs.values()])
            order = np.argsort(values)
            found.append(values[order[np.searchsorted(np.cumsum(weights[order]), wanted, "right")]])
        low, high = np.stack(found, axis=2).astype(np.float64)
        with np.errstate(invalid="ignore"):
            part = (ranks - wanted[0])[:, None]
            return np.asarray(np.where(low == high, low, low * (1 - part) + high * part))
