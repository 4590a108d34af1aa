"""A dataset's cursor, which its loaders and their workers follow.

A DataLoader tells a dataset nothing about its loops. So the main process posts the position on a board, the first
worker of each loop moves it on as a loop in the main process would, and the board is told how far the loop came.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import pickle
import sys
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from typing import IO, Any

from featcache.format.errors import PlanError
from featcache.format.memory.mapped_table import for_workers
from featcache.format.storage.scratch import no_room
from featcache.readers.batches.cursor import Cursor, Loop, Position, ReadSteps
from featcache.readers.batches.stream import Stream

NOTICE_BYTES = 1 << 16
"""The start of a board's file holds the notice. Pickles of streams follow."""


class SharedCursor:
    """The main process's side."""

    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self.board = Board(cursor)
        self.followers: weakref.WeakSet[Cursor] = weakref.WeakSet()
        self.lent = False
        """Whether a follower has read since this cursor last moved."""
        self.read_ahead = 0
        """How many batches a loader asks of its workers before it hands one out. Each one handed out adds one."""
        self._in_worker: WorkerCursor | None = None

    def current(self) -> Cursor:
        """The cursor, brought up to date with the workers and with the rank."""
        self.claim()
        with self.board.notice() as notice:
            if notice.name:
                self.cursor.loop = notice.loop
        first = self.cursor.first
        if self.cursor.placed().first is not first:
            self.board.post(self.cursor)
        return self.cursor

    def claim(self) -> None:
        """Ranks that were forked or spawned from one process must not move each other."""
        if self.board.owner != os.getpid():
            self.board = Board(self.cursor)

    def follower(self) -> Cursor:
        """A cursor that moves by itself, and also obeys this one's `set_epoch` and `restore`."""
        at = self.current().loop.settled
        # What the program chose, by restoring or by `set_epoch`, was for the loaders that have read since.
        cursor = self.cursor.copy_at(at if at.restored and not self.lent else Position(at.epoch))
        cursor.told = self.cursor.told and not self.lent
        self.followers.add(cursor)
        return cursor

    def set_epoch(self, epoch: int) -> None:
        for cursor in self.current(), *self.followers:
            cursor.placed().set_epoch(epoch)
        self._moved()

    def state(self) -> dict[str, Any]:
        cursor = self.current()
        with self.board.notice() as notice:
            if notice.name or self.lent:
                raise PlanError(
                    "The Dataset cannot tell how many batches its loader has handed out. Save the state_dict() of a "
                    "featcache.torch.Loader or of torchdata's StatefulDataLoader."
                )
        return cursor.state()

    def restore(self, state: Mapping[str, Any], strict: bool, *, held_back: bool) -> list[str]:
        """A loader may have `held_back` the state until its loop began. A `set_epoch` meanwhile then applies to it."""
        before = self.current().loop.settled
        accepted = self.cursor.restore(state, strict)
        if held_back and before.named:
            self.cursor.set_epoch(before.epoch)
        for follower in self.followers:
            follower.placed().jump(self.cursor.loop.start)
            follower.latest = self.cursor.latest
            follower.told = True
        self._moved()
        return accepted

    def walk(self, read: ReadSteps) -> Iterator[Any]:
        """A loop in the main process. Workers that come after it start from where it stopped."""
        cursor = self.current()
        self._moved()
        # A loop that is open at exit is closed when modules have lost their names.
        exiting = sys.is_finalizing
        try:
            yield from cursor.walk(read)
        finally:
            if not exiting() and self.board.is_own:
                self.board.post(cursor)

    def _moved(self) -> None:
        self.lent = False
        self.board.post(self.cursor)

    def in_worker(self, number: int, workers: int, seed: int) -> WorkerCursor:
        """`seed` is one that all workers of a loader have."""
        if self._in_worker is None:
            self._in_worker = WorkerCursor(self.for_a_worker(), number, workers, seed)
        return self._in_worker

    def for_a_worker(self) -> SharedCursor:
        """A copy without the user's function of the epoch, which may be a lambda or hold a model."""
        cursor = self.cursor.placed().copy_at(self.cursor.loop.position)
        cursor.epochs = cursor.epochs.for_a_worker(cursor.latest)
        other = object.__new__(SharedCursor)
        vars(other).update(vars(self), cursor=cursor)
        return other

    def __getstate__(self) -> dict[str, Any]:
        """Only on the way to a new process does the board stay shared."""
        return vars(self) | {"followers": None, "board": self.board if get_spawning_popen() else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, followers=weakref.WeakSet())
        if state["board"] is None:
            self.board = Board(self.cursor)


