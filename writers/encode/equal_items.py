"""Encoding equal items once. The others get copies of the stored row, so no rows are held in memory for them.

In a process's first round, an item that equals one which this process has taken on is left missing. In any round,
an item that equals the source of a stored row gets a copy of that row. What is missing after that, as when the
first item was bad, is encoded like any other item.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import CorruptError
from featcache.format.memory.rows import Array, Ints, Rows
from featcache.writers.encode.loading import Stamps
from featcache.writers.intake.stamps import DIGITS, WHOLE_ITEM
from featcache.writers.intake.work_list import WorkList
from featcache.writers.upkeep.holdings import Holdings

PREFIX = f"{WHOLE_ITEM}#"
MIXERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63], np.uint64)


class EqualItems:
    """For one round. A stamp here is the digits of a whole item's hash."""

    def __init__(self, work: WorkList, *, first_round: bool, has_rows: bool) -> None:
        self._work = work
        self._lock = threading.Lock()
        self._taken_on: set[int] | None = set() if first_round else None
        self._stored = _StoredRows(Holdings.of(work)) if has_rows else None
        self.failed = False
        """Whether a stored row could not be read."""

    def needless(self, stamps: Stamps) -> list[int]:
        """Which of these items are not to be encoded now. Any thread may ask."""
        digits = np.asarray(stamps, DIGITS)
        numbers = _numbers(digits)
        stored = self._stored
        found = [] if stored is None else np.flatnonzero(stored.addresses(digits) >= 0).tolist()
        if self._taken_on is None:
            return found
        with self._lock:
            listed = numbers.tolist()
            taken_on = self._taken_on
            if len(new := set(listed)) == len(listed) and taken_on.isdisjoint(new):
                taken_on |= new
                return found
            for at, number in enumerate(listed):
                if number in taken_on:
                    found.append(at)
                taken_on.add(number)
        return sorted(set(found))

    def copies(self, stamps: Mapping[int, bytes]) -> Iterator[tuple[Rows, Ints]]:
        """Stored rows under the keys of these ordinals, with the ordinals. Those with no such row are left out."""
        if (stored := self._stored) is None:
            return
        addresses = stored.addresses(np.array(list(stamps.values()), DIGITS))
        ordinals = np.array(list(stamps), np.int64)[addresses >= 0]
        schema = self._work.header.schema
        # If the rows are damaged or have been collected, the next round finds their keys missing.
        with contextlib.suppress(CorruptError, FileNotFoundError):
            for rows in stored.source.verified_rows(addresses[addresses >= 0]):
                keys = self._work.keys(some := ordinals[: len(rows)])
                columns = [(keys if name in schema.key else rows.scalars)[name] for name in schema.plain.names]
                yield Rows(pa.table(columns, schema=schema.plain), rows.tensors), some
                ordinals = ordinals[len(rows) :]
        if len(ordinals):
            self._stored = None
            self.failed = True


class _StoredRows:
    """The live rows of the work list's own keys, by stamp. Those of other keys may be from before a `force`."""

    def __init__(self, held: Holdings) -> None:
        stamped = pc.fill_null(pc.starts_with(held.stamps, PREFIX), False).to_numpy(zero_copy_only=False)
        ordinals = np.flatnonzero(stamped & (held.rows >= 0))
        digits = _digits(held.stamps.take(ordinals))
        numbers, firsts = np.unique(_numbers(digits), return_index=True)
        self.source = held.source
        # One more entry, which nothing equals, takes the searches that end past the last.
        self._numbers = numbers
        self._digits = np.append(digits[firsts], b"")
        self._addresses = np.append(held.addresses[held.rows[ordinals[firsts]]], -1)

    def addresses(self, digits: Array) -> Ints:
        """The address of a row for each stamp, or -1."""
        at = np.searchsorted(self._numbers, _numbers(digits))
        return np.where(self._digits[at] == digits, self._addresses[at], -1)


def _digits(stamps: pa.Array) -> Array:
    texts = pc.binary_slice(stamps.cast(pa.large_binary()), len(PREFIX), len(PREFIX) + DIGITS.itemsize)
    fixed = texts.cast(pa.binary(DIGITS.itemsize))
    return np.frombuffer(fixed.buffers()[1] or b"", DIGITS, len(fixed))


def _numbers(digits: Array) -> Array:
    """64 bits for each stamp, which sort and compare many times faster than its text."""
    words = np.ascontiguousarray(digits).view(np.uint64).reshape(-1, len(MIXERS))
    numbers: Array = (words ^ (words >> np.uint64(29))) @ MIXERS
    return numbers
