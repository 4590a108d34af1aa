"""The fields of a dataset's items, as the sources that stored columns may be copies of. Only their hashes are held."""

from __future__ import annotations

import dataclasses
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from featcache.format.memory.arrays import is_array, row_values, to_numpy
from featcache.format.memory.rows import Array, Flags, Ints
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.readers.snapshot.take import take_rows
from featcache.writers.cached.item_stamps import spread
from featcache.writers.cached.scan import Scanner
from featcache.writers.progress import Progress

MOST_DEPTH = 3
MOST_PARTS = 64
"""A larger dict or tuple is one field."""
SAMPLED_ROWS = 64
EXACT_IN_FLOATS = 1 << 53
Hashes = dict[str, Array]
"""By field, a hash for each item. It is 0 where the item has no such field or cannot be read."""


class ItemFields:
    def __init__(
        self, items: Any, workers: int, hashes: Hashes | None, name: Callable[[Callable[[], Hashes]], str]
    ) -> None:
        """Without `hashes`, all `items` are read when they are first needed. `name` gives the fingerprint."""
        self._items = items
        self._workers = workers
        self._given = hashes
        self._name = name

    @cached_property
    def fingerprint(self) -> str:
        return self._name(lambda: self._hashes)

    @cached_property
    def _hashes(self) -> Hashes:
        if self._given is not None:
            return self._given
        length = len(self._items)
        hashes = no_hashes(length)
        with (
            Scanner(self._items, field_hashes, self._workers) as scanner,
            Progress("Reading the items' fields", length, unit="items") as progress,
        ):
            for indices, found, errors in scanner.read(range(length)):
                add_hashes(hashes, indices, found)
                progress.advance(len(indices) + len(errors))
        return hashes

    def fields_for(self, column: str, source: SnapshotReader, ordinals: Ints, addresses: Ints) -> list[str]:
        sample = spread(np.arange(len(ordinals)), SAMPLED_ROWS)
        stored = _hashed(_stored(source, column, addresses[sample]))
        names = [
            name for name, hashes in self._hashes.items() if (hashes[ordinals[sample]] == stored).mean() >= 0.5
        ]
        return sorted(names, key=lambda name: name != column)

    def differ(self, column: str, name: str, ordinals: Ints, source: SnapshotReader, addresses: Ints) -> Flags:
        if name not in self._hashes:
            return np.zeros(len(ordinals), bool)
        hashes = self._hashes[name][ordinals]
        differ: Flags = (hashes != 0) & (hashes != _hashed(_stored(source, column, addresses)))
        return differ

    def are(self, column: str, name: str, ordinals: Ints, values: Any) -> bool:
        return np.array_equal(self._hashes[name][ordinals], _hashed(row_values(values)))

    def values(self, name: str, ordinals: Ints) -> list[Any]:
        return [dict(_fields(self._items[index], "", 0))[name] for index in ordinals.tolist()]


def no_hashes(length: int) -> Hashes:
    return defaultdict(lambda: np.zeros(length, np.uint64))


def add_hashes(hashes: Hashes, indices: list[int], found: list[dict[str, int]]) -> None:
    for index, fields in zip(indices, found, strict=True):
        for name, value in fields.items():
            hashes[name][index] = value


def field_hashes(item: Any) -> dict[str, int]:
    return {name: _hash(value) for name, value in _fields(item, "", 0)}


def _fields(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Each field with its name, such as `label`, `1` for a tuple's second part, or `meta/label`."""
    parts: Mapping[Any, Any] = {}
    if dataclasses.is_dataclass(value):
        parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, Mapping):
        parts = value
    elif isinstance(value, tuple) or (isinstance(value, list) and not depth):
        parts = dict(enumerate(value))
    if depth or not isinstance(value, Mapping):
        yield name, os.fspath(value) if isinstance(value, os.PathLike) else value
    if depth < MOST_DEPTH and len(parts) <= MOST_PARTS:
        for part, inner in parts.items():
            yield from _fields(inner, f"{name}/{part}" if depth else str(part), depth + 1)


def _stored(source: SnapshotReader, column: str, addresses: Ints) -> list[Any]:
    return [row[column] for row in take_rows(source, addresses, [column]).examples(0, len(addresses))]


def _hashed(values: Iterable[Any]) -> Array:
    return np.array([_hash(value) for value in values], np.uint64)


def _hash(value: Any) -> int:
    """The same for a value and for what a column gives back of it, whatever the types of its numbers."""
    return xxhash.xxh3_64_intdigest(_canonical(value)) or 1


def _canonical(value: Any) -> bytes:
    if isinstance(value, str | bytes | None):
        return ascii(value).encode()
    if isinstance(value, Mapping):
        return b"{%b}" % b",".join(
            sorted(_canonical([name, part]) for name, part in value.items() if part is not None)
        )
    plain = isinstance(value, list | tuple) and set(map(type, value)) <= {bool, int, float}
    if isinstance(value, list | tuple) and not plain and not all(isinstance(part, list) for part in value):
        return b"[%b]" % b",".join(map(_canonical, value))
    try:
        numbers = to_numpy(value) if is_array(value) else np.asarray(value)
        large = numbers.dtype.kind in "iu" and numbers.size and np.abs(numbers).max() >= EXACT_IN_FLOATS
        if numbers.dtype.kind not in "OSUMm":
            return b"%a%b" % (numbers.shape, numbers.astype(np.int64 if large else np.float64).tobytes())
    except (RuntimeError, TypeError, ValueError):
        pass
    return ascii(value).encode() if isinstance(value, list | int) or hasattr(value, "isoformat") else b"?"
