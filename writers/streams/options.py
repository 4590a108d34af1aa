"""The options that are special for a stream: `limit`, which cuts it off, `stamp`, and those that are refused."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.errors import CacheError, SchemaError, brief, choices, count
from featcache.format.memory.rows import Ints, ints_of
from featcache.format.schema import Schema
from featcache.writers.cached.run import Declaration
from featcache.writers.encode.options import Settings
from featcache.writers.streams.parts import KEY

GivenLimit = int | tuple[str, int] | None


def check_options(given: Declaration, settings: Settings) -> None:
    if not isinstance(given.columns, Mapping):
        raise SchemaError(
            f"columns is {brief(given.columns)}. Give a dict from some columns' names to their types."
        )
    if given.key is not None or given.columns.keys() & KEY:
        raise CacheError(
            "The key of a stream's row is its place: the columns shard, item and part. Leave out key=, and have "
            "encode return an item's own id as a column with another name."
        )
    if given.views is not None:
        raise CacheError(
            "views does not apply to a stream, whose items cannot be read again one at a time. Use a dataset with "
            "items by index, or have encode return each view of an item as a row."
        )
    if settings.keep_together:
        raise CacheError(
            "keep_together does not apply to a stream. Make each group one item that gives several rows."
        )
    if settings.on_error == "record":
        raise CacheError(
            'A shard with a failed item cannot be sealed, so on_error takes "raise" or "skip" for a stream.'
        )


def stamp_values(stamp: Any, shards: int) -> list[Any] | None:
    """Each shard's values, if `stamp` gives some."""
    if stamp is None or isinstance(stamp, bool):
        return None
    columns = list(stamp.values()) if isinstance(stamp, Mapping) else []
    lengths = {len(each) if isinstance(each, Sized) and not isinstance(each, str) else None for each in columns}
    if lengths != {shards}:
        raise SchemaError(
            f"stamp is {brief(stamp)}. For a stream, give a value for each of its {count(shards, 'shard')} under a "
            'name, as in stamp={"etag": etags}, or False if no shard ever changes.'
        )
    return list(zip(*columns, strict=True))


@dataclass(frozen=True, slots=True)
class Limit:
    """The result ends with the row at which the rows' *weights* reach `total`."""

    total: float = math.inf
    column: str | None = None
    """The column that holds each row's weight. Without one, each row weighs 1."""

    @staticmethod
    def of(given: Any) -> Limit:
        if given is None:
            return Limit()
        named = isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[0], str)
        column, total = given if named else (None, given)
        number = isinstance(total, numbers.Real) and not isinstance(total, bool)
        if not (number and 1 <= total < 1 << 62 and total == int(total)):
            raise CacheError(
                f"limit is {brief(given)}. Give a number of rows, 1 or more, or a column and the sum to reach, as in "
                '("T", 10**9).'
            )
        return Limit(int(total), column)

    def within(self, schema: Schema) -> Limit:
        """This limit, checked against `schema`. `T` stands for the only named axis, whatever name that was given."""
        if self.column == "T" and "T" not in schema.columns and len(schema.axes) == 1:
            return Limit(self.total, *schema.axes)
        counts = [field.name for field in schema.plain if pa.types.is_integer(field.type)]
        counts = [name for name in counts if name not in schema.key]
        if self.column is not None and self.column not in counts:
            raise SchemaError(
                f"limit names {brief(self.column)}, which is neither an axis whose size varies nor a column of "
                f"integers. {choices(self.column, counts) if counts else 'The cache has none.'} If all rows have one "
                "length, give limit as a number of rows."
            )
        return self

    def weights(self, rows: pa.Table) -> Ints:
        """A null or a negative value weighs nothing."""
        if self.column is None:
            return np.ones(len(rows), np.int64)
        return np.maximum(ints_of(rows[self.column].cast(pa.int64())), 0)


def reaching(weights: Ints, room: float) -> int:
    """How many of the first weights it takes to fill `room`. All of them, if they do not."""
    return min(len(weights), int(np.searchsorted(np.cumsum(weights), room)) + 1) if room > 0 else 0
