"""A stream as an IterableDataset, whose position its workers share."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from featcache.format.errors import PlanError
from featcache.readers.batches.cursor import Cursor
from featcache.readers.batches.stream import Stream
from featcache.readers.prefetch import prefetch
from featcache.readers.torch import guards, ranks
from featcache.readers.torch.tensors import as_tensors, torch
from featcache.readers.torch.transfer import for_sending

AHEAD = 2
"""How many batches a thread reads ahead where there are no workers."""

# The numbers that a dataset shares with its workers, which may outlive an epoch.
EPOCH, STEP, MOVES, LAYOUT, READER = range(5)


class StreamDataset(torch.utils.data.IterableDataset[Any]):
    """Whole batches as torch tensors, from the stream that `stream_of(rank, world_size)` gives."""

    def __init__(
        self, stream_of: Callable[[int, int], Stream], rank: int | None, world_size: int | None
    ) -> None:
        if (rank is None) != (world_size is None) and world_size != 1:
            raise PlanError("Give both rank= and world_size=, or neither to take them from torch.distributed.")
        self._stream_of, self._given = stream_of, None if world_size is None else (rank or 0, world_size)
        self._name = "" if self._given else ranks.name_here()
        self._group = ranks.group()
        self._stream = self._stream_for(self._group)
        self._cursor = Cursor(self._stream)
        self._moves = 0
        """How often `set_epoch` or `load_state_dict` has been called."""
        self._layouts = 0
        """How often the cursor's stream has been replaced."""
        self._passes = 0
        """How many passes this worker has begun."""
        self._restored_in_worker = False
        self._serving = False
        """Whether this is a Loader's private copy."""
        self._share()
        if self._stream.options.shuffle == "full":
            # A plain DataLoader forks without notice, and a true shuffle needs this within a few batches anyway.
            self._prepare()

    def __len__(self) -> int:
        """The steps of an epoch, the same on every rank."""
        guards.refuse_sharding()
        return self._current().stream.steps

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`, in running workers too. A position just restored in that epoch is kept."""
        guards.refuse_sharding()
        self._current().set_epoch(epoch)
        self._moves += 1
        self._publish()

    def state_dict(self) -> dict[str, Any]:
        """The position of this process's own pass, as torchdata's StatefulDataLoader asks for it."""
        if worker := torch.utils.data.get_worker_info():
            return self._cursor.state() | {"worker": [worker.id, worker.num_workers]}
        cursor = self._current()
        if self._shared[READER]:
            raise PlanError(
                "The Dataset cannot tell how many batches its loader has handed out. Save the state_dict() of a "
                "featcache.torch.Loader or of torchdata's StatefulDataLoader."
            )
        return cursor.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass continue from `state`."""
        cursor, worker = self._current(), torch.utils.data.get_worker_info()
        if worker and list(state.get("worker", ())) == [worker.id, worker.num_workers]:
            state = {name: value for name, value in state.items() if name != "worker"}
        stream, epoch, chosen = cursor.stream, int(self._shared[EPOCH]), bool(self._shared[MOVES])
        cursor.restore(state)
        # torchdata holds a state back until the pass begins, so an earlier set_epoch was in truth the later call.
        if chosen and guards.called_by_torchdata():
            cursor.set_epoch(epoch)
        if worker:
            self._shared[EPOCH], self._restored_in_worker = cursor.epoch, cursor.resuming
            return
        self._moves += not guards.called_by_torchdata()
        self._layouts += cursor.stream is not stream
        self._publish()

    def __iter__(self) -> Iterator[Any]:
        guards.refuse_batching()
        cursor, worker = self._current(), torch.utils.data.get_worker_info()
        if worker:
            steps = self._begin_in(worker)
        else:
            steps = cursor.begin()
            self._publish()
        batches: Iterator[Any] = (
            as_tensors(batch) for batch in cursor.stream.batches(cursor.stream.order(cursor.epoch), steps)
        )
        if worker:
            batches = (for_sending(batch) for batch in batches)
        elif not self._serving:
            batches = prefetch(batches, AHEAD)
        return cursor.counted(batches, cursor.epoch, steps)

    def _begin_in(self, worker: Any) -> range:
        """This worker's steps: every `num_workers`-th, since a DataLoader asks its workers in turn."""
        cursor, (epoch, step, _, layouts, reader) = self._cursor, self._shared.tolist()
        if layouts != self._layouts:
            raise PlanError(
                "These persistent workers were started before the Dataset's steps were laid out anew, for a restored "
                "position or a process group. Make the DataLoader again, or use featcache.torch.Loader."
            )
        # A restored step serves one pass. All workers of a pass know it by the seed from which theirs count.
        self._passes += 1
        this_pass = hash((worker.seed - worker.id, self._passes)) | 1
        if not reader:
            self._shared[READER] = this_pass
        if not self._restored_in_worker:
            cursor.epoch, cursor.resuming = epoch, True
            cursor.step = min(
                worker.id + step * (self._serving or reader in (0, this_pass)), cursor.stream.steps
            )
        self._restored_in_worker = False
        return cursor.begin()[:: worker.num_workers]

    def _stream_for(self, group: tuple[int, int] | None) -> Stream:
        rank, world_size = self._given or group or (0, 1)
        stream = self._stream_of(rank, world_size)
        if not self._given and world_size > 1 and not torch.utils.data.get_worker_info():
            ranks.compare(self._name, stream)
        return stream

    def _current(self) -> Cursor:
        """The cursor, brought up to date with the process group and with what workers have done."""
        in_worker, cursor = torch.utils.data.get_worker_info() is not None, self._cursor
        if not in_worker and self._owner != os.getpid():
            # Ranks that were forked or spawned from one process must not move each other.
            self._share()
        if not in_worker and self._shared[READER] and cursor.resuming:
            cursor.step, cursor.resuming = 0, False
        if not (self._given or self._serving) and (group := ranks.group()) not in (None, self._group):
            stream = self._stream_for(group)
            cursor.move_to(stream)
            self._stream, self._group = stream, group
            if not in_worker:
                self._layouts += 1
                self._publish()
        return cursor

    def _share(self) -> None:
        self._shared = torch.zeros(5, dtype=torch.int64).share_memory_()  # type: ignore[no-untyped-call]
        self._owner = os.getpid()
        self._publish()

    def _publish(self) -> None:
        cursor = self._cursor
        self._shared.numpy()[:] = cursor.epoch, cursor.step * cursor.resuming, self._moves, self._layouts, 0

    def _prepare(self) -> None:
        """Map once what each worker would otherwise map for itself."""
        if self._stream.options.shuffle != "none":
            self._stream.examples.prepare()

    def _serve(self, cursor: Cursor) -> Self:
        """A copy that reads the pass at `cursor` for a Loader, whatever happens to this dataset meanwhile."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), _cursor=cursor, _serving=True)
        copy._share()
        return copy

    def __getstate__(self) -> dict[str, Any]:
        self._current()
        self._prepare()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # Only on the way to a worker does a tensor stay shared.
        if not self._shared.is_shared():
            self._share()
