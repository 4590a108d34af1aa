"""Batches as torch tensors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from featcache.format.errors import import_extra
from featcache.format.tensor import DTYPES, EXTENDED_DTYPES

if TYPE_CHECKING:
    import torch as torch
else:
    torch = import_extra("torch", "torch")

_EXTENDED = {DTYPES[name]: getattr(torch, name) for name in EXTENDED_DTYPES}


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
