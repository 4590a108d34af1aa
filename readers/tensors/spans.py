"""Which steps of each value a span takes, as runs of steps that lie together, and where int8 runs are stored."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from featcache.format.errors import PlanError
from featcache.format.manifests.plan_file import MOST_STEPS_OUTSIDE
from featcache.format.memory.int8 import decode
from featcache.format.memory.numpy_int8 import run_bytes
from featcache.format.memory.rows import Buffer, Flags, Ints, bounds_of, counting
from featcache.format.tensor import BLOCK_VALUES, DTYPES, MOST_VALUE_BYTES, Tensor, line_bytes

FARTHEST = 1 << 61


def row_end(edge: str | None) -> int:
    """The stop that stands for the end of the row. With an `edge`, -1 is a stop like any other."""
    return -(1 << 63) if edge else -1


@dataclass(frozen=True, slots=True)
class Span:
    """Every `stride`-th step of the first axis, from each start to its stop. No `edges` means the whole axis."""

    edges: tuple[Ints, Ints] | None = None
    stride: int = 1
    edge: str | None = None
    """What a step outside the row becomes: "repeat" or "pad". None refuses it."""


@dataclass(frozen=True, slots=True)
class SpanSteps:
    """Value i gets `lengths[i]` steps, from runs `bounds[i]` to `bounds[i + 1]`.

    Run j is `counts[j]` steps of value `owners[j]`, from step `firsts[j]`. A step outside the row is the nearest
    one inside. With an `edge`, the steps from `inside[i, 0]` to `inside[i, 1]` are those that lie in the row.
    """

    lengths: Ints
    bounds: Ints
    owners: Ints | slice
    firsts: Ints
    counts: Ints
    inside: Ints | None = None


@dataclass(frozen=True, slots=True)
class Int8Steps:
    """Run i lies in `sizes[i]` stored bytes, which begin `skips[i]` bytes into its value."""

    skips: Ints
    sizes: Ints
    _dtype: str
    _widths: Ints
    _counts: Ints
    _unwanted: Ints
    """How many numbers come before each run in its first block."""

    @staticmethod
    def of(tensor: Tensor, shapes: Ints, firsts: Ints, steps: Ints) -> Int8Steps:
        """Run i is `steps[i]` steps of the first axis, from `firsts[i]`, of a value of shape `shapes[i]`."""
        if len(tensor.shape) == 1:
            # A step is one number, so a run can begin inside a block. It is read from that block's scale on.
            before = firsts % BLOCK_VALUES
            skips = line_bytes(firsts - before)
            unwanted = before * (steps > 0)
            widths = counts = unwanted + steps
        else:
            widths = shapes[:, -1]
            lines = shapes[:, 1:-1].prod(axis=1)
            unwanted = np.zeros_like(steps)
            skips = firsts * lines * line_bytes(widths)
            counts = steps * lines * widths
        return Int8Steps(skips, run_bytes(widths, counts), tensor.dtype, widths, counts, unwanted)

    def decoded(self, stored: Buffer) -> tuple[Buffer, Ints, Ints]:
        """From the runs' stored bytes, end to end: bytes of the declared dtype, and each run's start and size."""
        flat = decode(stored, self._widths, self._counts, DTYPES[self._dtype])
        starts = bounds_of(self._counts)[:-1] + self._unwanted
        counts = self._counts - self._unwanted
        return flat.view(np.uint8), starts * flat.itemsize, counts * flat.itemsize


def steps_of(span: Span, stored: Ints, valid: Flags, step_bytes: Ints, what: str) -> SpanSteps:
    """`stored` holds the length of each value. `what` names the column in errors."""
    start, stop = _checked(span, stored, valid, what)
    stride = min(span.stride, 2 * FARTHEST)
    lengths = stop - start if stride == 1 else -((start - stop) // stride)
    if span.edge is None and stride == 1:
        return SpanSteps(lengths, np.arange(len(lengths) + 1), slice(None), start, lengths)
    low = np.clip(-(start // stride), 0, lengths)
    high = np.clip(-((start - stored) // stride), low, lengths)
    _check_outside(span, stored, lengths - (high - low), step_bytes, what)
    joined = np.maximum(high - low - 1, 0) * (stride == 1)
    runs = np.maximum(lengths - joined, 1)
    owners = np.repeat(np.arange(len(runs)), runs)
    slots = counting(runs)
    steps = slots + joined[owners] * (slots > low[owners])
    firsts = np.clip(start[owners] + steps * stride, 0, np.maximum(stored - 1, 0)[owners])
    counts = (lengths > 0)[owners] + joined[owners] * (slots == low[owners])
    inside = np.stack([low, high], axis=1) if span.edge else None
    return SpanSteps(lengths, bounds_of(runs), owners, firsts, counts, inside)


def _checked(span: Span, stored: Ints, valid: Flags, what: str) -> tuple[Ints, Ints]:
    if span.edges is None:
        return np.zeros_like(stored), stored
    start, stop = span.edges
    stop = np.where(stop == row_end(span.edge), stored, stop)
    if not valid.all():
        start, stop = start * valid, stop * valid
    least, most = (-FARTHEST + 1, FARTHEST - 1) if span.edge else (0, stored)
    if (wrong := (start < least) | (start > stop) | (stop > most)).any():
        at = int(wrong.argmax())
        raise PlanError(
            f"The span {start[at]} to {stop[at]} is outside {what}, whose first axis has {stored[at]:,} steps "
            "there. A span is half-open and counts from 0."
        )
    return start, stop


def _check_outside(span: Span, stored: Ints, outside: Ints, step_bytes: Ints, what: str) -> None:
    if span.edge == "repeat" and ((stored == 0) & (outside > 0)).any():
        raise PlanError(
            f'A span with edge="repeat" falls on a row of {what} that has no steps, so there is none to repeat. '
            'Use edge="pad", or leave such rows out.'
        )
    if (outside > np.minimum(MOST_STEPS_OUTSIDE, MOST_VALUE_BYTES // np.maximum(step_bytes, 1))).any():
        raise PlanError(
            f"A span reaches {outside.max():,} steps outside its row of {what}. The limit is "
            f"{MOST_STEPS_OUTSIDE:,} steps and {MOST_VALUE_BYTES:,} bytes. Check the span's start and stop."
        )
