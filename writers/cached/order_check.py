"""Catching a `collate_fn` or an encoder that sorts its batch, whose rows would be stored under other items' keys."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xxhash

from featcache.format.errors import SchemaError, brief
from featcache.format.memory.arrays import is_array, row_values, to_numpy
from featcache.format.memory.rows import Ints
from featcache.writers.encode.calls import Caller, Failed


class OrderCheck:
    """Encodes a batch again in reverse. Only the same values in the wrong places count, so rounding does not."""

    def __init__(self) -> None:
        self._positions: Ints = np.empty(0, np.int64)
        self._digests: dict[str, list[int]] = {}

    def observe(self, columns: Mapping[str, Any], positions: Ints) -> None:
        if len(positions) >= len(self._positions):
            self._positions, self._digests = positions, _digests(columns)

    def check(self, caller: Caller, columns_of: Callable[[Any, Ints], Mapping[str, Any]]) -> None:
        if all(len(set(digests)) < 2 for digests in self._digests.values()):
            return
        reverse: dict[str, list[int]] = {}
        # The build never makes this batch, so it is no fault if it cannot be encoded.
        with contextlib.suppress(Exception):
            batch = caller.batch(self._positions[::-1].copy())
            for result in caller.results(batch, lambda *given: _digests(columns_of(*given))):
                reverse = {} if isinstance(result, Failed) else result.value
        for name, first in self._digests.items():
            if (again := reverse.get(name, [])) != first[::-1] and sorted(again) == sorted(first):
                raise SchemaError(
                    f"The rows of the column {brief(name)} do not come in the order of the batch's items, so they "
                    "would be stored under the wrong keys. Do not sort in collate_fn or encode, or undo the sort: "
                    "budget= forms batches of similar length, and pack_padded_sequence takes enforce_sorted=False. "
                    "If the column is random on purpose, pass recheck=0."
                )


def _digests(columns: Mapping[str, Any]) -> dict[str, list[int]]:
    def digest(value: Any) -> int:
        return xxhash.xxh3_64_intdigest(to_numpy(value).tobytes() if is_array(value) else ascii(value).encode())

    return {name: [digest(value) for value in row_values(column)] for name, column in columns.items()}
