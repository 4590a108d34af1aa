"""What `plan.batches` returns: a stream and a position in it."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from featcache.format.errors import count
from featcache.readers.batches.cursor import Cursor, read
from featcache.readers.batches.epochs import Epochs, PlanOfEpoch, announced
from featcache.readers.batches.options import StreamOptions, check_names
from featcache.readers.batches.order import Order
from featcache.readers.batches.stream import Stream
from featcache.readers.plans.examples import PlanExamples


class Batches:
    """One rank's batches of one epoch, as `Plan.batches` and `fc.batches` return them.

    Each loop over it starts at step 0, or once from a restored position. `set_epoch` goes to another epoch.
    """

    def __init__(self, stream: Stream, plan_of: PlanOfEpoch | None = None) -> None:
        self._cursor = Cursor(stream, Epochs(plan_of), advances=False)

    @property
    def _stream(self) -> Stream:
        return self._cursor.stream

    @property
    def _order(self) -> Order:
        return self._cursor.order

    def __len__(self) -> int:
        """The steps of this epoch, the same on every rank."""
        return self._cursor.steps

    @property
    def dropped(self) -> int:
        """How many examples an epoch leaves out, over all ranks."""
        return self._order.dropped()

    @property
    def repeated(self) -> int:
        """How many examples an epoch gives a second time, over all ranks."""
        return self._order.repeated(self._stream.options.world_size)

    def __getitem__(self, step: int) -> Any:
        """The batch of any step. The position does not move."""
        step = operator.index(step)
        if not -len(self) <= step < len(self):
            raise IndexError(f"An epoch has {count(len(self), 'step')}, so there is no step {step}.")
        if step % len(self) < self._order.first:
            raise IndexError(
                f"Steps before {self._order.first} had another global batch, and cannot be read again."
            )
        return self._stream.batch(self._order, step % len(self))

    def __iter__(self) -> Iterator[Any]:
        return self._cursor.walk(read)

    def table(self, start: int = 0, stop: int | None = None) -> pa.Table:
        """The examples of all ranks in steps `start` to `stop` of this epoch, for `fc.query`.

        It has the plan's scalar columns, `_step`, `_rank`, `_position` and `_repeat`. No tensor is read.
        """
        steps = range(len(self))[start:stop]
        return self._stream.table(self._order, range(max(steps.start, self._order.first), steps.stop))

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. A position just restored in that epoch is kept."""
        self._cursor.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """A few JSON values, the same on every rank. It counts the batches that have been handed out."""
        return self._cursor.state()

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> list[str]:
        """Have the next loop continue from `state`, with any world size at the same global batch.

        `strict=False` also accepts corrected values and another global batch, and returns what it accepted.
        """
        return self._cursor.restore(state, strict)


def batches_of(examples: PlanExamples, **options: Any) -> Batches:
    """`options` are those of `Plan.batches`, not yet checked."""
    check_names(options)
    return Batches(announced(Stream.of(examples, StreamOptions(**options))))


def stream_of(examples: PlanExamples, options: Mapping[str, Any], rank: int, world_size: int) -> Stream:
    return batches_of(examples, **{**options, "rank": rank, "world_size": world_size})._stream
