"""Reading and hashing a batch of a dataset of small tensor rows at once."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash

from featcache.format.memory.digest import side_by_side
from featcache.format.memory.rows import Array, Ints
from featcache.format.tensor import DTYPES, EXTENDED_DTYPES
from featcache.writers.intake.stamps import digits_of
from featcache.writers.sources.item_hash import array_tag

MOST_ROW_BYTES = 16_384
"""For larger items, the copy that hashing them together needs would cost more than it saves."""


@dataclass(frozen=True, slots=True)
class TensorRows:
    """A tensor or a `TensorDataset`, in any number of `Subset`s."""

    arrays: Sequence[Array]
    """Views of the tensors."""
    bare: bool
    """Whether an item is a tensor, and not a tuple of tensors."""
    rows: Ints | None = None
    """For a `Subset`, each item's row in the tensors."""

    @staticmethod
    def of(dataset: Any) -> TensorRows | None:
        """None for any other dataset, and for subclasses."""
        if (data := sys.modules.get("torch.utils.data")) is None:
            return None
        if type(dataset) is data.Subset:
            if (inner := TensorRows.of(dataset.dataset)) is None:
                return None
            rows = np.asarray(dataset.indices, np.int64)
            length = len(dataset.dataset)
            if not ((-length <= rows) & (rows < length)).all():
                return None
            return replace(inner, rows=rows if inner.rows is None else inner.rows[rows])
        bare = type(dataset) is not data.TensorDataset
        tensors = [dataset] if bare else dataset.tensors
        if not all(map(_is_plain, tensors)) or sum(tensor[:1].nbytes for tensor in tensors) > MOST_ROW_BYTES:
            return None
        return TensorRows([tensor.numpy() for tensor in tensors], bare)

    def take(self, indices: list[int]) -> list[Array]:
        """A copy of each tensor's rows for these items. NumPy copies so few bytes sooner than torch."""
        rows = np.array(indices, np.int64) if self.rows is None else self.rows[indices]
        return [np.ascontiguousarray(array[rows]) for array in self.arrays]

    def collated(self, parts: list[Array]) -> Any:
        """What torch's `default_collate` makes of the items that were taken."""
        tensors = list(map(sys.modules["torch"].from_numpy, parts))
        return tensors[0] if self.bare else tensors

    def hashes(self, parts: list[Array]) -> Array:
        """The `item_hash` of each item that was taken."""
        rows = len(parts[0])
        pieces: list[Array | bytes] = [] if self.bare else [b"l%d:" % len(parts)]
        for part in parts:
            pieces += [array_tag(part.dtype, part.shape[1:]), part.reshape(rows, -1).view(np.uint8)]
        joined = side_by_side(pieces, rows)
        # The kernel would wake a thread for each batch, which disturbs torch's own.
        hashes = b"".join(map(xxhash.xxh3_128_digest, joined.view(f"V{joined.shape[1]}").ravel().tolist()))
        return digits_of(np.frombuffer(hashes, np.uint8))


def _is_plain(tensor: Any) -> bool:
    """Whether NumPy can see the tensor as it is."""
    torch = sys.modules["torch"]
    if (
        type(tensor) is not torch.Tensor
        or not tensor.is_cpu
        or tensor.layout != torch.strided
        or tensor.is_nested
    ):
        return False
    name = str(tensor.dtype).removeprefix("torch.")
    return name in DTYPES and name not in EXTENDED_DTYPES and tensor.numel() > 0 and not tensor.requires_grad
