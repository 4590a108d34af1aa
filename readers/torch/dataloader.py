"""What a Dataset must find out about a DataLoader of torch or torchdata that is not a `Loader`."""

from __future__ import annotations

import functools
import inspect
import os
import weakref
from typing import Any

from featcache.format.errors import PlanError
from featcache.readers.batches.shared_cursor import SharedCursor
from featcache.readers.torch import repeats
from featcache.readers.torch.accelerate import FOR_A_TRAINER
from featcache.readers.torch.callers import caller_in, callers_in, private, unsupported
from featcache.readers.torch.tensors import torch

_alive: weakref.WeakSet[SharedCursor] = weakref.WeakSet()
"""The cursors of all datasets. A DataLoader forks without notice, and any of them may be inside its dataset."""
_counts: weakref.WeakKeyDictionary[SharedCursor, weakref.finalize[Any, Any]] = weakref.WeakKeyDictionary()
"""For each cursor, what reports the count of the iterator that last started workers for it."""


def refuse_batching() -> None:
    """A subclass with an `__iter__` of its own is not refused, since it may yield single examples."""
    frame = caller_in("torch.utils.data._utils.fetch")
    if frame and private("torch", private("torch", frame, "self"), "auto_collation"):
        raise PlanError(
            "This Dataset yields whole batches, and the DataLoader would batch them again. Pass batch_size=None "
            f"to the DataLoader, or use featcache.torch.Loader. {FOR_A_TRAINER}"
        )


def watch(shared: SharedCursor) -> None:
    _check_version()
    _alive.add(shared)


@functools.cache
def _check_version() -> None:
    """Check now what `note_workers` reads, since Python ignores an error before a fork or in a finalizer."""
    empty = torch.utils.data.DataLoader(torch.utils.data.ChainDataset([]), generator=torch.Generator())
    with torch.device("cpu"):
        private("torch", iter(empty), "_num_yielded")
    with_workers = private("torch", torch.utils.data.dataloader, "_MultiProcessingDataLoaderIter")
    if "loader" not in inspect.signature(with_workers).parameters:
        raise unsupported("torch", "_MultiProcessingDataLoaderIter(loader)")


def note_workers(shared: SharedCursor) -> bool:
    """If a DataLoader is starting its workers, get `shared` ready for them, and return true."""
    for frame in callers_in("torch.utils.data", "torchdata"):
        iterator = frame.f_locals.get("self")
        loader = frame.f_locals.get("loader")
        if isinstance(loader, torch.utils.data.DataLoader) and loader.prefetch_factor:
            break
    else:
        return False
    shared.claim()
    shared.read_ahead = loader.prefetch_factor * loader.num_workers
    if getattr(loader.dataset, "_shared", None) is shared and shared.cursor.advances:
        _count(shared, iterator, loader.persistent_workers)
    return True


def _count(shared: SharedCursor, iterator: Any, persistent: bool) -> None:
    """Have the board told how many batches `iterator` has handed out, when it is dropped or the next one starts.

    Workers cannot tell that, since they skip the last requests as they are stopped. Persistent ones skip none.
    """
    if last := _counts.get(shared):
        if (held := last.peek()) and held[0] is iterator:
            return
        last()
    loop = repeats.OpenLoop(shared.cursor)
    count = None if persistent else shared.board.counter()
    attributes = vars(iterator)

    def report() -> None:
        loop.close()
        if count:
            count(attributes["_num_yielded"])

    _counts[shared] = weakref.finalize(iterator, report)
    _counts[shared].atexit = False


def _before_a_fork() -> None:
    if not torch.utils.data.get_worker_info():
        for shared in list(_alive):
            if not note_workers(shared):
                return


os.register_at_fork(before=_before_a_fork)
