"""Whether two results for one item differ by more than another device or another batch would explain."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from featcache.format.errors import brief
from featcache.format.memory.arrays import to_numpy
from featcache.format.memory.rows import Array
from featcache.format.tensor import DTYPES, Tensor, is_float
from featcache.writers.intake.int8_errors import without_rounding

TOLERANCES = {"float64": 0.005, "float32": 0.005, "float16": 0.01, "bfloat16": 0.04}
"""For the length of the difference, as a share of the stored value's. GPUs multiply float32 with 10-bit mantissas."""
FLOAT8_TOLERANCE = 0.15
ONE_VALUE_FACTOR = 10
"""No single number may be off by more than this many tolerances, as a share of the largest."""
FLIPPED_SHARE = 0.01
"""So many integers may differ: a quantizer's codes flip where rounding decides between two."""
LEAST_DIFFERENCE = 1e-6
TELLING_VALUES = 16


@contextlib.contextmanager
def watching_precision() -> Iterator[set[str]]:
    """Collects the dtypes that torch modules return meanwhile.

    Under autocast a model's result is float32, but has the rounding noise of the half precision inside it.
    """
    torch, dtypes = sys.modules["torch"], set[str]()

    def note(module: Any, inputs: Any, output: Any) -> None:
        dtypes.add(str(getattr(output, "dtype", "")).removeprefix("torch."))

    # Compiled code calls no hooks, and warns of them.
    with (
        torch.nn.modules.module.register_module_forward_hook(note),
        torch.compiler.set_stance("force_eager"),
        warnings.catch_warnings(action="ignore"),
    ):
        yield dtypes


def tensor_difference(
    tensor: Tensor, stored: Array | None, given: Any, padded: bool, computed: Collection[str] = ()
) -> str | None:
    """How `given` differs, as the end of a sentence.

    If `padded`, named axes are as long as the batch made them. `computed` has dtypes that the encoder used.
    """
    if stored is None or given is None:
        return None if stored is given else "was None" if stored is None else "is now None"
    fresh = to_numpy(given)
    if fresh.ndim == 1 and fresh.size == stored.size:
        fresh = fresh.reshape(stored.shape)
    if fresh.shape == stored.shape:
        return _difference(tensor, stored, fresh, computed)
    sizes = list(zip(tensor.shape, stored.shape, fresh.shape, strict=False))
    if padded and fresh.ndim == stored.ndim and all(isinstance(axis, str) or a == b for axis, a, b in sizes):
        starts = tuple(slice(min(a, b)) for _, a, b in sizes)
        ends = tuple(slice(-min(a, b), None) if min(a, b) else slice(0) for _, a, b in sizes)
        found = [_difference(tensor, stored[part], fresh[part], computed) for part in (starts, ends)]
        return found[1] and found[0]
    return f"has the shape {list(fresh.shape)}, but was stored with {list(stored.shape)}"


def scalar_difference(
    stored: list[Any], fresh: list[Any], computed: Collection[str] = ()
) -> Iterator[str | None]:
    """For each row. A float is judged by the largest in its column, since it may be near 0 by chance."""
    scale = max((abs(value) for value in stored if isinstance(value, float) and np.isfinite(value)), default=0)
    for old, new in zip(stored, fresh, strict=True):
        close = _is_close(old, new, scale, computed)
        yield None if close else f"is {brief(new)}, but was stored as {brief(old)}"


def _is_close(old: Any, new: Any, scale: float, computed: Collection[str]) -> bool:
    if isinstance(old, float) and isinstance(new, float):
        tolerance = _tolerance(_precision(np.array([old, new]), 2), *computed)
        return bool(np.isclose(new, old, tolerance, tolerance * scale + LEAST_DIFFERENCE, equal_nan=True))
    if isinstance(old, dict) and isinstance(new, dict):
        old, new = list(old.values()), list(new.values())
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and not any(scalar_difference(old, new, computed))
    return bool(old == new)


def _difference(tensor: Tensor, stored: Array, fresh: Array, computed: Collection[str]) -> str | None:
    if not is_float(stored.dtype):
        flipped = int(np.count_nonzero(stored != fresh))
        return (
            f"differs in {flipped:,} of its {stored.size:,} values"
            if flipped > FLIPPED_SHARE * stored.size
            else None
        )
    precisions = [_precision(each.astype(np.float64).ravel(), TELLING_VALUES) for each in (stored, fresh)]
    tolerance = _tolerance(stored.dtype.name, *precisions, *computed)
    fresh = without_rounding(stored, fresh) if tensor.encoding == "int8" else fresh
    old, new = stored.astype(np.float64).ravel(), fresh.astype(np.float64).ravel()
    finite = np.isfinite(old) & np.isfinite(new)
    if not np.array_equal(old[~finite], new[~finite], equal_nan=True):
        return "has NaN or infinity in other places"
    old, new = old[finite], new[finite]
    if (largest := np.abs(new - old).max(initial=0)) <= LEAST_DIFFERENCE:
        return None
    share = np.linalg.norm(new - old) / max(np.linalg.norm(old), np.linalg.norm(new))
    if share <= tolerance and largest <= ONE_VALUE_FACTOR * tolerance * np.abs(old).max():
        return None
    return (
        f"differs by {share:.2%} of its size (the tolerance is {tolerance:.1%}), and one value by {largest:.3g}"
    )


def _tolerance(*dtypes: str) -> float:
    return max(FLOAT8_TOLERANCE if name.startswith("float8") else TOLERANCES.get(name, 0) for name in dtypes)


def _precision(values: Array, enough: int) -> str:
    """The narrowest dtype that holds `values`, since a model's half precision is often stored as float32."""
    # Few or round numbers fit a narrow dtype by chance.
    if len(values) >= enough and (values * 4 != np.round(values * 4)).any():
        with np.errstate(over="ignore"):
            for name in ("bfloat16", "float16"):
                if (values.astype(DTYPES[name]).astype(np.float64) == values).all():
                    return name
    return "float32"
