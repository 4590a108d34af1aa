"""Batches as torch tensors, and their journey from a worker process."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from featcache.format.arrays import to_numpy
from featcache.format.errors import import_extra
from featcache.format.tensor import DTYPES, EXTENDED_DTYPES

if TYPE_CHECKING:
    import torch as torch
else:
    torch = import_extra("torch", "torch")

PIPED_BYTES = 256 << 10
"""Up to this size, a worker's pipe is quicker than a shared-memory segment of the tensor's own."""
_EXTENDED = {DTYPES[name]: getattr(torch, name) for name in EXTENDED_DTYPES}
_STORED = {getattr(torch, name) for name in DTYPES}


def as_tensors(value: Any) -> Any:
    """`value` with its arrays of numbers as tensors that share their memory, also in dicts, lists and tuples."""
    if type(value) is dict:
        return {name: as_tensors(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        # Columns of text are common and long, so they are passed over without a call for each value.
        return value if set(map(type, value)) <= {str} else type(value)(map(as_tensors, value))
    if not isinstance(value, np.ndarray) or not (value.dtype in _EXTENDED or value.dtype.kind in "biufc"):
        return value
    if not value.flags.writeable or min(value.strides, default=0) < 0:
        value = value.copy()
    if value.dtype in _EXTENDED:
        return torch.from_numpy(value.view(f"i{value.itemsize}")).view(_EXTENDED[value.dtype])
    return torch.from_numpy(value)


def for_sending(batch: Any) -> Any:
    """In a worker, a batch of tensors in the form that reaches the training process soonest."""
    if type(batch) is not dict:
        return batch
    for value in batch.values():
        # Now, because the thread that would do it later cannot report that shared memory is full.
        if _is_plain(value) and value.nbytes > PIPED_BYTES:
            value.share_memory_()
    return _Parcel(batch)


class _Parcel(dict[str, Any]):
    """Unpickles as a plain dict. Its small tensors travel inside the pickle."""

    def __copy__(self) -> _Parcel:
        return _Parcel(self)

    def __reduce__(self) -> tuple[Any, ...]:
        small = [name for name, value in self.items() if _is_plain(value) and value.nbytes <= PIPED_BYTES]
        return _opened, (self | {name: to_numpy(self[name]) for name in small}, small)


def _opened(batch: dict[str, Any], small: list[str]) -> dict[str, Any]:
    return batch | {name: as_tensors(batch[name]) for name in small}


def _is_plain(value: Any) -> bool:
    return (
        type(value) is torch.Tensor
        and value.dtype in _STORED
        and value.is_cpu
        and value.layout == torch.strided
        and not (value.requires_grad or value.is_nested)
    )
