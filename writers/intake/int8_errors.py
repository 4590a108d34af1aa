"""What rounding to int8 does to a user's own numbers: for `smoke` to report, and for a recheck to allow."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.errors import SchemaError, log
from featcache.format.memory.int8 import encoded, numbers_of
from featcache.format.memory.rows import Array, Ints, bounds_of
from featcache.format.schema import Schema
from featcache.format.tensor import BLOCK_VALUES
from featcache.readers.display.int8_sizes import int8_sizes, saving
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.writers.event_loop import awaited
from featcache.writers.intake.batch import as_columns
from featcache.writers.intake.tensors import checked_numbers


class Int8Errors:
    """Collects the relative error of each vector along the last axis, in the int8 tensors of some batches."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._errors = defaultdict[str, list[Array]](list)
        self._tensors = {name: tensor for name, tensor in schema.tensors.items() if tensor.encoding == "int8"}

    def watching(self, encode: Callable[[Any], Any], todo: pa.Table) -> Callable[[Any], Any]:
        """`encode`, with what it returns collected. A tensor that it leaves out comes from `todo`, as in a build."""
        if not self._tensors or not callable(encode):
            return encode

        def watched(items: Any) -> Any:
            result = awaited(encode(items))
            # The build refuses a bad result itself, and names its key.
            with contextlib.suppress(SchemaError, TypeError):
                columns = as_columns(self._schema, result, "")
                for name in self._tensors:
                    if name in columns:
                        self._add(name, columns[name])
                    elif name in todo.column_names and name not in self._errors:
                        self._add(name, todo[name])
            return result

        return watched

    def _add(self, name: str, given: Any) -> None:
        flat, shapes, valid, _ = checked_numbers(self._tensors[name], given, str)
        back = numbers_of(self._tensors[name], encoded(flat, shapes, valid), shapes)
        self._errors[name].append(relative_errors(flat, back, shapes[valid]))

    def report(self, source: SnapshotReader) -> None:
        """Log the size and the error of each int8 tensor. `source` holds the rows that were collected."""
        for sizes in int8_sizes(source.header, source.files):
            errors = np.concatenate([[], *self._errors[sizes["column"]]])
            measured = "It holds no numbers but zeros, which int8 keeps."
            if len(errors):
                measured = (
                    f"Rounding changes a vector along its last axis by {np.median(errors):.2%} of its length "
                    f"at the median, and by {errors.max():.2%} at most, over {len(errors):,} measured."
                )
            log.warning("%s %s", saving(sizes), measured)


def relative_errors(given: Array, back: Array, shapes: Ints) -> Array:
    """For each vector along the last axis that is not zero: the length of its change, over its own length."""
    widths = np.repeat(shapes[:, -1], shapes[:, :-1].prod(axis=1))
    starts = bounds_of(widths[widths > 0])[:-1]
    exact = given.astype(np.float64)
    changes, lengths = (np.add.reduceat(part**2, starts) for part in (back.astype(np.float64) - exact, exact))
    errors: Array = np.sqrt(changes[lengths > 0] / lengths[lengths > 0])
    return errors


def without_rounding(stored: Array, fresh: Array) -> Array:
    """`fresh`, moved towards `stored` by as much as rounding both to int8 could have moved them apart.

    Both are the decoded value of one row, of one shape. What still differs is the encoder's doing.
    """
    old, new = stored.astype(np.float64), fresh.astype(np.float64)
    if not old.size:
        return new
    greatest = np.maximum.reduceat(
        np.maximum(abs(old), abs(new)), range(0, old.shape[-1], BLOCK_VALUES), axis=-1
    )
    # Each is within half a step of 1/127 of its block's greatest, and then rounded to the dtype: bfloat16 adds as much.
    steps = 2 if stored.dtype.name == "bfloat16" else 1.125
    allowed = np.repeat(greatest * steps / 126, BLOCK_VALUES, axis=-1)[..., : old.shape[-1]]
    moved: Array = new + np.clip(old - new, -allowed, allowed)
    return moved