class WorkerCursor:
    """A worker's side. Each worker reads every `workers`-th step, since a DataLoader asks its workers in turn."""

    def __init__(self, shared: SharedCursor, number: int, workers: int, seed: int) -> None:
        self.cursor = shared.cursor
        """Its step is the next one that this worker reads."""
        self._board = shared.board
        self._read_ahead = shared.read_ahead
        self._number = number
        self._workers = workers
        self._name = seed, 0
        """What all workers call their latest loop: the seed, and how many loops they have had."""
        self._joined: Notice | None = None
        """The notice of a loop that this worker has joined, and not yet begun to read."""

    def join(self) -> Notice:
        """Go to this worker's first step of the loop that is beginning."""
        if self._joined is None:
            with self._board.notice() as notice:
                if self._enter(notice):
                    self._open_loop(notice)
            self.cursor.jump(replace(notice.loop.start, step=notice.loop.start.step + self._number))
            self._joined = notice
        return self._joined

    def set_epoch(self, epoch: int) -> None:
        """Move this worker alone, for one loop."""
        self.join().refusal = ""
        self.cursor.set_epoch(epoch)
        if not self.cursor.loop.start.restored:
            self.cursor.jump(Position(epoch, self._number))

    def state(self) -> dict[str, Any]:
        return self.cursor.state(with_begun=False) | {"worker": [self._number, self._workers]}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Join a loop that continues from each worker's own state, which the loader has held back until now."""
        if list(state.get("worker", ())) == [self._number, self._workers]:
            state = {name: value for name, value in state.items() if name != "worker"}
        with self._board.notice() as notice:
            if self._enter(notice):
                before = notice.loop.settled
                notice.loop = Loop(before, before)
                notice.named_epoch = before.epoch if before.named else None
            self._joined = notice
            self.cursor.restore(state)
            own_step = self.cursor.loop.start.step
            notice.resumed_at = own_step if notice.resumed_at is None else min(own_step, notice.resumed_at)
            if notice.named_epoch is not None:
                self.set_epoch(notice.named_epoch)
            if (own := self.cursor.loop.start).restored:
                ended = notice.resumed_at == self.cursor.steps and notice.named_epoch is None
                start = replace(own, step=notice.resumed_at, ended=ended, named=False)
                notice.loop = Loop(start, start)

    def walk(self, read: ReadSteps) -> Iterator[Any]:
        joined = self.join()
        self._joined = None
        return self._walk(read, joined)

    def _walk(self, read: ReadSteps, joined: Notice) -> Iterator[Any]:
        if joined.refusal:
            raise PlanError(joined.refusal)
        own = self.cursor.loop
        end = self.cursor.steps
        steps = range(own.start.step, end, self._workers)
        if not steps:
            if self._number == 0 and joined.resumed_at is None:
                self._report(joined, end, ended=True)
            return
        # The loader asks for a step beyond this one only after it has handed out a second batch.
        last_of_a_look = joined.loop.start.step + self._read_ahead
        for step, batch in zip(steps, read(self.cursor, steps), strict=True):
            if step == end - 1:
                self._report(joined, end, ended=True)
            elif last_of_a_look < step <= last_of_a_look + self._workers:
                self._report(joined, joined.loop.start.step + 2, ended=False)
            own.taken += self._workers
            yield batch

    def _enter(self, notice: Notice) -> bool:
        """Count this worker in. Return whether it is the first of its loop."""
        self._name = self._name[0], self._name[1] + 1
        # A program that seeds torch before each loop gives all its loops one name.
        if first := self._name != notice.name or self._number in notice.workers:
            notice.serial += 1
            notice.name = self._name
            notice.workers = set()
            notice.refusal = ""
            notice.resumed_at = None
        notice.workers.add(self._number)
        self._board.follow(notice, self.cursor)
        return first

    def _open_loop(self, notice: Notice) -> None:
        cursor = self.cursor
        last = notice.loop.settled
        cursor.loop = notice.loop
        try:
            loop = cursor.next_loop()
        except PlanError as error:
            notice.refusal = str(error)
            return
        several = cursor.latest.options.world_size > 1
        if several and cursor.shuffles and loop.start.epoch != last.epoch and not last.restored:
            notice.refusal = (
                "A DataLoader's workers cannot tell whether the other ranks have finished the epoch. Call "
                "dataset.set_epoch on every rank before each loop, or use featcache.torch.Loader."
            )
        else:
            notice.loop = loop

    def _report(self, joined: Notice, step: int, *, ended: bool) -> None:
        """Tell the board that the loop which this worker `joined` has come at least as far as `step`."""
        with self._board.notice() as notice:
            loop = notice.loop
            if notice.serial == joined.serial and not loop.ended:
                loop.taken = step - loop.start.step
                loop.ended = ended
            # A quicker persistent worker has opened the next loop already, and took the last one for a look.
            late = (notice.serial, notice.name) == (joined.serial + 1, (self._name[0], self._name[1] + 1))
            if late and loop.start.epoch == joined.loop.start.epoch and self.cursor.shuffles:
                notice.refusal = (
                    "The last loop was so short that this DataLoader's workers took it for a look, and this one would "
                    "repeat it. Call dataset.set_epoch before each loop, or use featcache.torch.Loader."
                )


