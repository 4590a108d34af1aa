"""A batch's journey from a worker to the training process.

torch makes, hands over and frees a shared-memory segment for each tensor, which takes several times as long as reading
the batch. So small tensors go through the worker's pipe, and middling ones through memory files that are used again.
"""

from __future__ import annotations

import contextlib
import functools
import os
import secrets
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

from featcache.format.memory.arrays import to_numpy
from featcache.format.memory.rows import Array
from featcache.format.storage.local import move_all
from featcache.format.tensor import DTYPES
from featcache.readers.torch.tensors import as_tensors, torch

PIPED_BYTES = 32 << 10
COPIED_BYTES = 32 << 20
"""The training process copies a batch out of a memory file. Past this size, mapping a segment costs it less."""
MOST_FILES = 64
FREE = bytes(16)
"""What a memory file starts with, except while it holds a batch: it then starts with that batch's ticket."""
_STORED = {getattr(torch, name) for name in DTYPES}


def for_sending(batch: Any) -> Any:
    """In a worker, a batch of tensors in the form that reaches the training process soonest."""
    if type(batch) is not dict:
        return batch
    large = [value for value in batch.values() if _is_plain(value) and value.nbytes > PIPED_BYTES]
    if sum(value.nbytes for value in large) > COPIED_BYTES or not _own_files(os.getpid()).reachable:
        for value in large:
            # Now, because the thread that would do it later cannot report that shared memory is full.
            value.share_memory_()
    return _WorkerBatch(batch)


class _WorkerBatch(dict[str, Any]):
    """Unpickles as a plain dict."""

    def __copy__(self) -> _WorkerBatch:
        return _WorkerBatch(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _MemoryFiles:
    """One worker's. Another process opens them under /proc, and they go when the worker does."""

    def __init__(self) -> None:
        self._descriptors: list[int] = []
        self._folder, self.reachable = "", False
        with contextlib.suppress(OSError):
            self._folder = f"/proc/{os.readlink('/proc/self')}/fd"
            # The folder of a process that has changed its user belongs to root.
            self.reachable = hasattr(os, "memfd_create") and os.stat(self._folder).st_uid == os.geteuid()

    def put(self, arrays: Sequence[Array]) -> tuple[str, bytes]:
        """The path and the ticket by which `_taken` gets these arrays, once."""
        free = (one for one in self._descriptors if os.pread(one, len(FREE), 0) in (FREE, b""))
        if (descriptor := next(free, None)) is None:
            if not self.reachable or len(self._descriptors) >= MOST_FILES:
                raise OSError("no memory file is free")
            self._descriptors.append(descriptor := os.memfd_create("featcache-batch"))
        ticket = secrets.token_bytes(len(FREE))
        move_all(os.pwritev, descriptor, [_bytes_of(np.ascontiguousarray(one)) for one in arrays], len(FREE))
        os.pwrite(descriptor, ticket, 0)
        return f"{self._folder}/{descriptor}", ticket


@functools.lru_cache(1)
def _own_files(pid: int) -> _MemoryFiles:
    return _MemoryFiles()


def _packed(parcel: _WorkerBatch) -> tuple[Any, ...]:
    """For multiprocessing only, which sends a parcel once."""
    arrays = {name: to_numpy(one) for name, one in parcel.items() if _is_plain(one) and not one.is_shared()}
    large = {name: array for name, array in arrays.items() if array.nbytes > PIPED_BYTES}
    # Nobody would hear of an error here, and the pipe carries anything.
    with contextlib.suppress(OSError):
        if large:
            forms = {name: (array.shape, array.dtype) for name, array in large.items()}
            place = _own_files(os.getpid()).put(list(large.values()))
            return _taken, (parcel | arrays | forms, list(arrays), list(large), *place)
    return _opened, (parcel | arrays, list(arrays))


def _taken(batch: dict[str, Any], names: list[str], large: list[str], path: str, ticket: bytes) -> Any:
    arrays = {name: np.empty(*batch[name]) for name in large}
    with open(path, "r+b", 0) as file:
        if file.read(len(ticket)) != ticket:
            raise ConnectionError(
                "The worker that made this batch has ended, or the batch was received before."
            )
        move_all(os.preadv, file.fileno(), list(map(_bytes_of, arrays.values())), len(FREE))
        os.pwrite(file.fileno(), FREE, 0)
    return _opened(batch | arrays, names)


def _opened(batch: dict[str, Any], names: list[str]) -> dict[str, Any]:
    return batch | {name: as_tensors(batch[name]) for name in names}


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _is_plain(value: Any) -> bool:
    return (
        type(value) is torch.Tensor
        and value.dtype in _STORED
        and value.is_cpu
        and value.layout == torch.strided
        and not (value.requires_grad or value.is_nested)
    )


ForkingPickler.register(_WorkerBatch, _packed)
