"""Whether two results for one item differ by more than another device or another batch would explain.

A difference is measured as a share of the *spread*, which is how much rows differ from each other. The size of the
values does not count, since a large offset says nothing about an item.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from featcache.format.errors import brief
from featcache.format.memory.rows import Array
from featcache.format.schema import Schema
from featcache.format.tensor import DTYPES, is_float
from featcache.writers.intake.int8_errors import without_rounding

Results = Mapping[int, Mapping[str, Any]]
"""Rows by their ordinal in the work list. A tensor is a NumPy array, and any other value is Python's."""

TOLERANCES = {"float64": 0.005, "float32": 0.005, "float16": 0.01, "bfloat16": 0.04}
"""As shares of the spread. GPUs multiply float32 with 10-bit mantissas."""
FLOAT8_TOLERANCE = 0.15
FLIPPED_TOLERANCE = 0.01
"""For integers, since a quantizer's codes flip where rounding decides between two."""
BATCH_TOLERANCE = 0.04
BATCH_FLIPPED_TOLERANCE = 0.1
"""What the batch may do to an encoder, which may compute in bfloat16 whatever it returns."""
ONE_PLACE_FACTOR = 10
"""No single vector along the last axis, such as one token's, may be off by more than this many tolerances."""
NOISE_FACTOR = 2
STEPS = {"float64": 2**-16, "float32": 2**-16, "float16": 2**-10, "bfloat16": 2**-7}
"""The distance from 1 to the next number that counts as another. Long sums in float32 are off by many bits."""
FLOAT8_STEP = 2**-2
LEAST_STEP = 1e-6
MOST_PEERS = 8