@dataclass
class Notice:
    """What the main process and its workers tell each other."""

    loop: Loop
    stream: tuple[int, int, int] = (0, 0, 0)
    """How often the stream has changed, and the start and size of its pickle. The size is 0 if no worker needed one."""
    serial: int = 0
    """Goes up whenever `loop` is replaced or has its final count, so that a report on an earlier loop is ignored."""
    name: tuple[int, int] | None = None
    """What the workers call `loop`. None if they have had no loop since the main process posted."""
    workers: set[int] = field(default_factory=set)
    """The workers that have joined their latest loop."""
    refusal: str = ""
    """Why that loop may not be read."""
    resumed_at: int | None = None
    """If the loader gave each worker a state of its own for that loop, the least of their steps."""
    named_epoch: int | None = None
    """The epoch that `set_epoch` chose while the loader held those states back."""


class Board:
    """A file that holds a `Notice`, and the streams that running workers need."""

    def __init__(self, cursor: Cursor) -> None:
        try:
            # It has no name, so nobody else can read the storage options in a pickle, and a kill leaves nothing.
            self._hold(tempfile.TemporaryFile())  # noqa: SIM115
        except OSError as error:
            raise no_room(error) from error
        self.owner = os.getpid()
        self._stream = (0, 0, 0)
        self._posted: deque[Stream] = deque([cursor.latest], 2)
        """The last but one stays alive too, since a slow worker may not have opened its scratch files yet."""
        self._write(Notice(Loop(cursor.loop.settled, cursor.loop.settled)), 0)

    @property
    def is_own(self) -> bool:
        return self.owner == os.getpid() and not self._file.closed

    @contextlib.contextmanager
    def notice(self) -> Iterator[Notice]:
        """The notice, which no other process touches meanwhile. Changes to it are written back."""
        self._lock(fcntl.LOCK_EX)
        try:
            notice = pickle.loads(os.pread(self._file.fileno(), NOTICE_BYTES, 0))
            yield notice
            self._write(notice, 0)
        finally:
            self._lock(fcntl.LOCK_UN)

    def _lock(self, operation: int) -> None:
        # Some clusters' file systems have no locks. Workers that then race each work out the same start.
        with contextlib.suppress(OSError):
            fcntl.lockf(self._file, operation)

    def post(self, cursor: Cursor) -> None:
        """Have the next loop of any workers start from the cursor."""
        with self.notice() as notice:
            notice.loop = Loop(cursor.loop.settled, cursor.loop.settled)
            notice.serial += 1
            notice.name = None
            if (stream := cursor.latest) is self._posted[-1]:
                return
            if notice.workers or stream.options.shuffle == "full":
                stream.prepare()
            changes, start, size = notice.stream
            start = max(start + size, NOTICE_BYTES)
            # Workers have the user's functions already, and those need not be fit to pickle.
            bare = stream.under(replace(stream.options, transform=None, collate=None))
            size = self._write(bare, start) if notice.workers else 0
            notice.stream = self._stream = changes + 1, start, size
            self._posted.append(stream)

    def counter(self) -> Callable[[int], None]:
        """A function to tell how many batches the loader has handed out in the loop that workers open next."""
        with self.notice() as notice:
            serial = notice.serial + 1

        def count(taken: int) -> None:
            if not self.is_own:
                return
            with self.notice() as notice:
                if notice.serial != serial or not notice.name or notice.refusal:
                    return
                loop = notice.loop
                if not loop.ended:
                    loop.taken = max(loop.taken, taken - (notice.resumed_at or 0))
                elif taken < min(2, loop.taken):
                    # The workers only read ahead to the end, during a look.
                    notice.loop = Loop(loop.start, loop.before, taken)
                notice.serial += 1

        return count

    def follow(self, notice: Notice, cursor: Cursor) -> None:
        """In a worker, give the cursor the stream that was posted last."""
        if notice.stream == self._stream:
            return
        _, start, size = notice.stream
        if not size:
            raise PlanError(
                "The Dataset went to another epoch or position while this DataLoader's workers were starting. Call "
                "set_epoch and load_state_dict before iter(), or use featcache.torch.Loader."
            )
        stream = pickle.loads(os.pread(self._file.fileno(), size, start))
        own = cursor.latest.options
        cursor.latest = stream.under(replace(stream.options, transform=own.transform, collate=own.collate))
        self._stream = notice.stream

    def _write(self, value: Any, start: int) -> int:
        with for_workers():
            content = memoryview(pickle.dumps(value))
        try:
            written = 0
            while written < len(content):
                written += os.pwrite(self._file.fileno(), content[written:], start + written)
        except OSError as error:
            raise no_room(error) from error
        return written

    def _hold(self, file: IO[bytes]) -> None:
        self._file = file
        weakref.finalize(self, file.close)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_file": DupFd(self._file.fileno()), "_posted": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._hold(open(state["_file"].detach(), "r+b"))  # noqa: SIM115
