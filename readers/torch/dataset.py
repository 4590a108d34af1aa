"""A stream as an IterableDataset."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

from featcache.format.memory.device import callers_device
from featcache.format.memory.prefetch import prefetch
from featcache.readers.batches.cursor import Cursor, read
from featcache.readers.batches.epochs import Epochs, PlanOfEpoch
from featcache.readers.batches.shared_cursor import SharedCursor, WorkerCursor
from featcache.readers.batches.stream import Stream
from featcache.readers.torch import accelerate, dataloader, lightning, repeats
from featcache.readers.torch.callers import caller_in
from featcache.readers.torch.ranks import Ranks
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
        self._ranks = Ranks(stream_of, rank, world_size)
        stream = self._ranks.stream()
        self._shared = SharedCursor(Cursor(stream, Epochs(plan_of, self._ranks), advances=True))
        dataloader.watch(self._shared)
        if stream.options.shuffle == "full":
            # A plain DataLoader forks without notice, and a true shuffle needs this within a few batches anyway.
            stream.prepare()

    def __init_subclass__(cls) -> None:
        """torchdata takes a worker's state right after `iter`, when a subclass's generator has not yet started."""
        super().__init_subclass__()
        if (theirs := cls.__iter__) is StreamDataset.__iter__:
            return

        @functools.wraps(theirs)
        def join_and_iterate(self: StreamDataset) -> Iterator[Any]:
            if worker := self._worker():
                worker.join()
            return theirs(self)

        cls.__iter__ = join_and_iterate  # type: ignore[method-assign]

    def __len__(self) -> int:
        """The steps of this epoch, the same on every rank."""
        if worker := self._worker():
            return worker.cursor.steps
        accelerate.refuse_sharding(self)
        lightning.check_dataset(self, self._shared.cursor, starting=False)
        lightning.place(self._ranks)
        return self._ranks.measured(self._shared.current())

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`, in running workers too. A position just restored in that epoch is kept."""
        accelerate.refuse_sharding(self)
        (self._worker() or self._shared).set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position of this process's own loop, as torchdata's StatefulDataLoader asks for it."""
        return (self._worker() or self._shared).state()

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> list[str]:
        """Have the next loop continue from `state`. See `Loader.load_state_dict`."""
        if worker := self._worker():
            worker.restore(state)
            return []
        return self._shared.restore(state, strict, held_back=caller_in("torchdata", self) is not None)

    def __iter__(self) -> Iterator[Any]:
        dataloader.refuse_batching()
        if worker := self._worker():
            return (shared(as_tensors(batch)) for batch in worker.walk(read))
        if not self._shared.cursor.advances:
            return map(as_tensors, self._shared.cursor.walk(read))
        return self._walk()

    def _walk(self) -> Iterator[Any]:
        lightning.check_dataset(self, self._shared.cursor, starting=True)
        with contextlib.closing(repeats.OpenLoop(self._shared.cursor)):
            yield from self._shared.walk(_read_early)

    def _worker(self) -> WorkerCursor | None:
        info = torch.utils.data.get_worker_info()
        return self._shared.in_worker(info.id, info.num_workers, info.seed - info.id) if info else None

    def _serving(self, source: Cursor) -> Self:
        """A copy that reads for a Loader. Its loop starts exactly where `source` is, as after a restore."""
        start = source.loop.start
        cursor = source.copy_at(replace(start, restored=start.restored or ({}, True)))
        cursor.advances = False
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), _shared=SharedCursor(cursor))
        return copy

    def __getstate__(self) -> dict[str, Any]:
        if self._worker():
            return vars(self)
        for_workers = dataloader.note_workers(self._shared)
        self._shared.current().latest.prepare()
        return vars(self) | {"_shared": self._shared.for_a_worker() if for_workers else self._shared}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        dataloader.watch(self._shared)


def _read_early(source: Cursor, steps: range) -> Iterator[Any]:
    batches = map(as_tensors, read(source, steps))
    return batches if source.stream.reads_ahead else ahead(batches)


def ahead(batches: Iterable[Any]) -> Iterator[Any]:
    """The batches, made a little early by a thread that has this thread's devices."""
    adopt_device = callers_device()

    def on_device() -> Iterator[Any]:
        adopt_device()
        yield from batches

    return prefetch(on_device(), AHEAD)