class Yardstick:
    """Judges other results against the `base` results, with all that is known of the encoder's own noise."""

    def __init__(self, schema: Schema, base: Results, peers: Results) -> None:
        """`peers` give the spread. They are results for the same items, and may include others."""
        self._schema = schema
        self._base = base
        self._peers = peers
        self.computed: set[str] = set()
        """The dtypes in which the encoder was seen to compute."""
        self._noise = defaultdict[str, dict[int, Array]](dict)
        """By column and ordinal: the largest shares seen for the whole value and for one place in it."""
        self._unstable: set[tuple[str, int]] = set()
        """The values whose shape, or anything but whose numbers, changed by noise."""
        self._spreads: dict[tuple[str, int], float] = {}

    def add_noise(self, results: Results) -> None:
        """Take what `results` differ by for the encoder's own noise."""
        for ordinal in results.keys() & self._base.keys():
            for name, new in self._base[ordinal].items():
                if _mismatch(old := results[ordinal].get(name), new):
                    self._unstable.add((name, ordinal))
                    continue
                shares = self._shares(name, ordinal, self._errors(name, old, new))
                self._noise[name][ordinal] = np.maximum(shares, self._noise[name].get(ordinal, 0))

    def difference(self, other: Results, *, batched: bool = False) -> tuple[int, str] | None:
        """The ordinal of the first row of `other` that differs, and how. If `batched`, only the batch is another."""
        ordinals = [ordinal for ordinal in self._base if ordinal in other]
        for ordinal in ordinals:
            for name, new in self._base[ordinal].items():
                if (name, ordinal) in self._unstable:
                    continue
                text = _mismatch(other[ordinal].get(name), new)
                if text := text or self._too_far(name, ordinal, other[ordinal], batched):
                    return ordinal, f"the column {name!r} {text}"
        for name, tensor in self._schema.tensors.items():
            noisy = any(shares.any() for shares in self._noise[name].values())
            if not is_float(DTYPES[tensor.dtype]) and not noisy:
                pairs = [(other[at].get(name), self._base[at].get(name)) for at in ordinals]
                if text := _replacement([pair for pair in pairs if not _mismatch(*pair)]):
                    return ordinals[0], f"the column {name!r} {text}"
        return None

    def _too_far(self, name: str, ordinal: int, row: Mapping[str, Any], batched: bool) -> str | None:
        given = self._base[ordinal][name]
        old, new = _numbers(row.get(name)), _numbers(given)
        if np.array_equal(old, new := new.reshape(old.shape)):
            return None
        noises = np.array([*self._noise[name].values()] or [np.zeros(2)])
        own = self._noise[name].get(ordinal, noises[0])[0]
        noise = NOISE_FACTOR * np.array([max(own, noises[:, 0].mean()), noises[:, 1].max()])
        if self._is_exact(name):
            flipped = (old != new) & ~self._tied(row, old.shape)
            tolerance = max(BATCH_FLIPPED_TOLERANCE if batched else FLIPPED_TOLERANCE, noise[0])
            if self._shares(name, ordinal, flipped)[0] <= tolerance:
                return None
            return f"differs in {np.count_nonzero(old != new):,} of its {old.size:,} values"
        precisions = {_precision(old), _precision(new)}
        if (tensor := self._schema.tensors.get(name)) and tensor.encoding == "int8":
            new = without_rounding(old, new)
        errors = np.maximum(self._errors(name, old, new) - _steps(old, precisions), 0)
        least = max(_tolerance(precisions | self.computed), BATCH_TOLERANCE if batched else 0)
        shares = self._shares(name, ordinal, errors)
        tolerances = np.maximum(noise, [least, ONE_PLACE_FACTOR * least])
        if (shares <= tolerances).all():
            return None
        if not tensor:
            return f"is {brief(given)}, and not {brief(row[name])}"
        worst = 0 if shares[0] > tolerances[0] else 1
        return (
            f"differs{' in one place' if worst else ''} by {shares[worst]:.1%} of what rows differ by (the tolerance "
            f"is {tolerances[worst]:.1%})"
        )

    def _is_exact(self, name: str) -> bool:
        """Whether the column holds integers, which are equal or not, and never near."""
        tensor = self._schema.tensors.get(name)
        return tensor is not None and not is_float(DTYPES[tensor.dtype])

    def _errors(self, name: str, one: Any, other: Any) -> Array:
        """The difference in each number, for two values of the same size."""
        first = _numbers(one)
        second = _numbers(other).reshape(first.shape)
        return np.asarray(first != second if self._is_exact(name) else abs(_finite(first) - _finite(second)))

    def _shares(self, name: str, ordinal: int, errors: Array) -> Array:
        """As shares of the spread: the error of the whole value, and that of its worst place."""
        if not errors.any():
            return np.zeros(2)
        if (name, ordinal) not in self._spreads:
            self._spreads[name, ordinal] = self._spread(name, ordinal)
        worst = np.sqrt(np.square(errors, dtype=float).mean(axis=-1) if errors.ndim > 1 else errors**2.0).max()
        return np.asarray(np.array([_size(errors), worst]) / self._spreads[name, ordinal])

    def _spread(self, name: str, ordinal: int) -> float:
        own = _numbers(self._peers[ordinal].get(name))
        distances = []
        for row in itertools.islice(self._peers.values(), MOST_PEERS):
            if (peer := _numbers(row.get(name))).ndim == own.ndim:
                both = tuple(map(slice, np.minimum(own.shape, peer.shape)))
                if distance := _size(self._errors(name, own[both], peer[both])):
                    distances.append(distance)
        if self._is_exact(name):
            return float(np.median(distances or [1]))
        if distances:
            # Two rows lie further from each other than either does from the mean of all.
            return float(np.median(distances) / np.sqrt(2))
        values = _finite(own)
        return (values.size and float(values.std())) or _size(values) or LEAST_STEP

    def _tied(self, row: Mapping[str, Any], shape: tuple[int, ...]) -> Array:
        """The places of top-k ids that rounding decides, going by a column of sorted scores of the same shape."""
        for scores in row.values() if shape and shape[-1] > 1 else ():
            if isinstance(scores, np.ndarray) and scores.shape == shape and is_float(scores.dtype):
                values = _finite(scores)
                precisions = {_precision(scores)}
                # The last place may tie with a score that was left out.
                gaps = -np.diff(values, append=values[..., -1:])
                if (gaps >= 0).all() and gaps.any():
                    noise = _steps(scores, precisions) + _tolerance(precisions | self.computed) * values.std()
                    with_next = gaps <= 2 * noise
                    with_next[..., 1:] |= with_next[..., :-1].copy()
                    return np.asarray(with_next)
        return np.zeros(shape, bool)


