"""An encoder that gives several rows for an item, or none: which item each row is a *part* of."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from featcache.format.errors import SchemaError, log
from featcache.format.memory.arrays import is_array, row_values, to_numpy
from featcache.format.memory.rows import Array, Ints
from featcache.format.schema import declare
from featcache.writers.cached.dataset import Collate, copied
from featcache.writers.cached.results import FEATURES
from featcache.writers.cached.unpad import Unpadded
from featcache.writers.encode.calls import ColumnMismatch, Skip
from featcache.writers.encode.options import Encode
from featcache.writers.intake.batch import as_columns, length_of

KEY_COLUMNS = {"shard": str, "item": int, "part": int}
KEY = tuple(KEY_COLUMNS)
KEYS_ONLY = declare(KEY_COLUMNS, KEY)


@dataclass(frozen=True, slots=True)
class Parts:
    columns: dict[str, Any]
    counts: Ints
    """How many rows each item of the batch has."""


class Splitter:
    """Wraps the user's `collate_fn` and `encode`, to learn which rows of a result belong to which item."""

    def __init__(self, encode: Encode, collate: Collate, url: str) -> None:
        self.encode = encode
        self._collate = collate
        self._url = url
        self.several = False
        """Whether an item has given several rows. If so, n rows for n items need not be one row for each."""
        self.only_empty = True
        """Whether every call of `last_rows` has ended in a skip or in no rows."""
        self._alone = False

    def collate(self, items: list[Any]) -> tuple[list[Any], Any]:
        """The items and their batch. There is no batch once the items have to be encoded one by one."""
        return items, None if self._alone else self._collate(items)

    def parts(self, given: tuple[list[Any], Any]) -> Parts:
        items, batch = given
        if batch is not None:
            columns, counts = _split(self.encode(batch), len(items))
            rows = _length(columns)
            if counts is None and (len(items) == 1 or not rows or (rows == len(items) and not self.several)):
                counts = np.full(len(items), rows // len(items))
            if counts is not None:
                return self._noted(Parts(columns, counts))
            self._alone = True
            log.warning(
                "%s: encode returned %s rows for %s items without saying whose they are, so each item is encoded "
                'alone, which is slow. To keep the batches, also return the column "item" with the place in the batch '
                "of each row's item, such as mask.nonzero()[:, 0].",
                *(self._url, rows, len(items)),
            )
        return self._noted(self._one_by_one(items))

    def last_rows(self, given: tuple[list[Any], Any]) -> dict[str, Any]:
        """One row for each item, as the inference of columns and the recheck take them."""
        try:
            found = self.parts(given)
        except Exception as error:
            self.only_empty &= isinstance(error, Skip)
            raise
        self.only_empty &= not found.counts.any()
        if not found.counts.all():
            raise Skip("encode gives no row for it")
        if (found.counts == 1).all():
            return found.columns
        return {name: _taken(values, np.cumsum(found.counts) - 1) for name, values in found.columns.items()}

    def _noted(self, found: Parts) -> Parts:
        self.several |= bool((found.counts > 1).any())
        return found

    def _one_by_one(self, items: list[Any]) -> Parts:
        rows: list[dict[str, Any]] = []
        counts = []
        for item in items:
            columns, _ = _split(self.encode(self._collate([item])), 1)
            counts.append(_length(columns))
            # The encoder may use the same memory for its next result.
            values = [list(copied(row_values(column))) for column in columns.values()]
            rows += [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)]
        return Parts(as_columns(KEYS_ONLY, rows, "What encode returned"), np.array(counts))


def _split(result: Any, items: int) -> tuple[dict[str, Any], Ints | None]:
    """The columns, and each item's count of rows if the result tells it."""
    counts = None
    if isinstance(result, dict) and list(result) == [FEATURES] and _lists_rows(result[FEATURES], items):
        counts = np.array(list(map(len, result[FEATURES])))
        result = [row for rows in result[FEATURES] for row in rows]
    columns = as_columns(KEYS_ONLY, result, "What encode returned")
    if "item" in columns and counts is None:
        _length(columns)
        places = to_numpy(row_values(columns.pop("item")))
        if len(places) and not _are_places(places, items):
            raise ColumnMismatch(
                'For a stream, the column "item" says which item each row belongs to. Give places in the batch, from 0 '
                f"to {items - 1} and in ascending order, or give that column another name."
            )
        counts = np.bincount(places.astype(np.int64), minlength=items)
    for name in columns.keys() & KEY_COLUMNS.keys():
        raise ColumnMismatch(f"encode returned the column {name!r}, which is a key of a stream. Rename it.")
    return columns, counts


def _lists_rows(values: Any, items: int) -> bool:
    if type(values) is not list or len(values) != items:
        return False
    return all(type(rows) is list and all(isinstance(row, Mapping) for row in rows) for rows in values)


def _are_places(places: Array, items: int) -> bool:
    if places.ndim != 1 or places.dtype.kind not in "iu":
        return False
    return bool(places[0] >= 0 and places[-1] < items and (places[1:] >= places[:-1]).all())


def _length(columns: dict[str, Any]) -> int:
    try:
        return length_of(columns, "what encode returned")
    except SchemaError as error:
        raise ColumnMismatch(f"{error} The first axis of a tensor must count the rows.") from None


def _taken(values: Any, places: Ints) -> Any:
    rows = row_values(values)
    if is_array(rows):
        return rows[places]
    taken = [rows[place] for place in places]
    return Unpadded(taken) if isinstance(values, Unpadded) else taken
