"""Where a run is in its stream, and how that moves: by epochs, by restoring, and with each batch handed out."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from featcache.format.errors import PlanError, log, whole_number
from featcache.format.warning import warn
from featcache.readers.batches.epochs import LAP, Epochs
from featcache.readers.batches.order import Earlier, Order
from featcache.readers.batches.position import BEGUN, at_the_start, parsed, restored, state_of
from featcache.readers.batches.stream import Stream

MOST_LOOKS = 100
"""A program that takes the first batch this often, and never a second, is training on that batch."""

ReadSteps = Callable[["Cursor", range], Iterator[Any]]
"""Gives the batches of some steps, in the epoch of a cursor that nothing else moves."""


@dataclass(frozen=True)
class Position:
    epoch: int = 0
    step: int = 0
    ended: bool = False
    """Whether a loop over this epoch has finished, with no `set_epoch` since."""
    earlier: Earlier = ()
    named: bool = False
    """Whether `set_epoch` has been called since the last loop."""
    restored: tuple[dict[str, Any], bool] | None = None
    """The state that the next loop continues, and whether it was restored strictly."""
    finished: dict[str, Any] | None = None
    """A restored state with no step left. Its epoch's plan, which may rest on old losses, is not made again."""
    looks: int = 0
    """How many loops in a row have started here and taken at most one batch."""


@dataclass
class Loop:
    """How far one loop has come. A loop that takes at most one batch is a *look*, and does not move the run."""

    start: Position
    before: Position
    """Where the run is if this loop is only a look."""
    taken: int = 0
    ended: bool = False
    open: bool = False

    @property
    def position(self) -> Position:
        start = self.start
        if not (self.taken or self.ended):
            return start
        return Position(
            start.epoch, start.step + self.taken, self.ended, start.earlier, finished=start.finished
        )

    @property
    def settled(self) -> Position:
        """The position, with a look not counted."""
        return self.position if self.taken > 1 or self.ended else self.before

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"open": False}


