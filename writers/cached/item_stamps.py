"""The stamps of a dataset's items as they are now, each learnt at the least cost and only when it is needed."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import IdentityError, count
from featcache.format.manifests.header import CacheHeader
from featcache.format.memory.digest import hashed
from featcache.format.memory.rows import Flags, Ints
from featcache.writers.build.together import is_writable, shared
from featcache.writers.cached.scan import Scanner
from featcache.writers.encode.calls import ColumnMismatch
from featcache.writers.encode.loading import Stamps
from featcache.writers.intake.stamps import DIGITS, WHOLE_ITEM, stamps_with, with_marks
from featcache.writers.progress import Progress, duration, say
from featcache.writers.sources.memo import Memo

UNREADABLE = b"0" * DIGITS.itemsize
SAMPLED_ITEMS = 8
SHARED_SECONDS = 1
"""A read that takes longer is shared among the processes that call together, in units of about this time."""
LONG_SECONDS = 10
MOST_UNITS = 2_048
OnUnreadable = Callable[[int, Exception], None]


class ItemStamps:
    def __init__(self, url: str, scheme: str, length: int, scanner: Scanner, memo: Memo | None) -> None:
        self._url = url
        self.scheme = scheme
        self._scanner = scanner
        self._memo = memo
        self.stamp = scanner.stamp
        self._digits = memo.recall() if memo else np.zeros(length, DIGITS)
        self._read = np.zeros(length, bool)
        """The items that this call has read, as against those whose hashes were recalled."""
        self._random: int | None = None
        self.errors: dict[int, Exception] = {}
        self.order_marks: pa.Array = None
        self.kept: pa.Array = None
        """Stamps that stand in place of the hashes, such as those of release 0.2 that still count."""

    @property
    def known(self) -> Flags:
        known: Flags = self._digits != b""
        return known

    @property
    def unreadable(self) -> Flags:
        unreadable: Flags = self._digits == UNREADABLE
        return unreadable

    def texts(self, indices: Ints | None = None) -> pa.Array:
        """The stamps of some or all items, with null for those that are not known."""
        texts = stamps_with(self.scheme, self._digits if indices is None else self._digits[indices])
        if self.order_marks is not None:
            texts = with_marks(texts, self.order_marks if indices is None else self.order_marks.take(indices))
        if self.kept is None:
            return texts
        return pc.coalesce(self.kept if indices is None else self.kept.take(indices), texts)

    def for_rows(self, indices: Ints) -> pa.Array:
        """The stamps to store with the rows that these items have just been encoded to."""
        if self._random is not None:
            raise ColumnMismatch(str(self._is_random()))
        if self.order_marks is None and self.kept is None:
            return stamps_with(self.scheme, self._digits[indices], pa.string())
        return self.texts(indices).cast(pa.string())

    def note(self, indices: list[int], stamps: Stamps) -> None:
        """Take in the hashes of items that have just been read, and notice any that differs from the one known."""
        at = np.array(indices, np.int64)
        found = np.asarray(stamps, DIGITS)
        before = self._digits[at]
        if (known := before != b"").any() and (
            other := known & (before != found) & (before != UNREADABLE)
        ).any():
            if self._read[at[other]].any():
                self._random = int(at[other & self._read[at]][0])
            elif self._memo:
                # The items are made in a new way that no mark shows, so no recalled hash can be trusted.
                self._memo.discard()
                self._digits[~self._read] = b""
        self._digits[at] = found
        self._read[at] = True

    def note_unreadable(self, errors: Mapping[int, Exception]) -> None:
        self.errors |= errors
        self._digits[list(errors)] = UNREADABLE
        self._read[list(errors)] = True

    def read(
        self, indices: Ints, on_error: OnUnreadable | None = None, progress: Progress | None = None
    ) -> None:
        """Read those of these items that this call has not, whatever is recalled of them."""
        for sound, stamps, errors in self._scanner.read(indices[~self._read[indices]].tolist()):
            self.note(sound, stamps)
            self.note_unreadable(errors)
            for index, error in errors.items() if on_error else ():
                on_error(index, error)  # type: ignore[misc]
            if progress:
                progress.advance(len(sound) + len(errors))

    def check_repeatable(self, indices: Ints) -> None:
        """Read a few of these items twice, and raise if one differs, or if one has differed before."""
        for sound, stamps, _ in self._scanner.read(np.repeat(spread(indices), 2).tolist()):
            for index, stamp in zip(sound, stamps, strict=True):
                self.note([index], [stamp])
        if self._random is not None:
            raise self._is_random()

    def learn(self, header: CacheHeader | None, indices: Ints, on_error: OnUnreadable | None = None) -> None:
        """Make the stamps of these items known. With a `header`, processes that call together share a long read."""
        while len(lacking := indices[~self.known[indices]]):
            seconds = self._seconds_each(lacking, on_error) * len(lacking)
            if seconds > LONG_SECONDS and self._memo is None and self.scheme == WHOLE_ITEM:
                say(
                    f"{self._url}: reading {count(len(lacking), 'item')} to see which have changed, for about "
                    f"{duration(seconds)}. This is instant if you give a value for each item that changes when the "
                    'item does, as in stamp={"file": paths} with Path objects, or stamp=False if none ever changes.'
                )
            with Progress("Comparing the items", len(lacking), unit="items") as progress:
                if header and seconds > SHARED_SECONDS and is_writable(header):
                    unit = max(1, len(lacking) // MOST_UNITS, int(len(lacking) * SHARED_SECONDS / seconds))
                    self._share(header, lacking, unit, on_error, progress)
                self.read(lacking[~self.known[lacking]], on_error, progress)

    def keep(self) -> None:
        """Note the hashes for the next call. An item that could not be read is tried again then."""
        if self._memo:
            self._memo.keep(np.where(self.unreadable, b"", self._digits))

    def _seconds_each(self, indices: Ints, on_error: OnUnreadable | None) -> float:
        # The first read is not timed, since it may start workers or open files.
        self.read(indices[:1], on_error)
        began = time.monotonic()
        sample = spread(indices[1:])
        self.read(sample, on_error)
        return (time.monotonic() - began) / max(1, len(sample))

    def _share(
        self, header: CacheHeader, indices: Ints, unit: int, on_error: OnUnreadable | None, progress: Progress
    ) -> None:
        record = np.dtype([("index", np.int64), ("digits", DIGITS)])

        def task(some: Ints) -> bytes:
            self.read(some, on_error, progress)
            some = some[self._digits[some] != UNREADABLE]
            return np.rec.fromarrays([some, self._digits[some]], dtype=record).tobytes()

        # Processes share their hashes only if their datasets agree in these items and in all marks.
        self.read(sample := spread(np.arange(len(self._digits))), on_error)
        job = hashed(
            "compare",
            self.scheme,
            len(self._digits),
            self._digits[sample].tobytes().hex(),
            self._memo and self._memo.name,
        )
        for result in shared(header, job, indices, unit, task):
            found = np.frombuffer(result, record, len(result) // record.itemsize)
            found = found[~self._read[found["index"]]]
            self._digits[found["index"]] = found["digits"]

    def _is_random(self) -> IdentityError:
        return IdentityError(
            f"Item {self._random} of the dataset for {self._url} was different when it was read a second time, so the "
            "dataset is random, as with random crops, or is being edited. A cache would freeze one draw of each item. "
            "Turn the augmentation off, or pass views=4 to store four draws of each. If one frozen draw is meant, pass "
            "stamp=False and recheck=0."
        )


class GivenStamps(ItemStamps):
    """Stamps that are all known without reading an item."""

    def __init__(self, url: str, scheme: str, stamps: pa.Array) -> None:
        super().__init__(url, scheme, len(stamps), Scanner((), len, 0), None)
        self._digits[:] = b"1"
        self._read[:] = True
        self.kept = stamps

    def texts(self, indices: Ints | None = None) -> pa.Array:
        return self.kept if indices is None else self.kept.take(indices)

    def check_repeatable(self, indices: Ints) -> None:
        pass


def spread(indices: Ints, most: int = SAMPLED_ITEMS) -> Ints:
    """A few of these indices, from all over."""
    return indices[
        np.unique(np.linspace(0, len(indices) - 1, min(most, len(indices))).round().astype(np.int64))
    ]