def _mismatch(old: Any, new: Any) -> str | None:
    """How `new` differs from `old` in anything but the size of its numbers, as the end of a sentence."""
    if not isinstance(old, np.ndarray) and not isinstance(new, np.ndarray):
        if _without_floats(old) != _without_floats(new):
            return f"is {brief(new)}, and not {brief(old)}"
    elif old is None or new is None:
        return "is no longer None" if old is None else "is now None"
    elif old.shape != new.shape and not (new.ndim == 1 and new.size == old.size):
        return f"has the shape {list(new.shape)}, and not {list(old.shape)}"
    first, second = (_numbers(value).ravel() for value in (old, new))
    if is_float(first.dtype) and is_float(second.dtype):
        odd = ~(np.isfinite(first) & np.isfinite(second))
        if not np.array_equal(first[odd].astype(float), second[odd].astype(float), equal_nan=True):
            return "has NaN or infinity in other places"
    return None


def _replacement(pairs: list[tuple[Any, Any]]) -> str | None:
    """An integer that gave way to another in several rows, as an end token does. Rounding flips are not so regular."""
    rows = [(old.ravel(), new.ravel()) for old, new in pairs if old is not None and old.size]
    if len(rows) < 2:
        return None
    for edge in (0, -1):
        (was, now), *others = {(old[edge], new[edge]) for old, new in rows}
        if was != now and not others:
            return f"{'ends' if edge else 'begins'} with {now}, and not {was}, in each row that was compared"
    replaced = np.concatenate([np.unique(old[old != new]) for old, new in rows])
    values, counts = np.unique(replaced, return_counts=True)
    for was in values[counts > 1]:
        now, *others = np.unique(np.concatenate([new[old == was] for old, new in rows]))
        if not others:
            return f"has {now} in place of each {was}"
    return None


def _without_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_floats(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_without_floats(each) for each in value]
    return float if isinstance(value, float) else value


def _numbers(value: Any) -> Array:
    """A tensor as it is, and the floats that any other value holds."""
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, dict | list | tuple):
        return np.concatenate([[], *map(_numbers, value.values() if isinstance(value, dict) else value)])
    return np.array([value] if isinstance(value, float) else [])


def _finite(values: Array) -> Array:
    return np.asarray(np.nan_to_num(values.astype(float), nan=0, posinf=0, neginf=0))


def _size(errors: Array) -> float:
    """The share of flags that are set, or the root mean square of numbers."""
    if not errors.size:
        return 0
    return float(errors.mean() if errors.dtype == bool else np.sqrt(np.square(errors).mean()))


def _steps(values: Array, precisions: Iterable[str]) -> Array:
    """What each value would move by if it had been rounded the other way."""
    step = max(STEPS.get(name, FLOAT8_STEP) for name in precisions)
    sizes = abs(_finite(values))
    return np.asarray(np.maximum(np.ldexp(step / 2, np.frexp(sizes)[1]) * np.sign(sizes), LEAST_STEP))


def _tolerance(dtypes: Iterable[str]) -> float:
    return max(FLOAT8_TOLERANCE if name.startswith("float8") else TOLERANCES.get(name, 0) for name in dtypes)


def _precision(values: Array) -> str:
    """The dtype that `values` were rounded to, since a model's half precision is often stored as float32."""
    if is_float(values.dtype) and values.dtype.itemsize == 1:
        return values.dtype.name
    numbers = _finite(values)
    if values.dtype.name != "bfloat16" and (numbers != np.round(numbers)).any():
        fractions = np.frexp(numbers)[0]
        for name in ("bfloat16", "float16"):
            # Round numbers fit a narrow dtype by chance, but do not need the last of its bits.
            units = fractions * (2 / STEPS[name])
            if (units == np.round(units)).all() and (units % 2).any():
                return name
    return values.dtype.name if values.dtype.name in STEPS else "float32"
