"""`plan.stats`: moments and extremes of what a plan selects, in one pass and bounded memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.errors import PlanError, brief, choices
from featcache.format.rows import Array
from featcache.readers.examples import Examples
from featcache.readers.gather import Gathered

PIECE_BYTES = 8 << 20
PIECE_VALUES = 1 << 20


def statistics(examples: Examples, name: str) -> dict[str, Any]:
    count, features = 0, None
    for values in _values(examples, name):
        if features is None:
            features = values.shape[1:]
            mean, squares = np.zeros(features), np.zeros(features)
            least, greatest = np.full(features, np.inf), np.full(features, -np.inf)
        step = max(1, PIECE_VALUES // int(np.prod(features)))
        for part in (values[at : at + step].astype(np.float64) for at in range(0, len(values), step)):
            # Merging each piece's own moments keeps precision where the mean is far from zero.
            own, total = part.mean(axis=0), count + len(part)
            squares = squares + ((part - own) ** 2).sum(axis=0) + (own - mean) ** 2 * count * len(part) / total
            mean, count = mean + (own - mean) * len(part) / total, total
            least, greatest = np.minimum(least, part.min(axis=0)), np.maximum(greatest, part.max(axis=0))
    if not count:
        raise PlanError(f"The plan selects no values of {name!r}, so it has no statistics. Check its filter.")
    return {"count": count, "mean": mean, "std": np.sqrt(squares / count), "min": least, "max": greatest}


def _values(examples: Examples, name: str) -> Iterator[Array]:
    """Arrays whose first axis runs over observations, and whose other axes are the features."""
    outline = examples.outline
    if name in outline.scalars.names:
        kind = outline.scalars.field(name).type
        if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
            raise PlanError(f"{name!r} is {kind}. Statistics need numbers.")
        yield from (table[name].drop_null().to_numpy() for table in examples.table.scan())
        return
    if name not in outline.readings:
        raise PlanError(
            f"The plan has no {brief(name)}. {choices(name, [*outline.scalars.names, *outline.readings])}"
        )
    reading = replace(outline.readings[name], concat=False)
    shapes = [examples.sources[p.source].home.schema.tensors[p.column].shape for p in reading.parts]
    varying = [
        at
        for at, axis in enumerate(zip(*shapes, strict=True))
        if len(set(axis)) > 1 or isinstance(axis[0], str)
    ]
    if 0 not in varying and (
        reading.spanned or outline.readings[name].concat or any(p.stride > 1 for p in reading.parts)
    ):
        varying.insert(0, 0)
    fixed = [at for at in range(len(shapes[0])) if at not in varying]
    features = [int(shapes[0][at]) for at in fixed]
    start, length = 0, 1
    while start < len(examples):
        positions = np.arange(start, min(start + length, len(examples)))
        gathered = Gathered(name, reading, examples.sources, examples.table.take(positions), "once")
        if varying in ([], [0]):
            yield gathered.flat().reshape(-1, *features)
        else:
            arrays = gathered.examples(0, len(positions))[name]
            for array in (a for listed in arrays for a in listed or []) if reading.listed else arrays:
                if array is not None:
                    yield array.transpose(varying + fixed).reshape(-1, *features)
        start, length = start + length, max(1, min(4 * length, length * PIECE_BYTES // max(1, gathered.size)))