class Cursor:
    """One run's position. A cursor that `advances` goes to the next epoch when one loop follows another."""

    def __init__(self, stream: Stream, epochs: Epochs, *, advances: bool) -> None:
        self.first = stream
        """The stream of epoch 0, as it was made for this rank."""
        self.latest = stream
        """The stream of the epoch that was needed last. Other epochs take their options from it."""
        self.epochs = epochs
        self.advances = advances
        self.stride = 1
        """What advancing adds to the epoch."""
        self.told = False
        """Whether the program has ever chosen the position, by `set_epoch` or by restoring."""
        self.loop = Loop(Position(), Position())
        self._jumps = 0
        self._order: tuple[Stream, int, Earlier, Order] | None = None

    @property
    def stream(self) -> Stream:
        self.latest = self.epochs.stream(self.latest, self.loop.start.epoch)
        return self.latest

    @property
    def order(self) -> Order:
        """Kept between calls, since the order of buckets takes a sort to work out."""
        stream = self.stream
        at = self.loop.start
        if self._order is None or self._order[0] is not stream or self._order[1:3] != (at.epoch, at.earlier):
            self._order = stream, at.epoch, at.earlier, stream.order(at.epoch).after(at.earlier)
        return self._order[3]

    @property
    def steps(self) -> int:
        finished = self.loop.start.finished
        return int(finished["step"]) if finished else len(self.order)

    @property
    def shuffles(self) -> bool:
        """Whether each epoch is meant to have other batches."""
        return self.latest.options.shuffle != "none" or self.epochs.plan_of is not None

    @property
    def varies(self) -> bool:
        """Whether epochs can differ in length."""
        return self.epochs.vary(self.latest)

    def jump(self, position: Position) -> None:
        """Go to `position`. Loops that are under way no longer move the cursor."""
        self.loop = Loop(position, position)
        self._jumps += 1

    def copy_at(self, position: Position) -> Cursor:
        other = copy.copy(self)
        other.jump(position)
        return other

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number(epoch, "epoch", 0, PlanError)
        at = self.loop.settled
        self.told = True
        if at.restored and epoch == at.epoch:
            self.jump(replace(at, ended=False, named=True, looks=0))
            return
        if at.restored and epoch < at.epoch % LAP:
            warn(
                f"set_epoch({epoch}) discards the position just restored, which is in epoch {at.epoch}. "
                "To resume, count epochs from state_dict()['epoch']."
            )
        self.latest = self.epochs.stream(self.latest, epoch)
        self.jump(Position(epoch, named=True))

    def state(self, *, with_begun: bool = True) -> dict[str, Any]:
        """`with_begun` adds what lets the state be restored under a changed plan. That reads the plan's keys once."""
        at = self.loop.position
        if at.finished:
            return at.finished | {"ended": at.ended}
        step = min(at.step, self.steps)
        state = state_of(self.stream, at.epoch, step, at.ended, at.earlier)
        if self.epochs.plan_of:
            state["steps"] = self.steps
        if with_begun and (BEGUN in at.restored[0] if at.restored else at.epoch or step):
            state[BEGUN] = list(self.epochs.begun.of(self.stream.examples, self.order, step))
        return state

    def restore(self, state: Mapping[str, Any], strict: bool = True) -> list[str]:
        """Have the next loop continue from `state`. Return the changes that were accepted, and log them."""
        accepted = self._restore(self.latest, parsed(state, self.latest), strict)
        self.told = True
        if accepted:
            log.warning("The position was restored although %s.", "; ".join(accepted))
        return accepted

    def _restore(self, like: Stream, saved: dict[str, Any], strict: bool) -> list[str]:
        at = Position(saved["epoch"], saved["step"], saved["ended"], restored=(saved, strict))
        if self.epochs.plan_of and saved.get("steps") == saved["step"]:
            found = restored(like, at_the_start(like, saved), self.epochs.begun, strict)
            at = replace(at, finished=saved)
        else:
            found = restored(self.epochs.stream(like, at.epoch), saved, self.epochs.begun, strict)
            at = replace(at, step=found.step, ended=found.ended, earlier=found.earlier)
        self.latest = found.stream
        self.jump(at)
        return found.accepted

    def placed(self) -> Cursor:
        """This cursor, in the stream of the rank that the process now has. A restored position must hold there too."""
        if not (self.advances and self.epochs.peers) or (first := self.epochs.peers.stream()) is self.first:
            return self
        at = self.loop.settled
        if at.restored:
            self._restore(first, *at.restored)
            self.jump(replace(self.loop.start, ended=self.loop.start.ended and at.ended, named=at.named))
        else:
            self.latest = first
            self.jump(at if at.finished else replace(at, step=0, earlier=()))
            if at.ended:
                self.jump(replace(self.loop.start, step=self.steps))
        self.first = first
        return self

    def next_loop(self) -> Loop:
        """The loop that comes next; or a refusal, if that loop could repeat an order or leave the other ranks."""
        at = self.loop.settled
        start = self._next_start(at)
        before = at if at.restored else start
        return Loop(start, replace(before, named=False, looks=before.looks + 1))

    def _next_start(self, at: Position) -> Position:
        if not self.advances:
            return at if at.restored else Position(at.epoch)
        if at.looks >= MOST_LOOKS and self.shuffles:
            raise PlanError(
                f"{at.looks} loops in a row have stopped near the start of epoch {at.epoch}, and this one would give "
                "the same batches again. Keep one iterator for many steps, or call set_epoch before each loop."
            )
        if not at.ended and (at.restored or not at.step):
            return at
        cut_short = not at.ended and at.step < self.steps
        if cut_short and not self.shuffles:
            return Position(at.epoch)
        if self.shuffles and self.latest.options.world_size > 1 and not at.restored:
            if cut_short:
                raise PlanError(
                    f"The last loop left epoch {at.epoch} early, and this rank cannot tell whether the others did. "
                    "Call set_epoch on every rank before each loop."
                )
            if self.epochs.peers:
                self.epochs.peers.await_end(at.epoch)
        return Position(at.epoch + self.stride)

    def walk(self, read: ReadSteps) -> Iterator[Any]:
        """One loop, which begins when its first batch is asked for. The position counts the batches handed out."""
        nested = self.loop.open and self.loop.taken > 1
        loop = (self.copy_at(Position(self.loop.start.epoch)) if nested else self).next_loop()
        epoch = loop.start.epoch
        source = self.copy_at(loop.start)
        steps = range(loop.start.step, source.steps)
        if not nested:
            self.loop = loop
            self.latest = source.latest
        jumps = self._jumps
        guarded = self.advances and self.shuffles
        peers = self.epochs.peers if guarded else None
        loop.open = True
        try:
            for batch in read(source, steps) if steps else ():
                if loop.taken:
                    if nested and guarded:
                        raise PlanError(
                            f"Another loop over epoch {epoch} is still open, and this one would repeat its batches. "
                            "Give this loop a Loader of its own, or call set_epoch before it."
                        )
                    # A look since this loop's last batch has put itself in this loop's place.
                    if jumps == self._jumps:
                        self.loop = loop
                loop.taken += 1
                if peers and loop.taken == len(steps):
                    peers.report_end(epoch)
                yield batch
            loop.taken = len(steps)
            loop.ended = True
            if peers:
                peers.report_end(epoch)
        finally:
            loop.open = False


def read(source: Cursor, steps: range) -> Iterator[Any]:
    """The `ReadSteps` that gives NumPy batches."""
    return source.stream.batches(source.order, steps)
