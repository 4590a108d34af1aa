"""How a position moves: by epochs, by restoring, and with each batch handed out."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from featcache.format.errors import PlanError, whole_number
from featcache.readers.batches.position import restored, state_of
from featcache.readers.batches.stream import Stream


@dataclass
class Cursor:
    stream: Stream
    epoch: int = 0
    step: int = 0
    ended: bool = False
    """Whether a loop over this epoch has finished, with no `set_epoch` since."""
    resuming: bool = False
    """Whether the next pass begins at `step`, as it does once after a restore."""

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number(epoch, "epoch", 0, PlanError)
        if self.resuming and epoch < self.epoch:
            warnings.warn(
                f"set_epoch({epoch}) discards the position just restored, which is in epoch {self.epoch}. "
                "To resume, count epochs from state_dict()['epoch'].",
                stacklevel=3,
            )
        if not (self.resuming and epoch == self.epoch):
            self.epoch, self.step, self.resuming = epoch, 0, False
        self.ended = False

    def state(self) -> dict[str, Any]:
        return state_of(self.stream, self.epoch, self.step, self.ended)

    def restore(self, state: Mapping[str, Any]) -> None:
        self.stream, self.epoch, self.step, self.ended = restored(self.stream, state)
        self.resuming = True

    def move_to(self, stream: Stream) -> None:
        """Go on in the stream of another world size. A restored position must hold there too."""
        if self.resuming:
            self.stream = restored(stream, self.state())[0]
        else:
            self.stream, self.step = stream, stream.steps if self.ended else 0

    def begin(self) -> range:
        """Start a pass, and return its steps."""
        self.step, self.ended, self.resuming = self.step if self.resuming else 0, False, False
        return range(self.step, self.stream.steps)

    def counted(self, batches: Iterable[Any], epoch: int, steps: range) -> Iterator[Any]:
        """The `batches` of these steps. The cursor follows them unless it has been sent elsewhere meanwhile."""
        step = steps.start
        for batch in batches:
            step = min(step + steps.step, steps.stop)
            if self.epoch == epoch and not self.resuming:
                self.step, self.ended = step, False
            yield batch
        if self.epoch == epoch and not self.resuming:
            self.step, self.ended = steps.stop, True
