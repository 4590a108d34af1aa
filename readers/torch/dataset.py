"""A stream as an IterableDataset, whose position its workers share."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

from featcache.format.errors import PlanError
from featcache.format.memory.prefetch import prefetch
from featcache.readers.batches.cursor import Cursor
from featcache.readers.batches.epochs import Epochs, PlanOfEpoch
from featcache.readers.batches.stream import Stream
from featcache.readers.torch import guards, lightning, ranks
from featcache.readers.torch.shared import EPOCH, MOVES, READER, STEP, Shared
from featcache.readers.torch.tensors import as_tensors, shared, torch

AHEAD = 2
"""How many batches a thread reads ahead where there are no workers."""


class StreamDataset(torch.utils.data.IterableDataset[Any]):
    """Whole batches as torch tensors. `stream_of(rank, world_size)` gives the stream of epoch 0."""

    def __init__(
        self,
        stream_of: Callable[[int, int], Stream],
        rank: int | None,
        world_size: int | None,
        plan_of: PlanOfEpoch | None = None,
    ) -> None:
        if (rank is None) != (world_size is None) and world_size != 1:
            raise PlanError("Give both rank= and world_size=, or neither to take them from torch.distributed.")
        self._stream_of, self._given = stream_of, None if world_size is None else (rank or 0, world_size)
        self._name = "" if self._given else ranks.name_here()
        self._group = ranks.group()
        self._stream = self._stream_for(self._group)
        compare = None if self._given else functools.partial(ranks.compare, self._name)
        self._cursor = Cursor(self._stream, Epochs(plan_of, compare))
        self._moves = 0
        """How often `set_epoch` or `load_state_dict` has been called."""
        self._passes = 0
        """How many passes this worker has begun."""
        self._begun: tuple[range, bool] | None = None
        """The steps of a pass that a subclass has begun and not yet asked for, and whether it resumes."""
        self._restored_in_worker = False
        self._serving = False
        """Whether this is a Loader's private copy."""
        self._replays = lightning.ReplayGuard()
        self._shared = Shared(self._cursor, self._moves)
        if self._stream.options.shuffle == "full":
            # A plain DataLoader forks without notice, and a true shuffle needs this within a few batches anyway.
            self._stream.prepare()

    def __init_subclass__(cls) -> None:
        """A pass begins when `iter` is called, even if a subclass's generator starts later or never."""
        super().__init_subclass__()
        if (theirs := cls.__iter__) is StreamDataset.__iter__:
            return

        @functools.wraps(theirs)
        def begin_and_iterate(self: Any) -> Iterator[Any]:
            if type(self) is cls:
                self._begun = self._begin()
            return theirs(self)

        cls.__iter__ = begin_and_iterate  # type: ignore[method-assign]

    def __len__(self) -> int:
        """The steps of this epoch, the same on every rank."""
        guards.refuse_sharding(self)
        cursor = self._current()
        if not self._moves and (cursor.stream.options.shuffle != "none" or cursor.epochs.plan_of):
            self._replays.check()
        return cursor.steps

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`, in running workers too. A position just restored in that epoch is kept."""
        guards.refuse_sharding(self)
        cursor = self._current()
        if not (self._begun and self._begun[1] and epoch == cursor.epoch):
            cursor.set_epoch(epoch)
            self._moves, self._begun = self._moves + 1, None
            self._publish()

    def state_dict(self) -> dict[str, Any]:
        """The position of this process's own pass, as torchdata's StatefulDataLoader asks for it."""
        if worker := torch.utils.data.get_worker_info():
            return self._cursor.state() | {"worker": [worker.id, worker.num_workers]}
        cursor = self._current()
        if self._shared.numbers[READER]:
            raise PlanError(
                "The Dataset cannot tell how many batches its loader has handed out. Save the state_dict() of a "
                "featcache.torch.Loader or of torchdata's StatefulDataLoader."
            )
        return cursor.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass continue from `state`."""
        cursor, worker, shared = self._current(), torch.utils.data.get_worker_info(), self._shared.numbers
        if worker and list(state.get("worker", ())) == [worker.id, worker.num_workers]:
            state = {name: value for name, value in state.items() if name != "worker"}
        epoch, chosen, by_torchdata = int(shared[EPOCH]), bool(shared[MOVES]), guards.called_by_torchdata(self)
        cursor.restore(state)
        self._begun = None
        # torchdata holds a state back until the pass begins, so an earlier set_epoch was in truth the later call.
        if chosen and by_torchdata:
            cursor.set_epoch(epoch)
        if worker:
            shared[EPOCH], self._restored_in_worker = cursor.epoch, cursor.resuming
            return
        self._moves += not by_torchdata
        self._publish()

    def __iter__(self) -> Iterator[Any]:
        guards.refuse_batching()
        (steps, _), self._begun = self._begun or self._begin(), None
        cursor, stream = self._cursor, self._cursor.stream
        batches: Iterator[Any] = (
            as_tensors(batch) for batch in stream.batches(stream.order(cursor.epoch), steps)
        )
        if torch.utils.data.get_worker_info():
            batches = (shared(batch) for batch in batches)
        elif not (self._serving or stream.reads_ahead):
            batches = prefetch(batches, AHEAD)
        return cursor.counted(batches, cursor.epoch, steps)

    def _begin(self) -> tuple[range, bool]:
        """Start a pass. Return its steps, and whether it continues a restored position."""
        cursor = self._current()
        if worker := torch.utils.data.get_worker_info():
            return self._begin_in(worker)
        resuming, steps = cursor.resuming, cursor.begin()
        self._publish()
        return steps, resuming

    def _begin_in(self, worker: Any) -> tuple[range, bool]:
        """This worker's steps are every `num_workers`-th, since a DataLoader asks its workers in turn."""
        cursor, shared, resuming = self._cursor, self._shared.numbers, self._restored_in_worker
        epoch, step, reader = shared[[EPOCH, STEP, READER]].tolist()
        self._shared.follow(cursor)
        # A restored step serves one pass. All workers of a pass know it by the seed from which theirs count.
        self._passes += 1
        this_pass = hash((worker.seed - worker.id, self._passes)) | 1
        if not reader:
            shared[READER] = this_pass
        if not resuming:
            step *= self._serving or reader in (0, this_pass)
            cursor.epoch, cursor.step, cursor.resuming, resuming = epoch, worker.id + step, True, step > 0
        self._restored_in_worker = False
        return cursor.begin()[:: worker.num_workers], resuming

    def _stream_for(self, group: tuple[int, int] | None) -> Stream:
        rank, world_size = self._given or group or (0, 1)
        stream = self._stream_of(rank, world_size)
        if not self._given and world_size > 1 and not torch.utils.data.get_worker_info():
            ranks.compare(self._name, "", stream)
        return stream

    def _current(self) -> Cursor:
        """The cursor, brought up to date with the process group and with what workers have done."""
        in_worker, cursor = torch.utils.data.get_worker_info() is not None, self._cursor
        if in_worker:
            cursor.epochs = cursor.epochs.for_a_worker(cursor.stream)
        elif self._shared.owner != os.getpid():
            # Ranks that were forked or spawned from one process must not move each other.
            self._shared = Shared(cursor, self._moves)
        elif cursor.resuming and self._shared.numbers[READER]:
            cursor.step, cursor.resuming = 0, False
        if not (self._given or self._serving) and (group := ranks.group()) not in (None, self._group):
            stream = self._stream_for(group)
            cursor.move_to(stream)
            self._stream, self._group = stream, group
            if not in_worker:
                self._publish()
        return cursor

    def _publish(self) -> None:
        self._shared.publish(self._cursor, self._moves)

    def _serve(self, cursor: Cursor) -> Self:
        """A copy that reads the pass at `cursor` for a Loader, whatever happens to this dataset meanwhile."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), _cursor=cursor, _serving=True, _shared=Shared(cursor, self._moves))
        return copy

    def __getstate__(self) -> dict[str, Any]:
        cursor = self._current()
        cursor.stream.prepare()
        if guards.starting_workers():
            # The user's function of the epoch stays here: it may be a lambda, or hold a model.
            return vars(self) | {"_cursor": replace(cursor, epochs=cursor.epochs.for_a_worker(cursor.stream))}
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # Only on the way to a worker does a tensor stay shared.
        if not self._shared.numbers.is_shared():
            self._shared = Shared(self._cursor, self._moves)
