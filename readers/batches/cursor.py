"""How a position moves: by epochs, by restoring, and with each batch handed out."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from featcache.format.errors import PlanError, whole_number
from featcache.format.warning import warn
from featcache.readers.batches.epochs import Epochs
from featcache.readers.batches.position import at_the_start, parsed, restored, state_of
from featcache.readers.batches.stream import Stream


@dataclass
class Cursor:
    stream: Stream
    epochs: Epochs
    epoch: int = 0
    step: int = 0
    ended: bool = False
    """Whether a loop over this epoch has finished, with no `set_epoch` since."""
    resuming: bool = False
    """Whether the next pass begins at `step`, as it does once after a restore."""
    finished: dict[str, Any] | None = None
    """A restored state with no step left in its epoch, whose own plan is then not made again.

    It often could not be: a plan may rest on the losses of the epoch before. `stream` is another epoch's meanwhile.
    """

    @property
    def steps(self) -> int:
        return int(self.finished["step"]) if self.finished else self.stream.steps

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number(epoch, "epoch", 0, PlanError)
        if self.resuming and epoch < self.epoch:
            warn(
                f"set_epoch({epoch}) discards the position just restored, which is in epoch {self.epoch}. "
                "To resume, count epochs from state_dict()['epoch']."
            )
        if not (self.resuming and epoch == self.epoch):
            self.stream, self.finished = self.epochs.stream(self.stream, epoch), None
            self.epoch, self.step, self.resuming = epoch, 0, False
        self.ended = False

    def state(self) -> dict[str, Any]:
        if self.finished:
            return self.finished | {"ended": self.ended}
        state = state_of(self.stream, self.epoch, self.step, self.ended)
        return state | {"steps": self.steps} if self.epochs.plan_of else state

    def restore(self, state: Mapping[str, Any]) -> None:
        self._restore(self.stream, state)

    def _restore(self, like: Stream, state: Mapping[str, Any]) -> None:
        saved = parsed(state, like)
        finished = self.epochs.plan_of is not None and saved.get("steps") == saved["step"]
        if finished:
            stream, ended = restored(like, at_the_start(like, saved))[0], saved["ended"]
        else:
            stream, ended = restored(self.epochs.stream(like, saved["epoch"]), saved)
        self.stream, self.finished = stream, saved if finished else None
        self.epoch, self.step, self.ended, self.resuming = saved["epoch"], saved["step"], ended, True

    def move_to(self, like: Stream) -> None:
        """Go on in the stream of another world size. A restored position must hold there too."""
        if self.resuming or self.finished:
            self._restore(like, self.state())
        else:
            self.stream = self.epochs.stream(like, self.epoch)
            self.step = self.steps if self.ended else 0

    def begin(self) -> range:
        """Start a pass, and return its steps."""
        step = self.step if self.resuming else 0
        if not self.finished or step < self.steps:
            self.stream, self.finished = self.epochs.stream(self.stream, self.epoch), None
        self.step, self.ended, self.resuming = min(step, self.steps), False, False
        return range(self.step, self.steps)

    def counted(self, batches: Iterable[Any], epoch: int, steps: range) -> Iterator[Any]:
        """The `batches` of these steps. The cursor follows them unless it has been sent elsewhere meanwhile."""
        following = itertools.chain(steps[1:], itertools.repeat(steps.stop))
        for batch, step in zip(batches, following, strict=False):
            if self.epoch == epoch and not self.resuming:
                self.step, self.ended = step, False
            yield batch
        if self.epoch == epoch and not self.resuming:
            self.step, self.ended = steps.stop, True
